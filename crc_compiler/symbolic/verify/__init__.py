"""Checks of convexity and of the Fenchel–Young identity."""
