"""Deciding whether a rule can run on a window of a leaf: some rows of a table, or one layer."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from gradxform.engine.rule import Step
from gradxform.engine.tasks import StoredSlots, Task
from gradxform.engine.units import Unit
from gradxform.numerics.dtypes import working_dtype

_NO_ROW_SCALES = "16-bit slots need no scales"
_NO_LAYER_SCALES = "if the state is from release 0.2.0, `convert` adds them"
# Operations that keep an axis's length, yet may depend on positions along it.
_POSITIONAL = ("cum", "sort", "rev", "iota", "fft", "gather", "scatter", "reduce_window", "conv_")


def why_not_sliced(task: Task, unit: Unit, stored: StoredSlots, is_rows: bool) -> str | None:
    """The reason why a task needs more than a window along the leaf's first axis, if it does."""
    rule, name = task.rule, type(task.rule).__name__
    if is_rows and task.storage.on_host and stored:
        return "`offload` would move the whole table"
    for slot, x in stored.items():
        if unit.slot_axes(slot)[:1] != (0,) or unit.slot_axes(slot).count(0) > 1:
            return f"the slot `{slot}` of {name} mixes rows"
        if not x.format.can_slice(x.data.shape):
            part, fix = ("row", _NO_ROW_SCALES) if is_rows else ("layer", _NO_LAYER_SCALES)
            return f"its 8-bit `{slot}` has no scale for each {part} ({fix})"
    if rule.reach not in ("element", "row", "matrix"):
        if (
            is_rows
            and rule.reach != "leaf"
            and not rule.stacked
            and _is_rowwise(task, unit, stored)
        ):
            return None
        declared = f"a `reach` of the whole {rule.reach}" if rule.reach else "no `reach`"
        return f"{name} mixes rows" if is_rows else f"{name} declares {declared}"
    if is_rows:
        mixes = rule.reach == "matrix" or rule.stacked or rule.rms_of
        return f"{name} mixes rows" if mixes else None
    matrix = (unit.kernel or unit).matrix
    if rule.stacked and task.step.seed is not None:
        return f"{name} draws noise for a whole stack of matrices"
    is_plain_matrix = rule.reach == "matrix" and len(unit.shape) < 3
    if 0 in matrix.inputs + matrix.outputs if matrix else is_plain_matrix:
        return f"{name} takes the axis of layers for part of a matrix"
    return None


class _QuietStep(Step):
    """A step with no noise. Real noise depends on positions, yet is right for any rows."""

    def normal(self, like: jax.Array) -> jax.Array:
        return like


def _is_rowwise(task: Task, unit: Unit, stored: StoredSlots) -> bool:
    """For a rule that does not say so: whether each row's result depends on that row alone.

    The rule is traced for two numbers of rows that no other axis has. Every operation must keep
    that axis, and the two programs must be the same.
    """

    def update(grad: jax.Array, slots: Any, param: jax.Array) -> Any:
        return task.rule.update(grad, slots, param, _QuietStep(*task.step)), slots

    def program(length: int) -> list[Any]:
        def resized(x: Any) -> Any:
            return jax.ShapeDtypeStruct((length, *x.shape[1:]), working_dtype(x))

        slots = {name: resized(x.data) for name, x in stored.items()}
        traced = jax.make_jaxpr(update)(resized(unit.leaf), slots, resized(unit.leaf))
        is_positional = any(length in jnp.shape(constant) for constant in traced.consts)
        return [None] if is_positional else list(_operations(traced.jaxpr, length))

    unique = sum(unit.leaf.shape[1:]) + 1009
    try:
        first, second = program(unique), program(unique + 1)
    except (TypeError, ValueError):
        return False
    return first == second and None not in first


def _operations(jaxpr: Any, length: int) -> Iterator[Any]:
    """Each operation's name and literal operands, or `None` for one that mixes rows."""
    for eqn in jaxpr.eqns:
        inputs, outputs = (
            [getattr(x.aval, "shape", ()).count(length) for x in side]
            for side in (eqn.invars, eqn.outvars)
        )
        inner = list(core.jaxprs_in_params(eqn.params))
        is_positional = eqn.primitive.name.startswith(_POSITIONAL) or eqn.primitive.name == "scan"
        if any(inputs + outputs) and (is_positional or (not inner and set(outputs) != {1})):
            yield None
        yield eqn.primitive.name, [str(x.val) for x in eqn.invars if isinstance(x, core.Literal)]
        for body in inner:
            yield from _operations(body, length)
