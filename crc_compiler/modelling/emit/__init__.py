"""The same translation, written as Python source."""
