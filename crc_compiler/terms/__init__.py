"""Formulas as sympy expressions: their operations, their values and their printed forms."""
