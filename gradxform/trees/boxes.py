"""Flax's boxes, which carry a name for each axis of the array inside."""

from collections.abc import Callable
from typing import Any

import jax

from gradxform.trees.paths import FlatTree, PyTree, is_leaf

Names = tuple[Any, ...]


def rename_axes(tree: PyTree, rename: Callable[[str, Names], Names]) -> PyTree:
    """Give the box at each path the names `rename(path, names)`.

    A slot starts in a copy of its parameter's box, and Flax shards it by the names there.
    """
    nodes, structure = jax.tree.flatten(tree, lambda node: is_leaf(node) or _field(node) != "")
    renamed = []
    for (path, leaf), node in zip(FlatTree.of(tree).leaves.items(), nodes, strict=True):
        if (field := _field(node)) and not is_leaf(leaf):
            node = node.replace(**{field: rename(path, tuple(getattr(node, field)))})
        renamed.append(node)
    return jax.tree.unflatten(structure, renamed)


def _field(node: Any) -> str:
    """Where a Linen `Partitioned` or an NNX `Variable` keeps its names, or "" for other nodes."""
    if hasattr(type(node), "get_partition_spec"):
        return "names"
    is_variable = hasattr(type(node), "has_metadata") and node.has_metadata("out_sharding")
    return "out_sharding" if is_variable and isinstance(node.out_sharding, tuple | jax.P) else ""
