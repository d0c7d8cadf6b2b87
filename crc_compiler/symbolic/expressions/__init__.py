"""The structure of a term: its algebra, domain and curvature."""
