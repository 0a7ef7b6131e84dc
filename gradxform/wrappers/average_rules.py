"""The rules with which `average` and `schedule_free` follow the weights."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from gradxform.engine.rule import Leaf, Rule, Slots, Step
from gradxform.numerics.arguments import Scalar
from gradxform.numerics.elementwise import nonzero
from gradxform.numerics.random import slot_dither
from gradxform.storage.rounding import add_stochastically
from gradxform.storage.slot import Slot


class Follow(Rule):
    """A rule that keeps an average of the weights."""

    share: Scalar  # of this step in the average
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
    spacing: Scalar = 0.0  # of the parameter's dtype, at 1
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
