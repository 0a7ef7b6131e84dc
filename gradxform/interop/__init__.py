"""Working with optax: its transforms inside ours, and ours inside its wrappers."""
