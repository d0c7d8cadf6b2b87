"""A derivation as a document."""
