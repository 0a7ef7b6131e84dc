"""Rules that average gradients."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradxform.engine.rule import Rule, Slot, Slots, Step
from gradxform.numerics.arguments import Decay, Fraction


class ScaleByMomentum(Rule):
    """Follow a decaying sum of gradients, or with `nesterov` look one step further along it."""

    momentum: Decay
    nesterov: bool
    slots = {"trace": Slot()}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        slots["trace"] = self.momentum * slots["trace"] + grad
        return grad + self.momentum * slots["trace"] if self.nesterov else slots["trace"]


class ScaleByLion(Rule):
    """Follow the sign of `b1 * mu + (1 - b1) * grad`, where `mu` is the previous mean."""

    b1: Decay
    b2: Fraction
    slots = {"mu": Slot()}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        slots["mu"] = self.b2 * slots["mu"] + (1 - self.b2) * grad
        # That blend times b2, in terms of the new mean, so that the old one can be overwritten.
        return jnp.sign(self.b1 * slots["mu"] + (self.b2 - self.b1) * grad)
