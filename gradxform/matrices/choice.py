"""Which leaves Muon and SOAP take: the hidden matrices, or those that the user names."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax

from gradxform.matrices.axes import infer_matrix
from gradxform.matrices.kinds import LeafKind, classify
from gradxform.matrices.matrix import PLAIN, Matrix
from gradxform.matrices.parameters import Parameter, parameters
from gradxform.trees.masks import Mask, MaskLike, Pattern, as_mask
from gradxform.trees.paths import FlatTree, describe, is_hole

_Side: TypeAlias = int | Sequence[int]
# For each pattern, `(inputs, outputs)`, or a dict with the keys "inputs", "outputs" and "splits".
AxesLike: TypeAlias = Mapping[Any, Sequence[_Side] | Mapping[str, _Side]]


@dataclasses.dataclass(frozen=True)
class Matrices(Mask):
    """The leaves that Muon and SOAP treat as matrices, or with `inverted` all the others."""

    chosen: Mask | None
    axes: tuple[tuple[Pattern, Matrix], ...]
    inverted: bool = False

    @classmethod
    def of(cls, matrices: MaskLike | None, axes: AxesLike | None) -> "Matrices":
        """Read the user's `matrices` and `axes` arguments."""
        if not isinstance(axes, Mapping | None):
            raise TypeError(f"`axes` must map patterns to (inputs, outputs), but is {axes!r}.")
        named = tuple((Pattern.of(key), _as_matrix(value)) for key, value in (axes or {}).items())
        is_empty = isinstance(matrices, list | tuple) and not matrices
        return cls(Pattern(()) if is_empty else as_mask(matrices), named)

    def others(self) -> "Matrices":
        return dataclasses.replace(self, inverted=True)

    def within(self, mask: MaskLike | None) -> Mask:
        """Those of these leaves that the user's `mask` selects, or all if it is `None`."""
        other = as_mask(mask)
        return self if other is None else _Both(self, other)

    def select(self, flat: FlatTree) -> set[str]:
        paths = set(flat.cached(dataclasses.replace(self, inverted=False).choose))
        return flat.cached(parameters).keys() - paths if self.inverted else paths

    def classify(self, flat: FlatTree) -> dict[str, LeafKind]:
        """Each float leaf's kind and the reason for it, after the user's arguments."""
        kinds = dict(flat.cached(classify))
        chosen = None if self.chosen is None else self.chosen.select(flat)
        named = {path: axes for pattern, axes in self.axes[::-1] for path in pattern.select(flat)}
        for path, param in flat.cached(parameters).items():
            if path in named:
                matrix = _checked(named[path], param)
                kinds[path] = LeafKind.of(param, "matrix", "named in `axes=`", matrix)
            elif chosen is not None and path in chosen:
                if inferred := infer_matrix(param):
                    kinds[path] = LeafKind.of(param, "matrix", "named in `matrices=`", inferred)
                else:
                    kinds[path] = LeafKind("unclear", "named in `matrices=`, but of unknown axes")
            elif chosen is not None and kinds[path].kind != "other":
                kinds[path] = LeafKind("other", "not in `matrices=`", layers=kinds[path].layers)
        return kinds

    def choose(self, flat: FlatTree) -> dict[str, Matrix]:
        """How each leaf that Muon and SOAP take holds its matrices, by path."""
        params, chosen = flat.cached(parameters), {}
        named = {path for pattern, _ in self.axes for path in pattern.select(flat)}
        for path, leaf in self.classify(flat).items():
            shape = params[path].shape
            if leaf.kind == "unclear":
                raise ValueError(
                    f"Muon and SOAP cannot take {describe(path)} of shape {shape}: it is no "
                    "matrix, or its input and output axes cannot be told. Name them with "
                    f"`axes={{'{path}': (inputs, outputs)}}`, or leave the leaf to AdamW by naming "
                    "the others with `matrices=`."
                )
            if leaf.kind == "matrix" and leaf.matrix:
                # Both methods treat a matrix and its transpose alike, so none is transposed.
                chosen[path] = PLAIN if len(shape) == 2 and path not in named else leaf.matrix
        # A part of a tree, such as one of optax's groups, may rightly hold only vectors.
        has_matrix = any(len(param.shape) > 1 for param in params.values())
        is_part = flat.masked or (any(map(is_hole, flat.leaves.values())) and not has_matrix)
        if not chosen and self.chosen is None and flat.leaves and not is_part:
            raise ValueError(
                "The parameters hold no hidden matrix, so Muon and SOAP would be plain AdamW. Name "
                "the matrices with `matrices=` or `axes=`, or pass `matrices=[]` if there are none."
            )
        return chosen


@dataclasses.dataclass(frozen=True)
class _Both(Mask):
    first: Mask
    second: Mask

    def select(self, flat: FlatTree) -> set[str]:
        return self.first.select(flat) & self.second.select(flat)


def layer_axes(flat: FlatTree) -> dict[str, tuple[int, ...]]:
    """For each leaf, the axes that stack separate layers, such as scanned layers or experts."""
    return {path: leaf.layers for path, leaf in flat.cached(classify).items()}


def _as_matrix(value: Any) -> Matrix:
    """Read one value of `axes`."""
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    fields = {"inputs": value[0], "outputs": value[1]} if is_pair else value
    if isinstance(fields, Mapping) and fields.keys() - {"splits"} == {"inputs", "outputs"}:
        inputs, outputs = (tuple(jax.tree.leaves(fields[side])) for side in ("inputs", "outputs"))
        splits = fields.get("splits", 1)
        are_integers = all(type(number) is int for number in (*inputs, *outputs, splits))
        if inputs and outputs and are_integers and splits > 0:
            return Matrix(inputs, outputs, splits)
    raise TypeError(
        "Each value of `axes` must be (inputs, outputs), such as ((0, 1, 2), 3), or for a fused "
        f"kernel a dict such as dict(inputs=0, outputs=1, splits=3), but got {value!r}."
    )


def _checked(matrix: Matrix, param: Parameter) -> Matrix:
    """The user's axes counted from zero, if they fit the leaf."""
    rank, sides = len(param.shape), (matrix.inputs, matrix.outputs)
    leaf, axes = f"{describe(param.path)} of shape {param.shape}", matrix.inputs + matrix.outputs
    if len({axis % rank for axis in axes if -rank <= axis < rank}) != len(axes):
        raise ValueError(f"The axes {sides} are not distinct axes of {leaf}.")
    inputs, outputs = (tuple(axis % rank for axis in side) for side in sides)
    if (columns := Matrix(inputs, outputs).shape(param.shape)[2]) % matrix.splits:
        raise ValueError(
            f"The {columns} outputs of {leaf} cannot be split into {matrix.splits} equal matrices. "
            "Correct its `outputs` or `splits` in `axes`."
        )
    return Matrix(inputs, outputs, matrix.splits)
