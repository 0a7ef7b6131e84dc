"""Pytrees as flat dicts from a leaf's path, such as "encoder/0/bias", to the leaf."""

import collections
import dataclasses
import functools
from collections.abc import Container, Mapping
from typing import Any

import jax

from gradxform.numerics.dtypes import is_array, is_float

PyTree = Any
Leaves = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class FlatTree:
    """A pytree taken apart. `None` counts as a leaf, so a hole keeps its place and its path."""

    structure: Any
    leaves: dict[str, Any]

    @classmethod
    def of(cls, tree: PyTree) -> "FlatTree":
        leaves, structure = jax.tree.flatten(tree, is_leaf=lambda leaf: leaf is None)
        return cls(structure, dict(zip(_paths(structure), leaves, strict=True)))

    def build(self, leaves: Mapping[str, Any]) -> PyTree:
        """A tree of this shape that holds `leaves`, and `None` everywhere else."""
        return self.structure.unflatten([leaves.get(path) for path in self.leaves])


def numbers_in(tree: PyTree) -> dict[str, Any]:
    """A tree's arrays and Python numbers, by path.

    A Python number inside a callable, such as the rate of an Equinox dropout layer, is a setting.
    """

    def keep(node: Any) -> Any:
        if callable(node):
            return jax.tree.map(lambda x: x if is_array(x) else None, node)
        return node if is_array(node) or isinstance(node, int | float | complex) else None

    leaves = FlatTree.of(jax.tree.map(keep, tree, is_leaf=callable)).leaves
    return {path: leaf for path, leaf in leaves.items() if leaf is not None}


def floats_in(tree: PyTree) -> dict[str, Any]:
    """Those of `numbers_in(tree)` that are real or complex floats."""
    numbers = numbers_in(tree).items()
    return {path: x for path, x in numbers if is_float(x) or isinstance(x, float | complex)}


def enclosing(path: str, paths: Container[str]) -> str | None:
    """The longest of `paths` that is `path` itself or a subtree that holds it."""
    while path not in paths:
        if not path:
            return None
        path = path.rpartition("/")[0]
    return path


def describe(path: str) -> str:
    """A leaf's name in a message."""
    return f"leaf '{path}'" if path else "the only leaf"


@functools.lru_cache(maxsize=256)
def _paths(structure: Any) -> tuple[str, ...]:
    numbered = structure.unflatten(range(structure.num_leaves))
    keys = [key for key, _ in jax.tree.leaves_with_path(numbered)]
    siblings = collections.Counter(key[:-1] for key in keys)
    seen: collections.Counter[str] = collections.Counter()
    paths = []
    for key in keys:
        # Flax keeps an array in a box whose only child is `.value`, and unboxes it at times.
        boxed = key[-1:] == (jax.tree_util.GetAttrKey("value"),) and siblings[key[:-1]] == 1
        path = jax.tree_util.keystr(key[:-1] if boxed else key, simple=True, separator="/")
        seen[path] += 1  # {"a/b": x, "a": {"b": y}} spells one path twice
        paths.append(path if seen[path] == 1 else f"{path}#{seen[path]}")
    return tuple(paths)
