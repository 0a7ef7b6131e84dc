"""Rules that average gradients."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradxform.engine.rule import Rule, Slot, Slots, Step
from gradxform.numerics.arguments import Decay, Positive


class ScaleByMomentum(Rule):
    """Follow a decaying sum of gradients, or with `nesterov` look one step further along it."""

    momentum: Decay
    nesterov: bool
    dtype: Any = None
    monotone = True

    @property
    def slots(self) -> dict[str, Slot]:
        return {"trace": Slot(dtype=self.dtype)}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        slots["trace"] = self.momentum * slots["trace"] + grad
        return grad + self.momentum * slots["trace"] if self.nesterov else slots["trace"]


class ScaleByLion(Rule):
    """Follow the sign of a blend of the gradient and its previous mean, or a softened sign."""

    b1: Decay
    b2: Decay
    mu_dtype: Any
    mode: str
    smooth_beta: Positive
    monotone = True

    @property
    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(dtype=self.mu_dtype)}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        blend = self.b1 * slots["mu"] + (1 - self.b1) * grad
        slots["mu"] = self.b2 * slots["mu"] + (1 - self.b2) * grad
        if self.mode == "smooth":
            return jnp.tanh(self.smooth_beta * blend)
        return jnp.sign(blend) if self.mode == "hard" else blend / jnp.maximum(jnp.abs(blend), 1)
