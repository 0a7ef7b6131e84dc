"""Rules that divide each coordinate by the size of its past gradients."""

from typing import Any

from jax import Array
from jax.lax import rsqrt

from gradxform.engine.rule import Rule, Slot, Slots, Step
from gradxform.numerics.arguments import Decay, Fraction, NonNegative, Positive, Scalar
from gradxform.numerics.elementwise import abs_sq, safe_sqrt


class ScaleByAdagrad(Rule):
    """Divide by the root of the sum of all squared gradients."""

    initial_accumulator_value: NonNegative
    eps: Positive
    eps_in_sqrt: bool

    @property
    def slots(self) -> dict[str, Slot]:
        return {"sum_of_squares": Slot(nonnegative=True, initial=self.initial_accumulator_value)}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        slots["sum_of_squares"] += abs_sq(grad)
        return grad / _root(slots["sum_of_squares"], self.eps, self.eps_in_sqrt)


class ScaleByRms(Rule):
    """Divide by the root of a running mean of squared gradients."""

    decay: Decay
    eps: Positive
    eps_in_sqrt: bool
    slots = {"nu": Slot(nonnegative=True)}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        slots["nu"] = self.decay * slots["nu"] + (1 - self.decay) * abs_sq(grad)
        return grad / _root(slots["nu"], self.eps, self.eps_in_sqrt)


class ScaleByDeviation(Rule):
    """Divide by the running standard deviation.

    The variance follows Welford's recurrence, since `mean(g²) - mean(g)²` can round below zero.
    """

    decay: Fraction
    eps: Positive
    eps_in_sqrt: bool
    slots = {"mu": Slot(), "variance": Slot(nonnegative=True)}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        slots["mu"] = self.decay * slots["mu"] + (1 - self.decay) * grad
        spread = (1 - self.decay) / self.decay * abs_sq(grad - slots["mu"])
        slots["variance"] = self.decay * slots["variance"] + spread
        return grad / _root(slots["variance"], self.eps, self.eps_in_sqrt)


class ScaleByAdadelta(Rule):
    """Multiply by the size of recent steps, `√(e_x + eps)`, over that of recent gradients."""

    rho: Fraction
    eps: Positive
    slots = {"e_g": Slot(nonnegative=True), "e_x": Slot(nonnegative=True)}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        rho, eps, fresh = self.rho, self.eps, (1 - self.rho) * abs_sq(grad)
        slots["e_g"] = rho * slots["e_g"] + fresh
        slots["e_x"] = rho * slots["e_x"] + (slots["e_x"] + eps) * (fresh / (slots["e_g"] + eps))
        # The step's ratio, solved for in terms of the new e_x so that the old can be overwritten.
        return (
            grad * safe_sqrt(slots["e_x"] + rho * eps) * rsqrt(rho * (slots["e_g"] + eps) + fresh)
        )


def _root(x: Array, eps: Scalar, eps_in_sqrt: bool) -> Array:
    return safe_sqrt(x + eps) if eps_in_sqrt else safe_sqrt(x) + eps
