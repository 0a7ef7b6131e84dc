"""RMSProp, plain and centered."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradxform.engine.rule import Gradients, Rule, Slots, Step
from gradxform.interop.transformation import Transformation, transformation
from gradxform.numerics.arguments import (
    Decay,
    NonNegative,
    Positive,
    Scalar,
    ScalarOrSchedule,
    check_annotated,
    or_default,
)
from gradxform.numerics.elementwise import abs_sq
from gradxform.optimizers.adagrad import root_with_eps
from gradxform.optimizers.sgd import sgd
from gradxform.storage.slot import Slot
from gradxform.wrappers.chain import chain


class ScaleByRms(Rule):
    """Divide by the root of a running mean of squared gradients."""

    decay: Decay
    eps: Positive
    eps_in_sqrt: bool
    initial_scale: NonNegative
    bias_correction: bool
    reach = "element"
    monotone = True
    role = "normalizer"

    @property
    def slots(self) -> dict[str, Slot]:
        return {"nu": Slot(nonnegative=True, initial=self.initial_scale)}

    def prepare(self, count: Array, grads: Gradients) -> Any:
        return 1 / (1 - self.decay ** (count + 1.0)) if self.bias_correction else None

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        slots["nu"] = self.decay * slots["nu"] + (1 - self.decay) * abs_sq(grad)
        nu = step.shared * slots["nu"] if self.bias_correction else slots["nu"]
        return grad / root_with_eps(nu, self.eps, self.eps_in_sqrt)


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
        return grad / root_with_eps(variance, self.eps, self.eps_in_sqrt)


@transformation
def scale_by_rms(
    decay: ScalarOrSchedule = 0.99,
    eps: Scalar = 1e-8,
    eps_in_sqrt: bool = False,
    centered: bool = False,
    *,
    initial_scale: Scalar | None = None,
    bias_correction: bool = False,
) -> Rule:
    """The direction of `rmsprop`, without momentum or the learning rate.

    >>> tx = gx.scale_by_rms(decay=0.75)
    >>> float(tx.update(3.0, tx.init(0.0))[0])
    2.0
    """
    check_annotated("centered", centered, bool)
    rule = ScaleByDeviation if centered else ScaleByRms
    return rule(decay, eps, eps_in_sqrt, or_default(initial_scale, 0.0), bias_correction)


@transformation
def rmsprop(
    learning_rate: ScalarOrSchedule = 0.01,
    decay: ScalarOrSchedule = 0.99,
    eps: Scalar = 1e-8,
    eps_in_sqrt: bool = False,
    centered: bool = False,
    momentum: ScalarOrSchedule | None = None,
    *,
    nesterov: bool = False,
    initial_scale: Scalar | None = None,
    bias_correction: bool = False,
) -> Transformation:
    """RMSProp (Hinton, 2012): `h = decay h + (1 - decay) g²`, `p -= lr g / (√h + eps)`.

    `centered` divides by the running standard deviation instead. `momentum` acts before `lr`.
    `h` starts at `initial_scale`, by default 0, and `bias_correction` divides it by `1 - decayᵗ`.

    >>> tx = gx.rmsprop(0.5, decay=0.75)
    >>> float(tx.update(3.0, tx.init(0.0))[0])
    -1.0
    """
    direction = scale_by_rms(
        decay,
        eps,
        eps_in_sqrt,
        centered,
        initial_scale=initial_scale,
        bias_correction=bias_correction,
    )
    return chain(direction, sgd(learning_rate, momentum, nesterov))
