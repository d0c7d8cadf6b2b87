"""The reductions of a fit, from the user's rows and parameters to a linear model in numbers."""
