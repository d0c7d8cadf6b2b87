"""Formulas as idiomatic cvxpy: one translation, into live objects or into source."""
