"""Expressions and their convex calculus. Nothing here knows of specs or data."""
