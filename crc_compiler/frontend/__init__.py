"""A syntax tree to a checked model: names, shapes, parameters and derivations."""
