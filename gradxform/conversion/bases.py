"""Carrying SOAP's slots over when a matrix gains or loses a basis, or loses its bias.

SOAP holds its momentum and its factors in the bases, so they must all change together.
"""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.conversion import arrays
from gradxform.conversion.records import Entry, Meaning, Record
from gradxform.conversion.saved import Saved
from gradxform.engine.units import Unit
from gradxform.matrices.kinds import classify
from gradxform.matrices.matrix import Matrix
from gradxform.numerics.elementwise import abs_sq
from gradxform.numerics.linalg import adjoint, diagonal, eigenvectors, precise_matmul
from gradxform.storage.formats import Stored
from gradxform.trees.paths import describe

Slots = dict[str, jax.Array]
_MOMENTS = ("rotated_mu", "rotated_nu")
_SIDES, _BASES = ("left", "right"), ("left_basis", "right_basis")


def adapt(saved: Saved, record: Record) -> None:
    """Give the saved SOAP slots of a new record's matrices the bases that it keeps."""
    axes = {}
    for target in (entry for entry in record.entries if entry.name == "left"):
        unit, old = target.unit, _by_name(saved, target.path)
        if not unit or not unit.matrix or not {"rotated_mu", *_SIDES} <= old.keys():
            continue
        count = old["left"].record.count(saved.step)
        if unit.leaf.first_call >= max(count, 1):
            continue  # The leaf starts afresh.
        bias = unit.matrix.bias or saved.flat.cached(classify)[target.path].bias
        bias = bias if "rotated_mu" in _by_name(saved, bias) else None
        matrix = dataclasses.replace(unit.matrix, bias=bias)  # as it was saved
        shape, left, right = (old[name].get().data.shape for name in ("rotated_mu", *_SIDES))
        if matrix.shape(shape) != (sizes := (*left[:2], right[1])):
            axes[target.path] = _axes_that_give(sizes, shape)
        elif (bias and not unit.matrix.bias) or old.keys() & _BASES != unit.slots.keys() & _BASES:
            sharding = arrays.replicated(arrays.outline(target.get().data).sharding)
            _rewrite(saved, unit, matrix, count, sharding)
    if axes:
        fix = f"pass `axes={axes}`" if all(axes.values()) else "pass the `axes` that it had"
        raise ValueError(
            f"SOAP's factors for {describe(min(axes))} were saved with other input and output axes "
            f"than `tx` gives it. To continue the run, {fix}."
        )


def _rewrite(saved: Saved, unit: Unit, matrix: Matrix, count: int, sharding: Any) -> None:
    """Replace the saved slots of one leaf, which were those of `matrix`."""
    assert unit.matrix
    old, bias = _by_name(saved, unit.leaf.path), _by_name(saved, matrix.bias)
    parts = {name: [own[name] for own in (old, bias) if name in own] for name in old}
    values = {name: [arrays.load(x, sharding) for x in parts[name]] for name in old}
    slots = {name: matrix.gather(x) if name in _MOMENTS else x[0] for name, x in values.items()}
    result = matrix if unit.matrix.bias else unit.matrix
    for side, size in zip(_SIDES, result.shape(values["rotated_mu"][0].shape)[1:], strict=True):
        is_rotated = f"{side}_basis" in unit.slots
        if is_rotated != (f"{side}_basis" in old) or size != slots[side].shape[1]:
            _change_side(slots, side, size, is_rotated)
    if "rotated_nu" in slots:  # It is only an estimate now, so bound Adam's ratio by 2.
        rule, t = vars(unit.rule._at(jnp.asarray(count))), max(count - unit.leaf.first_call, 1)
        floor = (1 - rule["b2"] ** t) / (2 * (1 - rule["b1"] ** t)) ** 2
        slots["rotated_nu"] = jnp.maximum(slots["rotated_nu"], floor * abs_sq(slots["rotated_mu"]))

    saved.unused[unit.leaf.path] = [x for x in saved.unused[unit.leaf.path] if x.name not in _BASES]
    for name, value in slots.items():
        if name in _BASES:
            basis = dataclasses.replace(old["left"], field=name, name=name, meaning=Meaning(name))
            saved.unused[unit.leaf.path].append(basis)
            parts[name] = [basis]
        like = values["rotated_mu"][: 2 if result.bias else 1]
        new = result.scatter(value, like) if name in _MOMENTS else [value]
        for entry, x in zip(parts[name], new, strict=False):
            entry.get = functools.partial(Stored, x)


def _change_side(slots: Slots, side: str, size: int, is_rotated: bool) -> None:
    """Leave a side's old basis, keep its first `size` entries, and enter a new basis if asked."""
    axis = 1 + _SIDES.index(side)

    def turn(q: jax.Array) -> None:
        slots[side] = precise_matmul(q, slots[side], adjoint(q))
        for name in slots.keys() & _MOMENTS:
            by, x = q if name == "rotated_mu" else abs_sq(q), slots[name]
            slots[name] = precise_matmul(by, x) if axis == 1 else precise_matmul(x, adjoint(by))

    if (basis := slots.pop(f"{side}_basis", None)) is not None:
        turn(basis)
    for name in slots.keys() & _MOMENTS:
        slots[name] = jax.lax.slice_in_dim(slots[name], 0, size, axis=axis)
    factor = slots[side][:, :size] if basis is None else slots[side][:, :size, :size]
    if not is_rotated:
        slots[side] = factor if basis is None else jnp.maximum(diagonal(factor), 0)
        return
    factor = jax.vmap(jnp.diag)(factor) if basis is None else factor
    slots[side] = factor.astype(slots["rotated_mu"].dtype)
    slots[f"{side}_basis"] = eigenvectors(slots[side])
    turn(adjoint(slots[f"{side}_basis"]))


def _axes_that_give(sizes: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    """A value for `axes` under which a leaf holds these numbers of matrices, rows and columns."""
    for first, middle in itertools.combinations(range(len(shape)), 2):
        sides = tuple(range(first, middle)), tuple(range(middle, len(shape)))
        for inputs, outputs in sides, sides[::-1]:
            if Matrix(inputs, outputs).shape(shape) == sizes:
                return inputs, outputs
    return None


def _by_name(saved: Saved, path: str | None) -> dict[str, Entry]:
    """A leaf's unused slots of SOAP's."""
    entries = [] if path is None else saved.unused[path]
    return {x.name: x for x in entries[::-1] if x.name in (*_MOMENTS, *_SIDES, *_BASES)}
