"""Pytrees as flat dicts from a leaf's path, such as "encoder/0/bias", to the leaf."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, TypeVar

import jax
import optax

from gradxform.numerics.dtypes import is_array, is_float
from gradxform.trees.rows import Rows

T = TypeVar("T")
PyTree = Any
Leaves = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class FlatTree:
    """A pytree taken apart. A hole counts as a leaf, so that it keeps its place and its path."""

    structure: Any
    leaves: dict[str, Any]
    _results: dict[Any, Any] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, tree: PyTree) -> "FlatTree":
        leaves, structure = jax.tree.flatten(tree, is_leaf)
        if (paths := _PATHS.get(structure)) is None:
            if len(_PATHS) >= 64:
                _PATHS.clear()
            paths = _PATHS[structure] = _paths(tree)
        return cls(structure, dict(zip(paths, leaves, strict=True)))

    def build(self, leaves: Mapping[str, Any]) -> PyTree:
        """A tree of this shape that holds `leaves`, and holes everywhere else."""
        leaves = {**self.masked, **leaves} if self.masked else leaves
        return self.structure.unflatten(map(leaves.get, self.leaves))

    def is_like(self, node: Any) -> bool:
        """Whether a part of another tree, such as a slot of optax's, has this tree's structure."""
        return jax.tree.structure(node, is_leaf) == self.structure

    @functools.cached_property
    def masked(self) -> dict[str, Any]:
        """The holes left by `optax.masked` or `optax.partition`, which must stay as they are."""
        return {path: x for path, x in self.leaves.items() if type(x) is optax.MaskedNode}

    def cached(self, method: Callable[["FlatTree"], T]) -> T:
        """`method(self)`, computed once for all equal objects, such as masks."""
        key = method.__name__, getattr(method, "__self__", None)
        if key not in self._results:
            self._results[key] = method(self)
        return self._results[key]


def is_hole(node: Any) -> bool:
    """Whether a node is `None`, or optax's placeholder for a leaf that is masked out."""
    return node is None or type(node) is optax.MaskedNode


def is_leaf(node: Any) -> bool:
    """Whether a node counts as a leaf here, though JAX does not treat it as one."""
    return node is None or type(node) in (optax.MaskedNode, Rows)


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


def only(leaves: Mapping[str, T], paths: Container[str]) -> dict[str, T]:
    """The leaves at some paths."""
    return {path: leaf for path, leaf in leaves.items() if path in paths}


def find(tree: PyTree, kind: type | tuple[type, ...]) -> Iterator[Any]:
    """The outermost nodes of one type within a pytree, such as a stage or a state."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return (node for node in nodes if isinstance(node, kind))


def map_nodes(
    function: Callable[..., Any], is_wanted: Callable[[Any], bool], tree: PyTree, *others: PyTree
) -> PyTree:
    """Like `jax.tree.map`, but for the outermost wanted nodes. The rest of `tree` is unchanged."""

    def visit(node: Any, *rest: Any) -> Any:
        return function(node, *rest) if is_wanted(node) else node

    return jax.tree.map(visit, tree, *others, is_leaf=is_wanted)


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


_PATHS: dict[Any, tuple[str, ...]] = {}  # by structure, since finding them is slow


def _paths(tree: PyTree) -> tuple[str, ...]:
    keys = [key for key, _ in jax.tree.leaves_with_path(tree, is_leaf)]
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
