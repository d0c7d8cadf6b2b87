"""A model and its rows to a problem in numbers. The last stage that knows sympy."""
