"""The cvxpy back end: formulas as live cvxpy objects."""
