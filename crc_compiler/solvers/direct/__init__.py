"""All rows in one cone program."""
