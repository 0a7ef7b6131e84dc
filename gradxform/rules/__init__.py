"""The equations, one family to a file."""
