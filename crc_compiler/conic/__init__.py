"""Cone programs in numbers, and the calls to the solvers that take them."""
