"""Cone programs in numbers, and solving them."""
