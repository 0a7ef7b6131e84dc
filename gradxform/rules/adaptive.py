"""Rules that divide each coordinate by the size of its past gradients."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import rsqrt

from gradxform.engine.rule import Gradients, Rule, Slot, Slots, Step
from gradxform.numerics.arguments import Decay, NonNegative, Positive, Scalar
from gradxform.numerics.elementwise import abs_sq, safe_sqrt


class ScaleByAdagrad(Rule):
    """Divide by the root of the sum of all squared gradients."""

    initial_accumulator_value: NonNegative
    eps: Positive
    eps_in_sqrt: bool
    monotone = True

    @property
    def slots(self) -> dict[str, Slot]:
        return {"sum_of_squares": Slot(nonnegative=True, initial=self.initial_accumulator_value)}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        slots["sum_of_squares"] += abs_sq(grad)
        return grad / _root(slots["sum_of_squares"], self.eps, self.eps_in_sqrt)


class ScaleByRowAdagrad(ScaleByAdagrad):
    """AdaGrad with one sum for each row, of the mean of its squares."""

    monotone = False

    @property
    def slots(self) -> dict[str, Slot]:
        return {"row_sums": super().slots["sum_of_squares"].replace(axes=(0,), compress=False)}

    def slots_for(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"row_sums": self.slots["row_sums"].replace(axes=(0,) if shape else ())}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        rest = tuple(range(1, grad.ndim))
        slots["row_sums"] += jnp.mean(abs_sq(grad), rest)
        return grad / jnp.expand_dims(_root(slots["row_sums"], self.eps, self.eps_in_sqrt), rest)


class ScaleByRms(Rule):
    """Divide by the root of a running mean of squared gradients."""

    decay: Decay
    eps: Positive
    eps_in_sqrt: bool
    initial_scale: NonNegative
    bias_correction: bool
    monotone = True

    @property
    def slots(self) -> dict[str, Slot]:
        return {"nu": Slot(nonnegative=True, initial=self.initial_scale)}

    def prepare(self, count: Array, grads: Gradients) -> Any:
        return 1 / (1 - self.decay ** (count + 1.0)) if self.bias_correction else None

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        slots["nu"] = self.decay * slots["nu"] + (1 - self.decay) * abs_sq(grad)
        nu = step.shared * slots["nu"] if self.bias_correction else slots["nu"]
        return grad / _root(nu, self.eps, self.eps_in_sqrt)


class ScaleByDeviation(ScaleByRms):
    """Divide by the running standard deviation.

    The variance follows Welford's recurrence, since `mean(g²) - mean(g)²` can round below zero.
    """

    monotone = False

    @property
    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(), "variance": Slot(nonnegative=True, initial=self.initial_scale)}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        decay, c = self.decay, step.shared
        slots["variance"] = decay * (slots["variance"] + (1 - decay) * abs_sq(grad - slots["mu"]))
        slots["mu"] = decay * slots["mu"] + (1 - decay) * grad
        variance = slots["variance"]
        if self.bias_correction:
            variance = jnp.maximum(c * (variance + (1 - c) * abs_sq(slots["mu"])), 0)
        return grad / _root(variance, self.eps, self.eps_in_sqrt)


class ScaleByAdadelta(Rule):
    """Multiply by the size of recent steps, `√(e_x + eps)`, over that of recent gradients."""

    rho: Decay
    eps: Positive
    slots = {"e_g": Slot(nonnegative=True), "e_x": Slot(nonnegative=True)}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        rho, eps, e_x = self.rho, self.eps, slots["e_x"]
        slots["e_g"] = rho * slots["e_g"] + (1 - rho) * abs_sq(grad)
        slots["e_x"] = rho * e_x + (1 - rho) * (e_x + eps) * (abs_sq(grad) / (slots["e_g"] + eps))
        return grad * safe_sqrt(e_x + eps) * rsqrt(slots["e_g"] + eps)


def _root(x: Array, eps: Scalar, eps_in_sqrt: bool) -> Array:
    return safe_sqrt(x + eps) if eps_in_sqrt else safe_sqrt(x) + eps
