"""Ways to select leaves: globs over their paths, and optax's two forms of mask."""

import dataclasses
import difflib
import fnmatch
import re
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import jax
import numpy as np

from gradxform.numerics.dtypes import is_array
from gradxform.trees.paths import FlatTree, PyTree, describe, enclosing, is_hole

# A glob over a leaf's whole path, such as "*/bias", or several globs.
PatternLike: TypeAlias = str | Sequence[str]
# A pattern, a tree of booleans, or a function from the parameters to such a tree. Any class can
# be a pytree, so the last member cannot be narrowed.
MaskLike: TypeAlias = PatternLike | bool | Callable[[PyTree], PyTree] | PyTree


class Mask:
    """A choice of leaves."""

    def select(self, flat: FlatTree) -> set[str]:
        """The chosen leaves' paths."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Pattern(Mask):
    """The leaves that match any of some globs. `*` crosses `/`; `*/x` also matches a root `x`."""

    globs: tuple[str, ...]

    @classmethod
    def of(cls, pattern: PatternLike) -> "Pattern":
        if not _is_pattern(pattern):
            raise TypeError(
                f"A pattern is a glob such as '*/bias', or a list of globs, but got {pattern!r}."
            )
        return cls((pattern,) if isinstance(pattern, str) else tuple(pattern))

    def select(self, flat: FlatTree) -> set[str]:
        chosen: set[str] = set()
        for glob in self.globs:
            matches = _matching(glob, flat.leaves)
            if flat.leaves and not matches:
                raise ValueError(
                    f"The pattern '{glob}' matches no leaf. {near_paths(glob, flat.leaves)} "
                    "A pattern must match a whole path: end it with '/*' to take a subtree."
                )
            chosen.update(matches)
        return chosen

    def __str__(self) -> str:
        return ",".join(self.globs)


@dataclasses.dataclass(frozen=True)
class Partition:
    """A list of patterns. Each leaf belongs to the first pattern that matches it."""

    patterns: tuple[Pattern, ...]

    @classmethod
    def of(cls, by_pattern: Any) -> "Partition":
        if not isinstance(by_pattern, Mapping) or not by_pattern:
            raise TypeError(f"Expected a dict whose keys are patterns, but got {by_pattern!r}.")
        return cls(tuple(map(Pattern.of, by_pattern)))

    def assign(self, flat: FlatTree) -> list[set[str]]:
        """Each pattern's paths."""
        free, assigned = set(flat.leaves), []
        for pattern in self.patterns:
            assigned.append(pattern.select(flat) & free)
            if flat.leaves and not assigned[-1]:
                raise ValueError(
                    f"The pattern '{pattern}' takes no leaf, since earlier ones took all that it "
                    f"matches. {near_paths(str(pattern), flat.leaves)} Move it up, or remove it."
                )
            free -= assigned[-1]
        return assigned


@dataclasses.dataclass(frozen=True)
class FirstMatch(Mask):
    """The leaves that one pattern of a partition takes."""

    partition: Partition
    index: int

    def select(self, flat: FlatTree) -> set[str]:
        return flat.cached(self.partition.assign)[self.index]


@dataclasses.dataclass(frozen=True)
class Flags(Mask):
    """A tree of booleans, each of which applies to a leaf or a whole subtree."""

    flags: tuple[tuple[str, bool], ...]

    @classmethod
    def of(cls, tree: PyTree) -> "Flags":
        leaves = FlatTree.of(tree).leaves
        for path, flag in leaves.items():
            if not is_hole(flag) and not _is_flag(flag):
                raise TypeError(
                    "`mask` must be a pattern, a tree of booleans known before tracing, or a "
                    f"function that returns such a tree, but {describe(path)} is "
                    f"{reprlib.repr(flag)}."
                )
        return cls(tuple((path, bool(flag)) for path, flag in leaves.items()))

    def select(self, flat: FlatTree) -> set[str]:
        flags, chosen = dict(self.flags), set()
        for path, leaf in flat.leaves.items():
            source = enclosing(path, flags)
            if source is None and not is_hole(leaf):
                raise ValueError(
                    f"`mask` says nothing of {describe(path)}. {near_paths(path, flags)} "
                    "Give the mask the structure of the parameters."
                )
            if source is not None and flags[source]:
                chosen.add(path)
        return chosen


@dataclasses.dataclass(frozen=True, eq=False)
class FlagFunction(Mask):
    """A function from the parameters to a tree of booleans."""

    function: Callable[[PyTree], PyTree]

    def select(self, flat: FlatTree) -> set[str]:
        if not flat.leaves:
            return set()
        with jax.ensure_compile_time_eval():
            return Flags.of(self.function(flat.build(flat.leaves))).select(flat)


def as_mask(mask: MaskLike | None) -> Mask | None:
    """Read a user's `mask` argument."""
    if mask is None or isinstance(mask, Mask):
        return mask
    if _is_pattern(mask):
        return Pattern.of(mask)
    leaves = jax.tree.leaves(mask)
    if any(map(_is_nnx_filter, leaves)):
        raise TypeError(
            f"A mask cannot be a class or an NNX filter such as {mask!r}, since `nnx.Optimizer` "
            "hands `update` plain arrays. Pass a pattern such as '*/lora_*', or the tree "
            "`nnx.map_state(nnx.filterlib.to_predicate(filter), nnx.state(model, nnx.Param))`. To "
            "train only those variables, use `nnx.Optimizer(model, tx, wrt=filter)`."
        )
    is_tree = bool(leaves) and all(map(_is_flag, leaves))  # an Equinox module is callable too
    return FlagFunction(mask) if callable(mask) and not is_tree else Flags.of(mask)


def near_paths(text: str, paths: Collection[str]) -> str:
    """A sentence that lists the paths most like `text`."""
    return f"Nearest paths: {difflib.get_close_matches(text, paths, n=5, cutoff=0)}."


def _matching(glob: str, paths: Collection[str]) -> list[str]:
    """Brackets that some path spells out, as in `w[0]`, are not a set of characters."""
    if glob in paths and "*" not in glob:
        return [glob]
    root = "/" if glob.startswith("*/") else ""
    for reading in dict.fromkeys([glob.replace("[", "[[]"), glob]):
        match = re.compile(fnmatch.translate(reading)).match
        if matches := [path for path in paths if match(root + path)]:
            return matches
    return []


def _is_pattern(value: Any) -> TypeGuard[PatternLike]:
    globs = value if isinstance(value, list | tuple) else [value]
    return bool(globs) and all(isinstance(glob, str) for glob in globs)


def _is_flag(value: Any) -> bool:
    if is_array(value) and not isinstance(value, jax.core.Tracer):
        return value.shape == () and value.dtype == np.bool_
    return isinstance(value, bool)


def _is_nnx_filter(value: Any) -> bool:
    return isinstance(value, type) or type(value).__module__ == "flax.nnx.filterlib"
