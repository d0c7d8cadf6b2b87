"""The rules of Legendre–Fenchel conjugation."""
