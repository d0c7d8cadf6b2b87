"""A spec and its rows as a problem in numbers: the last stage of a fit that knows sympy."""
