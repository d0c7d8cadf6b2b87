"""A problem in numbers to a model and its certificate. Nothing here knows sympy."""
