"""The rules with which `average` and `schedule_free` follow the weights."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from gradxform.engine.rule import Rule, Slots, Step
from gradxform.numerics.arguments import Scalar
from gradxform.numerics.elementwise import nonzero
from gradxform.storage.slot import Slot


class Follow(Rule):
    """A rule that keeps an average of the weights."""

    share: Scalar  # of this step in the average
    by_leaf: Any = dataclasses.field(default=None, kw_only=True, repr=False)  # settings, by path
    needs_params = True

    def for_leaf(self, path: str) -> Self:
        return self.replace(by_leaf=None, **self.by_leaf.get(path, {}))


class WeightAverage(Follow):
    """Average the parameters as they will be after this step."""

    slots = {"average": Slot(compress=False)}

    def update(self, grad: jax.Array, slots: Slots, param: Any, step: Step) -> jax.Array:
        slots["average"] += self.share * (param + grad - slots["average"])
        return grad


class Interpolate(Follow):
    """Step `z`, give it a `share` of the average, and move the parameters to between the two."""

    beta: Scalar
    spacing: Scalar = 0.0  # of the parameter's dtype, at 1
    smallest_normal: Scalar = 0.0  # below which that spacing shrinks no further
    slots = {"z": Slot(compress=False), "average": Slot(compress=False)}

    def update(self, grad: jax.Array, slots: Slots, param: Any, step: Step) -> jax.Array:
        # As in optax, the average takes up any change to the parameters, such as a projection.
        z, x, is_first = slots["z"], slots["average"], step.count == 0
        moved = param - (z + self.beta * (x - z))
        is_rounding = abs(moved) <= self.spacing * (abs(x) + abs(z) + self.smallest_normal)
        x += jnp.where(is_rounding | (self.beta == 0), 0, moved / nonzero(jnp.asarray(self.beta)))
        # Weights may have been loaded after `init`, so the first step starts from the parameters.
        slots["average"] = jnp.where(is_first, param, x)
        slots["z"] = jnp.where(is_first, slots["average"], z) + grad
        slots["average"] += self.share * (slots["z"] - slots["average"])
        return slots["z"] + self.beta * (slots["average"] - slots["z"]) - param
