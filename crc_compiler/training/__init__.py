"""A model and data to a program, and the routes that solve it with a certificate."""
