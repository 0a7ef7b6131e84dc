"""The rule that turns a direction into a step."""

from typing import Any

from jax import Array

from gradxform.engine.rule import Gradients, Rule, Slots, Step
from gradxform.numerics.arguments import Rate, Scalar, scheduled


class ScaleByLearningRate(Rule):
    """Go downhill."""

    learning_rate: Rate
    role = "learning_rate"

    def prepare(self, count: Array, grads: Gradients) -> Scalar:
        return scheduled("learning_rate", self.learning_rate, count)

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return -step.shared * grad
