"""Text to a tree with source positions."""
