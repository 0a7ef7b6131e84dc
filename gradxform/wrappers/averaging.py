"""Weights for evaluation, kept in float32 beside the weights that train."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradxform.engine.pipeline import Pipeline
from gradxform.engine.rule import Rule
from gradxform.engine.stage import (
    Context,
    Role,
    Stage,
    Wrapper,
    find,
    new_counter,
    only,
    walk,
    zero_unless,
)
from gradxform.interop.transformation import as_stage, transformation
from gradxform.numerics.arguments import (
    Decay,
    Scalar,
    ScalarOrSchedule,
    check_annotated,
    check_number,
    scheduled,
)
from gradxform.numerics.dtypes import widen, working_dtype
from gradxform.numerics.elementwise import nonzero
from gradxform.trees.checks import check_state_type
from gradxform.trees.paths import FlatTree, Leaves
from gradxform.trees.settings import holds_functions
from gradxform.wrappers.average_rules import Interpolate, WeightAverage

_SECOND_SCHEDULE = (
    "`schedule_free` weights its mean by the learning rate, so it would miss a warm-up in another "
    "stage. Give that schedule to the optimizer as its learning rate."
)


@transformation
def average(tx: Any, decay: ScalarOrSchedule) -> Stage:
    """Train as `tx` does, and keep an exponential average of the weights for `eval_params`.

    The average is corrected for its start, and advances once for each real step.

    >>> tx, weight = gx.average(gx.sgd(1.0), decay=0.5), 0.0
    >>> state = tx.init(weight)
    >>> for grad in (3.0, 3.0):
    ...     update, state = tx.update(grad, state, weight)
    ...     weight += update
    >>> float(weight), round(float(gx.eval_params(state, weight)), 5)
    (-6.0, -5.0)
    """
    check_annotated("decay", decay, Decay)
    return Average(as_stage(tx), Pipeline.of(WeightAverage(1.0)), decay)


@transformation
def schedule_free(tx: Any, *, beta: Scalar = 0.9) -> Stage:
    """Replace the decay of a learning rate by averaging (Defazio et al., 2024).

    `tx` moves a sequence `z`, whose mean `x` is what `eval_params` returns. The parameters, where
    gradients are taken, are `beta x + (1 - beta) z`. Give `tx` a warm-up, and no momentum.

    >>> tx = gx.schedule_free(gx.adamw(0.1, b1=0.0))
    >>> round(float(tx.update(5.0, tx.init(0.0), 0.0)[0]), 5)
    -0.1
    """
    check_number("beta", beta, "[0, 1]")
    if not _rates(inner := as_stage(tx)):
        raise TypeError(
            "`schedule_free` weights its mean by the learning rate, which it cannot read from "
            "this transform. Use a gradxform optimizer or `gx.scale_by_learning_rate`, and join "
            "it to others with `gx.chain`."
        )
    scales = [rule.replace(mask=None) for rule in find(inner, Rule) if rule.role == "scale"]
    if holds_functions(scales) and _has_constant_rate(inner):
        raise TypeError(_SECOND_SCHEDULE)
    return ScheduleFree(inner, Pipeline.of(Interpolate(1.0, beta)))


class AverageState(NamedTuple):
    """`mass` is the sum of the weights that the steps so far have in the average."""

    mass: jax.Array
    weights: Any
    inner: Any


class ScheduleFreeState(NamedTuple):
    """`weight_sum` adds up the squares of `max_rate`, the largest learning rate so far."""

    max_rate: jax.Array
    weight_sum: jax.Array
    weights: Any
    inner: Any


class Tracking(Wrapper):
    """A wrapper whose own rule follows each real step of the stage inside."""

    tracker: Pipeline

    def roles(self, paths: set[str], flat: FlatTree | None) -> Iterator[tuple[Role, str, set[str]]]:
        yield "weights", type(self).__name__, paths

    def start(self, params: Leaves, flat: FlatTree) -> Any:
        """The tracker's first state, with the parameters in each slot."""

        def copy(column: Any, leaves: Leaves) -> Any:
            slot = column.rule.slots[column.name]
            return {path: column.storage.pack(slot, widen(x), flat) for path, x in leaves.items()}

        return self.tracker.build(params, flat, copy)

    def step(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, Any, Context]:
        """The inner updates for all leaves, the inner state, and the tracker's context."""
        check_state_type(state, self.fields)
        context.require_dense(grads, "An average of the weights")
        if not context.is_last:
            raise ValueError(
                "A transform after `average` or `schedule_free` would change the step that it has "
                "followed. Put the wrapper around the whole chain."
            )
        updates, inner = self.inner.update(grads, state.inner, context)
        idle = {p: jnp.zeros_like(x) for p, x in (context.params or {}).items() if p not in updates}
        stepped = self.inner.has_stepped(state.inner, inner)
        return updates | idle, inner, Context(context.flat, context.params, active=stepped)

    def settings_for(self, param: jax.Array) -> dict[str, Any]:
        """The tracker's settings that depend on a parameter."""
        return {}

    def tracker_at(self, inner: Any, context: Context, share: Any, at_age: Any) -> Pipeline:
        """The tracker for the step that led to the state `inner`.

        A leaf that was frozen leaves that time out: its `n`th step gets the share `at_age(n)`.
        """
        by_leaf = {path: self.settings_for(x) for path, x in (context.params or {}).items()}
        parts = walk(self.inner, context.flat) if context.delays else []
        for path, calls in only(dict(context.delays), by_leaf).items():
            period = math.prod(part.stage.period for part in parts if path in part.paths)
            age = jnp.maximum(self.inner.steps(inner) - calls // period, 1.0)
            by_leaf[path]["share"] = jnp.maximum(share, at_age(age))
        rule = self.tracker.rules[0].replace(share=share, by_leaf=by_leaf)
        return self.tracker.replace(rules=(rule,))


class Average(Tracking):
    decay: Decay
    fields = AverageState._fields

    def init(self, params: Leaves, flat: FlatTree) -> AverageState:
        return AverageState(
            _zero(params, flat), self.start(params, flat), self.inner.init(params, flat)
        )

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, AverageState]:
        updates, inner, tracking = self.step(grads, state, context)
        decay = scheduled("decay", self.decay, Decay, self.tracker.calls(state.weights))
        # A power of the decay would correct the start wrongly under a schedule, and give NaN at 1.
        mass = tracking.commit(decay * state.mass + (1 - decay), state.mass)

        def at_age(age: jax.Array) -> jax.Array:
            return jnp.where(age == 1, 1, (1 - decay) / nonzero(1 - decay**age))

        tracker = self.tracker_at(
            inner, context, jnp.where(mass == 0, 1, (1 - decay) / nonzero(mass)), at_age
        )
        updates, weights = tracker.update(updates, state.weights, tracking)
        return updates, AverageState(mass, weights, inner)


