"""Flax's boxes, which carry a name for each axis of the array inside."""

from collections.abc import Callable
from typing import Any

import jax

from gradxform.trees.paths import FlatTree, PyTree, is_leaf, map_nodes

Names = tuple[Any, ...]


def rename_axes(tree: PyTree, rename: Callable[[str, Names], Names]) -> PyTree:
    """Give the box at each path the names `rename(path, names)`.

    A slot starts in a copy of its parameter's box, and Flax shards it by the names there.
    """
    nodes, structure = jax.tree.flatten(tree, lambda node: is_leaf(node) or _is_box(node))
    renamed = []
    for (path, leaf), node in zip(FlatTree.of(tree).leaves.items(), nodes, strict=True):
        if (field := _field(node)) and not is_leaf(leaf):
            node = node.replace(**{field: rename(path, tuple(getattr(node, field)))})
        renamed.append(node)
    return jax.tree.unflatten(structure, renamed)


def restore_names(state: PyTree, flat: FlatTree) -> PyTree:
    """Put each part of `state` that is shaped like the parameters back in copies of their boxes."""

    def restore(node: Any) -> Any:
        return flat.structure.unflatten(jax.tree.leaves(node, is_leaf))

    wanted = _nameless(flat.build(flat.leaves))
    return map_nodes(restore, lambda node: _nameless(node) == wanted, state)


def _nameless(tree: PyTree) -> Any:
    """The structure of `tree`, apart from the names in its boxes."""
    stripped = map_nodes(lambda box: box.replace(**{_field(box): ()}), _is_box, tree)
    return jax.tree.structure(stripped, is_leaf)


def _is_box(node: Any) -> bool:
    return _field(node) != ""


def _field(node: Any) -> str:
    """Where a Linen `Partitioned` or an NNX `Variable` keeps its names, or "" for other nodes."""
    if hasattr(type(node), "get_partition_spec"):
        return "names"
    is_variable = hasattr(type(node), "has_metadata") and node.has_metadata("out_sharding")
    return "out_sharding" if is_variable and isinstance(node.out_sharding, tuple | jax.P) else ""
