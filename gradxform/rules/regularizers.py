"""Rules that change the gradient to regularize or steady a run."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradxform.engine.rule import Gradients, Rule, Slots, Step
from gradxform.numerics.arguments import Limit, NonNegative, Rate
from gradxform.numerics.elementwise import safe_sqrt
from gradxform.numerics.norms import scaled_norm


class Penalty(Rule):
    """A term in the loss, of strength `rate`, that depends only on the parameters."""

    rate: Rate
    role = "penalty"
    needs_params = True


class WeightDecay(Penalty):
    """Add the gradient of `rate / 2 * ‖param‖²`."""

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return grad + self.rate * param


class L1Penalty(Penalty):
    """Add the gradient of `rate * ‖param‖₁`."""

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return grad + self.rate * jnp.sign(param)


class GradientNoise(Rule):
    """Add Gaussian noise of variance `eta / t**gamma`."""

    eta: NonNegative
    gamma: NonNegative
    key: Any

    def prepare(self, count: Array, grads: Gradients) -> Array:
        return safe_sqrt(self.eta / (count + 1.0) ** self.gamma)

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return grad + step.shared * step.normal(grad)


class ClipByGlobalNorm(Rule):
    """Multiply by `min(1, max_norm / ‖grads‖)`, in two factors whose product may underflow."""

    max_norm: Limit
    monotone = True

    def prepare(self, count: Array, grads: Gradients) -> tuple[Array, Array]:
        norm, scale = scaled_norm(grads())
        within = norm <= self.max_norm * scale
        ratio = self.max_norm / jnp.where(within, 1, norm)
        return jnp.where(within, 1, scale), jnp.where(within, 1, ratio)

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        scale, ratio = step.shared
        return grad * scale * ratio


BUILT_IN_METRICS = {"step", "learning_rate", "skipped_steps", "groups"}


class RecordNorm(Rule):
    """Change nothing, and report the norm over all leaves."""

    name: str
    role = "record"
    monotone = True

    def prepare(self, count: Array, grads: Gradients) -> Array:
        norm, scale = scaled_norm(grads())
        return norm / scale

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return grad
