"""Convex functions: conjugate rules, one-variable calculus, checks, and lowering to cones."""
