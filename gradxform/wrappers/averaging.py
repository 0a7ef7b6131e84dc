"""Weights for evaluation, kept in float32 beside the weights that train."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from gradxform.engine.context import Context, Gate
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.plan import Plan
from gradxform.engine.rule import Leaf, Role, Rule, Slots, Step
from gradxform.engine.stage import Held, Stage, Wrapper
from gradxform.engine.units import Unit
from gradxform.interop.transformation import Transform, as_stage, transformation
from gradxform.numerics.arguments import (
    Decay,
    Scalar,
    ScalarOrSchedule,
    check_annotated,
    check_number,
    scheduled,
)
from gradxform.numerics.elementwise import nonzero
from gradxform.numerics.random import slot_dither
from gradxform.storage.formats import Stored
from gradxform.storage.policy import Storage
from gradxform.storage.rounding import add_stochastically
from gradxform.storage.slot import Slot
from gradxform.trees.checks import check_state_type
from gradxform.trees.paths import Leaves, find
from gradxform.trees.settings import holds_functions

_SECOND_SCHEDULE = (
    "`schedule_free` weights its mean by the learning rate, so it would miss a warm-up in another "
    "stage. Give that schedule to the optimizer as its learning rate."
)


@transformation
def average(tx: Transform, decay: ScalarOrSchedule) -> Stage:
    """Train as `tx` does, and keep an exponential average of the weights for `eval_params`.

    The average advances once for each real step. It is corrected for its start, so early in a run
    it is close to the current weights, and it does not suit a target network.

    >>> tx, weight = gx.average(gx.sgd(1.0), decay=0.5), 0.0
    >>> state = tx.init(weight)
    >>> for grad in (3.0, 3.0):
    ...     update, state = tx.update(grad, state, weight)
    ...     weight += update
    >>> float(weight), round(float(gx.eval_params(state, weight)), 5)
    (-6.0, -5.0)
    """
    check_annotated("decay", decay, Decay)
    return Average(as_stage(tx), Pipeline.of(WeightAverage(1.0, 0.0)), decay)


@transformation
def schedule_free(tx: Transform, *, beta: Scalar = 0.9) -> Stage:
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


class Follow(Rule):
    """A rule that keeps an average of the weights."""

    share: Scalar  # this step's weight in the average
    steps: Any = dataclasses.field(default=0, kw_only=True)  # the real steps so far, with this one
    reach = "element"
    needs_params = True

    def specialize(self, leaf: Leaf) -> Self:
        """A leaf that was frozen at first leaves that time out of its average."""
        if not leaf.first_step:
            return self
        age = jnp.maximum(self.steps - leaf.first_step, 1.0)
        return self.replace(share=jnp.maximum(self.share, self.share_at(age)))

    def share_at(self, age: jax.Array) -> jax.Array:
        """The share of a leaf's step with this number, counted from 1."""
        return 1 / age

    def move_average(self, slots: Slots, target: jax.Array, step: Step) -> None:
        """`average += share * (target - average)`, even where the share is very small."""
        x = slots["average"]
        dither = slot_dither(step.count, "average", x, None, step.window)
        slots["average"] = add_stochastically(x, self.share * (target - x), dither)


class WeightAverage(Follow):
    """Average the parameters as they will be after this step."""

    decay: Scalar
    slots = {"average": Slot(compress=False)}

    def share_at(self, age: jax.Array) -> jax.Array:
        return jnp.where(age == 1, 1, (1 - self.decay) / nonzero(1 - self.decay**age))

    def update(self, grad: jax.Array, slots: Slots, param: Any, step: Step) -> jax.Array:
        self.move_average(slots, param + grad, step)
        return grad


