"""Trees of anything, as trees of JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp

from gradxform.numerics.dtypes import is_array
from gradxform.trees.paths import PyTree, is_leaf


def as_arrays(tree: PyTree) -> PyTree:
    """Each array of numbers as a JAX array. Functions, flags, keys and float0 become `None`."""
    return jax.tree.map(_as_array, tree, is_leaf=is_leaf)


def all_jax_arrays(tree: PyTree) -> bool:
    """The common case, which needs no conversion before `jit`."""
    return all(issubclass(kind, jax.Array) for kind in set(map(type, jax.tree.leaves(tree))))


def is_reference(leaf: Any) -> bool:
    """Tell a mutable array: a `jax.Ref`, or an NNX variable that is a leaf of its own."""
    return isinstance(leaf, jax.Ref) or hasattr(type(leaf), "get_raw_value")


def _as_array(leaf: Any) -> Any:
    if is_leaf(leaf):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        leaf = jnp.zeros_like(leaf)
    elif is_reference(leaf):
        leaf = leaf[...]
    if is_array(leaf):
        numeric = jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == jnp.bool_
        return jnp.asarray(leaf) if numeric else None
    return jnp.asarray(leaf) if type(leaf) in (int, float, complex) else None
