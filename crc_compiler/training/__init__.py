"""From a spec and a dataset to a fitted model."""
