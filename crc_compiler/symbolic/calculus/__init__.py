"""Calculus in one variable, under assumptions on the parameters."""
