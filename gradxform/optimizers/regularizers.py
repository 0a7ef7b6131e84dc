"""Penalties and noise, which are added to the gradient."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradxform.engine.rule import Gradients, Rule, Slots, Step
from gradxform.interop.transformation import Transformation, transformation
from gradxform.numerics.arguments import (
    NonNegative,
    Rate,
    Scalar,
    ScalarOrSchedule,
    check_annotated,
)
from gradxform.numerics.elementwise import safe_sqrt
from gradxform.trees.masks import MaskLike
from gradxform.wrappers.chain import chain


class Penalty(Rule):
    """A term in the loss, of strength `rate`, that depends only on the parameters."""

    rate: Rate
    reach = "element"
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
    reach = "element"

    def prepare(self, count: Array, grads: Gradients) -> Array:
        return safe_sqrt(self.eta / (count + 1.0) ** self.gamma)

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return grad + step.shared * step.normal(grad)


@transformation
def weight_decay(rate: ScalarOrSchedule, mask: MaskLike | None = None) -> Rule:
    """Add `rate * param` on the leaves that `mask` selects, by default all.

    Before an optimizer this is the L2 penalty. Just before `scale_by_learning_rate` it is AdamW's
    decoupled decay. `mask` is a pattern, a tree of booleans or a function that returns one.

    >>> tx = gx.weight_decay(0.5, mask="kernel")
    >>> params, zeros = {"bias": 2.0, "kernel": 2.0}, {"bias": 0.0, "kernel": 0.0}
    >>> jax.tree.map(float, tx.update(zeros, tx.init(params), params)[0])
    {'bias': 0.0, 'kernel': 1.0}
    """
    return WeightDecay(rate, mask=mask)


@transformation
def l1_penalty(rate: ScalarOrSchedule, mask: MaskLike | None = None) -> Rule:
    """Add `rate * sign(param)` on the leaves that `mask` selects, by default all.

    >>> tx = gx.l1_penalty(0.5)
    >>> float(tx.update(0.0, tx.init(-3.0), -3.0)[0])
    -0.5
    """
    return L1Penalty(rate, mask=mask)


@transformation
def gradient_noise(eta: Scalar, gamma: Scalar = 0.55, *, key: int | jax.Array) -> Rule:
    """Add Gaussian noise of variance `eta / t**gamma` at update `t` (Neelakantan et al., 2015).

    The noise depends only on `key`, the step and the leaf's path, so it needs no state.

    >>> tx, zeros = gx.gradient_noise(4.0, key=0), jnp.zeros(10_000)
    >>> round(float(tx.update(zeros, tx.init(zeros))[0].std()), 1)
    2.0
    """
    return GradientNoise(eta, gamma, key)


def decayed(direction: Transformation, rate: ScalarOrSchedule, mask: Any) -> Transformation:
    """A direction, then decoupled weight decay."""
    check_annotated("weight_decay", rate, Rate)
    return chain(direction, weight_decay(rate, mask))
