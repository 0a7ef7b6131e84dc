"""Learning rates and other factors, which set the size of a step."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradxform.engine.rule import Gradients, Leaf, Role, Rule, Slots, Step
from gradxform.interop.transformation import Transform, Transformation, transformation
from gradxform.numerics.arguments import Rate, ScalarOrSchedule, check_annotated, check_number
from gradxform.trees.masks import FirstMatch, Partition, PatternLike
from gradxform.trees.paths import describe
from gradxform.wrappers.chain import chain

# A number, a schedule, or a vector with one number for each layer of a stack.
Factor = ScalarOrSchedule | Sequence[float] | np.ndarray


class Scale(Rule):
    """Multiply by a factor, and keep the sign."""

    factor: Rate
    reach = "element"
    role = "scale"

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return self.factor * grad


class ScaleLeaves(Scale):
    """Multiply some leaves by a factor, to give them a learning rate of their own."""

    @property
    def role(self) -> Role:  # type: ignore[override]
        return _role_of(self.factor)


class ScaleLayers(Rule):
    """Multiply each of a stack of layers by its own factor."""

    factors: Array
    reach = "row"

    @property
    def role(self) -> Role:  # type: ignore[override]
        return _role_of(self.factors)

    def specialize(self, leaf: Leaf) -> Self:
        if self.factors.shape != leaf.shape[:1]:
            raise ValueError(
                f"The factors have shape {self.factors.shape}, but {describe(leaf.path)} has "
                f"{leaf.shape}. Give one number, or one for each index of its first axis."
            )
        return self

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        factors = step.part_of(self.factors).astype(grad.dtype)
        return jnp.expand_dims(factors, range(1, grad.ndim)) * grad


def _role_of(factor: Any) -> Role:
    """Before a normalizer, a factor has an effect only if it is zero or changes over time."""
    is_constant = not (callable(factor) or isinstance(factor, jax.core.Tracer))
    return "leaf_rate" if is_constant and not np.isin(factor, (0, 1)).all() else "scale"


class ScaleByLearningRate(Rule):
    """Go downhill."""

    learning_rate: Rate
    reach = "element"
    role = "learning_rate"

    def prepare(self, count: Array, grads: Gradients) -> Any:
        return self.learning_rate

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return -step.shared * grad


@transformation
def scale_by_learning_rate(
    learning_rate: ScalarOrSchedule | None = None, *, flip_sign: bool = True
) -> Transform:
    """Multiply by `-learning_rate`, a number or a function of the step counted from 0.

    With `flip_sign=False` it keeps the sign, and with no rate it does nothing.

    >>> tx = gx.scale_by_learning_rate(optax.linear_schedule(0.5, 0.0, 100))
    >>> float(tx.update(2.0, tx.init(0.0))[0])
    -1.0
    """
    check_annotated("flip_sign", flip_sign, bool)
    if learning_rate is None:
        return chain()
    return (ScaleByLearningRate if flip_sign else Scale)(learning_rate)


@transformation
def scale_by_path(factors: Mapping[str, Factor] | Mapping[PatternLike, Factor]) -> Transformation:
    """Multiply each leaf by the factor of the first pattern that matches it, if any does.

    A factor is a number, a schedule, or a vector that runs along the leaf's first axis, for scanned
    layers. For layer-wise learning rates, put this after the optimizer. Directly before one
    such as Adam, which undoes any scale, a constant factor other than 0 or 1 is an error.

    >>> tx = gx.chain(gx.sgd(1.0), gx.scale_by_path({"layers": [0.25, 0.5]}))
    >>> ones = {"head": 1.0, "layers": jnp.ones(2)}
    >>> jax.tree.map(lambda x: x.tolist(), tx.update(ones, tx.init(ones))[0])
    {'head': -1.0, 'layers': [-0.25, -0.5]}
    """
    partition, rules = Partition.of(factors), []
    factor: Any
    for index, factor in enumerate(factors.values()):
        mask = FirstMatch(partition, index)
        is_vector = isinstance(factor, list | tuple) or getattr(factor, "ndim", 0) > 0
        if is_vector and not isinstance(factor, jax.core.Tracer):
            for each in factor:
                check_number("factor", each, "[0, inf)")
        rules.append(
            ScaleLayers(jnp.asarray(factor), mask=mask)
            if is_vector
            else ScaleLeaves(factor, mask=mask)
        )
    return chain(*rules)


def descend(direction: Transformation, learning_rate: ScalarOrSchedule) -> Transformation:
    """A direction, then the learning rate."""
    check_annotated("learning_rate", learning_rate, Rate)
    return chain(direction, scale_by_learning_rate(learning_rate))
