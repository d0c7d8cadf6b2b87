"""The functions that emitted modules call. They need only numpy, scipy and cvxpy."""
