"""A small cone form with a row axis: its dual, its matrices, its cvxpy objects and its solution."""
