"""The norm of a whole pytree."""

from typing import Any

import jax
import jax.numpy as jnp

from gradxform.numerics import rows
from gradxform.numerics.norms import scaled_norm
from gradxform.trees.paths import PyTree, floats_in, is_leaf
from gradxform.trees.rows import Rows


def global_norm(updates: PyTree = None, *, tree: PyTree = None) -> jax.Array:
    """The Euclidean norm over all floating-point leaves of a tree, in at least float32.

    The argument has optax's name, and `tree=` is a synonym.

    >>> float(gx.global_norm({"a": jnp.array([3.0]), "b": 4.0}))
    5.0
    """
    tree = tree if updates is None else updates
    norm = scaled_norm(
        [jnp.asarray(x) for x in floats_in(jax.tree.map(_merged, tree, is_leaf=is_leaf)).values()]
    )
    return norm.value / norm.scale


def _merged(leaf: Any) -> Any:
    """The values of distinct indices. Without the table, none can be told to be out of range."""
    if not isinstance(leaf, Rows):
        return leaf
    leaf = Rows(leaf.indices, leaf.values)  # `lax.map` may have stacked several
    return rows.merged(leaf.indices, leaf.values, 2**31 - 1)[1]
