"""Screening: many rows in a few passes."""