class ScheduleFree(Tracking):
    fields = ScheduleFreeState._fields

    def settings_for(self, param: jax.Array) -> dict[str, Any]:
        info = jnp.finfo(param.dtype)
        return {"spacing": float(info.eps), "smallest_normal": float(info.smallest_normal)}

    def init(self, params: Leaves, flat: FlatTree) -> ScheduleFreeState:
        zeros = [_zero(params, flat) for _ in range(2)]
        inner = self.inner.init(params, flat)
        if any(find(inner, optax.ScaleByScheduleState)) and _has_constant_rate(self.inner):
            raise TypeError(_SECOND_SCHEDULE)
        return ScheduleFreeState(zeros[0], zeros[1], self.start(params, flat), inner)

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, Any]:
        updates, inner, tracking = self.step(grads, state, context)
        # The next step's rate, as optax has it: a warm-up from zero still weights its first step.
        count = self.inner.steps(inner)
        rates = [
            r._at(count).prepare(count, list) * context.rate_factor for r in _rates(self.inner)
        ]
        max_rate = tracking.commit(
            functools.reduce(jnp.maximum, rates, state.max_rate), state.max_rate
        )
        weight_sum = tracking.commit(state.weight_sum + max_rate**2, state.weight_sum)
        tracker = self.tracker_at(inner, context, max_rate**2 / nonzero(weight_sum), jnp.reciprocal)
        updates, weights = tracker.update(updates, state.weights, tracking)
        new = ScheduleFreeState(max_rate, weight_sum, weights, inner)
        return zero_unless(jnp.asarray(tracking.active), updates), new


def _zero(params: Leaves, flat: FlatTree) -> jax.Array:
    return new_counter(params, flat, jnp.finfo(working_dtype(*params.values())).dtype)


def _rates(stage: Stage) -> list[Rule]:
    return [rule for rule in find(stage, Rule) if rule.role == "learning_rate"]


def _has_constant_rate(stage: Stage) -> bool:
    return not holds_functions([rule.replace(mask=None) for rule in _rates(stage)])
