"""The norm of a whole pytree."""

import jax
import jax.numpy as jnp

from gradxform.numerics.norms import scaled_norm
from gradxform.trees.paths import PyTree, floats_in


def global_norm(tree: PyTree) -> jax.Array:
    """The Euclidean norm over all floating-point leaves of `tree`, in at least float32.

    >>> float(gx.global_norm({"a": jnp.array([3.0]), "b": 4.0}))
    5.0
    """
    norm = scaled_norm([jnp.asarray(x) for x in floats_in(tree).values()])
    return norm.value / norm.scale
