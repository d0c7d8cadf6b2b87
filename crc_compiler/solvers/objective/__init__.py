"""The training problem in numbers."""
