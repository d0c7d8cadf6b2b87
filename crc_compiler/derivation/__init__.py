"""From a checked spec to formulas, where they hold, and their explanation."""
