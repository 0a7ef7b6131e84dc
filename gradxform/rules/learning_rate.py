"""Rules that set the size of a step."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradxform.engine.rule import Gradients, Rule, Slots, Step
from gradxform.numerics.arguments import Rate


class Scale(Rule):
    """Multiply by a factor, and keep the sign."""

    factor: Rate
    role = "scale"

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return self.factor * grad


class ScaleLayers(Rule):
    """Multiply each of a stack of layers by its own factor."""

    factors: Array

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        if self.factors.shape != grad.shape[:1]:
            raise ValueError(
                f"The factors have shape {self.factors.shape}, but the leaf {grad.shape}. Give "
                "one number, or one for each index of its first axis."
            )
        return jnp.expand_dims(self.factors, range(1, grad.ndim)).astype(grad.dtype) * grad


class ScaleByLearningRate(Rule):
    """Go downhill."""

    learning_rate: Rate
    role = "learning_rate"

    def prepare(self, count: Array, grads: Gradients) -> Any:
        return self.learning_rate

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return -step.shared * grad
