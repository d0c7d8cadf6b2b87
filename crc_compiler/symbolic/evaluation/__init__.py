"""Values, subgradients and enclosures of terms."""
