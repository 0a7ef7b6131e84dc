"""AdaGrad."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from gradxform.engine.rule import Reach, Rule, Slots, Step
from gradxform.interop.transformation import Transformation, transformation
from gradxform.numerics.arguments import (
    NonNegative,
    Positive,
    Scalar,
    ScalarOrSchedule,
    check_annotated,
)
from gradxform.numerics.elementwise import abs_sq, safe_sqrt
from gradxform.optimizers.scaling import descend
from gradxform.storage.slot import Slot


class ScaleByAdagrad(Rule):
    """Divide by the root of the sum of all squared gradients."""

    initial_accumulator_value: NonNegative
    eps: Positive
    eps_in_sqrt: bool
    reach: ClassVar[Reach] = "element"
    monotone = True
    role = "normalizer"

    @property
    def slots(self) -> dict[str, Slot]:
        return {"sum_of_squares": Slot(nonnegative=True, initial=self.initial_accumulator_value)}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        slots["sum_of_squares"] += abs_sq(grad)
        return grad / root_with_eps(slots["sum_of_squares"], self.eps, self.eps_in_sqrt)


class ScaleByRowAdagrad(ScaleByAdagrad):
    """AdaGrad with one sum for each row, of the mean of its squares."""

    reach = "row"
    monotone = False

    @property
    def slots(self) -> dict[str, Slot]:
        return {"row_sums": super().slots["sum_of_squares"].replace(axes=(0,), compress=False)}

    def slots_for(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"row_sums": self.slots["row_sums"].replace(axes=(0,) if shape else ())}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        rest = tuple(range(1, grad.ndim))
        slots["row_sums"] += jnp.mean(abs_sq(grad), rest)
        return grad / jnp.expand_dims(
            root_with_eps(slots["row_sums"], self.eps, self.eps_in_sqrt), rest
        )


@transformation
def scale_by_adagrad(
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-8,
    eps_in_sqrt: bool = False,
    *,
    per_row: bool = False,
) -> Rule:
    """The direction of `adagrad`, without the learning rate.

    >>> tx = gx.scale_by_adagrad(initial_accumulator_value=9.0)
    >>> round(float(tx.update(4.0, tx.init(0.0))[0]), 5)
    0.8
    """
    check_annotated("per_row", per_row, bool)
    rule = ScaleByRowAdagrad if per_row else ScaleByAdagrad
    return rule(initial_accumulator_value, eps, eps_in_sqrt)


@transformation
def adagrad(
    learning_rate: ScalarOrSchedule = 0.01,
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-8,
    eps_in_sqrt: bool = False,
    *,
    per_row: bool = False,
) -> Transformation:
    """AdaGrad (Duchi et al., 2011): `h += g²`, `p -= lr g / (√h + eps)`.

    With `per_row`, `h` is one number for each index of a leaf's first axis, and adds the mean `g²`.

    >>> tx = gx.adagrad(0.5)
    >>> float(tx.update(8.0, tx.init(0.0))[0])
    -0.5
    """
    direction = scale_by_adagrad(initial_accumulator_value, eps, eps_in_sqrt, per_row=per_row)
    return descend(direction, learning_rate)


def root_with_eps(x: Array, eps: Scalar, eps_in_sqrt: bool) -> Array:
    """`√x` with `eps` added inside the root or after it."""
    return safe_sqrt(x + eps) if eps_in_sqrt else safe_sqrt(x) + eps
