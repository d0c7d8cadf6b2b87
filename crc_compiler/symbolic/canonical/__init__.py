"""Canonicalization: terms to cone forms, and values that take a solver."""
