"""Rules that set the size of a step."""

from typing import Any

from jax import Array

from gradxform.engine.rule import Gradients, Rule, Slots, Step
from gradxform.numerics.arguments import Rate


class Scale(Rule):
    """Multiply by a rate, and keep the sign."""

    learning_rate: Rate

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return self.learning_rate * grad


class ScaleByLearningRate(Rule):
    """Go downhill."""

    learning_rate: Rate
    role = "learning_rate"

    def prepare(self, count: Array, grads: Gradients) -> Any:
        return self.learning_rate

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return -step.shared * grad
