"""Risk measures, divergences and noise laws, turned into convex functions."""
