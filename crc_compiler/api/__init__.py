"""The public objects. They load cvxpy and scikit-learn only when a method needs them."""
