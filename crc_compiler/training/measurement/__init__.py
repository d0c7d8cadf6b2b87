"""Measurement error: observed rows to estimates of the true rows."""