class Interpolate(Follow):
    """Step `z`, give it a `share` of the average, and move the parameters to between the two."""

    beta: Scalar
    spacing: Scalar = 0.0  # the machine epsilon of the parameter's dtype
    smallest_normal: Scalar = 0.0  # below which that spacing shrinks no further
    slots = {"z": Slot(compress=False), "average": Slot(compress=False)}

    def specialize(self, leaf: Leaf) -> Self:
        info, rule = jnp.finfo(leaf.dtype), super().specialize(leaf)
        return rule.replace(spacing=float(info.eps), smallest_normal=float(info.smallest_normal))

    def update(self, grad: jax.Array, slots: Slots, param: Any, step: Step) -> jax.Array:
        # As in optax, the average takes up any change to the parameters, such as a projection.
        z, x, is_first = slots["z"], slots["average"], step.count == 0
        moved = param - (z + self.beta * (x - z))
        is_rounding = abs(moved) <= self.spacing * (abs(x) + abs(z) + self.smallest_normal)
        x += jnp.where(is_rounding | (self.beta == 0), 0, moved / nonzero(jnp.asarray(self.beta)))
        # Weights may have been loaded after `init`, so the first step starts from the parameters.
        slots["average"] = jnp.where(is_first, param, x)
        slots["z"] = jnp.where(is_first, slots["average"], z) + grad
        self.move_average(slots, slots["z"], step)
        return slots["z"] + self.beta * (slots["average"] - slots["z"]) - param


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

    def roles(self, plan: Plan) -> Iterator[tuple[Role, str, Collection[str]]]:
        yield "weights", type(self).__name__, plan.leaves

    def own_rules(self) -> Iterable[tuple[Rule, Storage]]:
        return self.tracker.own_rules()

    def held(self, plan: Plan, state: Any) -> Iterator[Held]:
        return self.tracker.held(self.tracker_plan(plan), state.weights)

    def tracker_plan(self, plan: Plan, **settings: Any) -> Plan:
        """The tracker follows every leaf from the first step, whether it is frozen or not."""
        tracker = self.tracker.replace(rules=(self.tracker.rules[0].replace(**settings),))
        leaves = {path: dataclasses.replace(x, first_call=0) for path, x in plan.leaves.items()}
        return Plan(tracker, plan.flat, leaves)

    def start(self, plan: Plan) -> Any:
        """The tracker's first state, with the parameters in each slot."""

        def copy(unit: Unit, name: str) -> Stored:
            return unit.initial(name, plan.flat.leaves[unit.leaf.path])

        return self.tracker.init(self.tracker_plan(plan), copy)

    def step(
        self, plan: Plan, grads: Leaves, state: Any, context: Context
    ) -> tuple[Leaves, Any, Context]:
        """The final steps of all leaves, the inner state, and the tracker's context."""
        check_state_type(state, self.fields)
        for path in context.runner.rows.keys() & grads:
            context.runner.cannot_slice(path, "an average of the weights changes in every row")
        updates, inner = plan.inner.update(grads, state.inner, context)
        updates = context.lr_scale.apply(updates, context)
        idle = {p: jnp.zeros_like(x) for p, x in plan.params.items() if p not in updates}
        gate = Gate(self.inner.has_stepped(state.inner, inner))
        return updates | idle, inner, context.replace(gate=gate)


class Average(Tracking):
    decay: Decay
    fields = AverageState._fields

    def init(self, plan: Plan) -> AverageState:
        return AverageState(plan.wide_zero(), self.start(plan), plan.inner.init())

    def update(
        self, plan: Plan, grads: Leaves, state: Any, context: Context
    ) -> tuple[Leaves, AverageState]:
        updates, inner, tracking = self.step(plan, grads, state, context)
        decay = scheduled("decay", self.decay, Decay, self.tracker.calls(state.weights))
        # A power of the decay would correct the start wrongly under a schedule, and give NaN at 1.
        mass = tracking.gate.commit(decay * state.mass + (1 - decay), state.mass)
        share = jnp.where(mass == 0, 1, (1 - decay) / nonzero(mass))
        tracker = self.tracker_plan(plan, share=share, decay=decay, steps=self.inner.steps(inner))
        updates, weights = tracker.update(updates, state.weights, tracking)
        return updates, AverageState(mass, weights, inner)


class ScheduleFree(Tracking):
    fields = ScheduleFreeState._fields

    def init(self, plan: Plan) -> ScheduleFreeState:
        inner = plan.inner.init()
        if any(find(inner, optax.ScaleByScheduleState)) and _has_constant_rate(self.inner):
            raise TypeError(_SECOND_SCHEDULE)
        return ScheduleFreeState(plan.wide_zero(), plan.wide_zero(), self.start(plan), inner)

    def update(self, plan: Plan, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, Any]:
        updates, inner, tracking = self.step(plan, grads, state, context)
        # The next step's rate, as optax has it: a warm-up from zero still weights its first step.
        count = self.inner.steps(inner)
        rates = [rule._rate(count) * context.lr_scale.factor for rule in _rates(self.inner)]
        max_rate = tracking.gate.commit(
            functools.reduce(jnp.maximum, rates, state.max_rate), state.max_rate
        )
        weight_sum = tracking.gate.commit(state.weight_sum + max_rate**2, state.weight_sum)
        tracker = self.tracker_plan(plan, share=max_rate**2 / nonzero(weight_sum), steps=count)
        updates, weights = tracker.update(updates, state.weights, tracking)
        new = ScheduleFreeState(max_rate, weight_sum, weights, inner)
        return context.zero_unless(jnp.asarray(tracking.gate.call), updates), new


def _rates(stage: Stage) -> list[Rule]:
    return [rule for rule in find(stage, Rule) if rule.role == "learning_rate"]


def _has_constant_rate(stage: Stage) -> bool:
    return not holds_functions([rule.replace(mask=None) for rule in _rates(stage)])
