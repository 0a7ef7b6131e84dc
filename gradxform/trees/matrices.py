"""Which leaves are hidden matrices, and which of their axes are inputs and outputs."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax

from gradxform.numerics.dtypes import is_float
from gradxform.trees.masks import Mask, Pattern, as_mask
from gradxform.trees.paths import FlatTree, describe

Axes = tuple[tuple[int, ...], tuple[int, ...]]  # a matrix's input axes and its output axes

_NOT_HIDDEN = re.compile(
    r"\w*embed\w*|embs?|wte|wpe|(lm)?heads?|logits|classifier|bias(es)?|scales?"
)


@dataclasses.dataclass(frozen=True)
class Matrices(Mask):
    """The leaves that Muon orthogonalizes, or with `inverted` all the others."""

    chosen: Mask | None
    axes: tuple[tuple[Pattern, Axes], ...]
    inverted: bool = False

    @classmethod
    def of(cls, matrices: Any, axes: Mapping[Any, Any] | None) -> "Matrices":
        if not isinstance(axes, Mapping | None):
            raise TypeError(f"`axes` must map patterns to (inputs, outputs), but is {axes!r}.")
        named = tuple((Pattern.of(key), _as_axes(value)) for key, value in (axes or {}).items())
        return cls(as_mask(matrices), named)

    def others(self) -> "Matrices":
        return dataclasses.replace(self, inverted=True)

    def axes_of(self, path: str) -> Axes | None:
        return next((axes for pattern, axes in self.axes if pattern.matches(path)), None)

    def select(self, flat: FlatTree) -> set[str]:
        shapes = {path: leaf.shape for path, leaf in flat.leaves.items() if is_float(leaf)}
        if self.chosen is None:
            paths = {path for path in shapes if len(shapes[path]) == 2 and _is_hidden(path)}
        else:
            paths = self.chosen.select(flat)
        paths = paths.union(*(pattern.select(flat) for pattern, _ in self.axes))
        for path in sorted(paths & shapes.keys()):
            _check_axes(path, shapes[path], self.axes_of(path))
        return shapes.keys() - paths if self.inverted else shapes.keys() & paths


def _is_hidden(path: str) -> bool:
    words = re.sub(r"([a-z])([A-Z])", r"\1 \2", path).lower()
    words = re.sub(r"multi.?head", "", words)  # attention, not an output head
    return not any(_NOT_HIDDEN.fullmatch(word) for word in re.findall("[a-z]+", words))


def _as_axes(pair: Any) -> Axes:
    if isinstance(pair, tuple | list) and len(pair) == 2:
        inputs, outputs = (tuple(jax.tree.leaves(side)) for side in pair)
        if inputs and outputs and all(type(axis) is int for axis in inputs + outputs):
            return inputs, outputs
    raise TypeError(
        f"Each value of `axes` must be (inputs, outputs), such as ((0, 1, 2), 3), not {pair!r}."
    )


def _check_axes(path: str, shape: tuple[int, ...], axes: Axes | None) -> None:
    rank = len(shape)
    if axes is None and rank != 2:
        raise ValueError(
            f"Muon was given {describe(path)} of shape {shape}, which is no matrix. Leave it out "
            f"of `matrices`, or name its axes: axes={{'{path}': (inputs, outputs)}}."
        )
    named = [axis for side in axes or () for axis in side]
    if len({axis % rank for axis in named if -rank <= axis < rank}) != len(named):
        raise ValueError(f"The axes {axes} are not distinct axes of {describe(path)}, {shape}.")
