"""JAX optimizers and regularizers."""
