"""Muon."""

import math
from typing import Any

from jax import Array

from gradxform.engine.rule import Rule, Slots, Step
from gradxform.numerics.arguments import Positive
from gradxform.numerics.linalg import orthogonalize


class Orthogonalize(Rule):
    """Set every singular value of a matrix near `0.2 √max(m, n)`, the size of an AdamW step."""

    eps: Positive
    stacked = True

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return 0.2 * math.sqrt(max(grad.shape[-2:])) * orthogonalize(grad, self.eps)
