"""Users' pytrees: their paths, ways to select their leaves, and checks of their shapes."""
