"""Convex functions as solvers know them: values, smoothings and conjugates."""
