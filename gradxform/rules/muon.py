"""Muon."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from gradxform.engine.rule import Rule, Slots, Step
from gradxform.numerics.linalg import orthogonalize
from gradxform.numerics.sharding import require_whole
from gradxform.trees.matrices import Axes


class Orthogonalize(Rule):
    """Set every singular value of a matrix near `0.2 √max(m, n)`, the size of an AdamW step."""

    axes: Axes = ((0,), (1,))

    def for_leaf(self, path: str) -> Self:
        return self.replace(axes=self.mask.axes_of(path) or self.axes)

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        require_whole(grad, "Muon")
        sharding = jax.typeof(grad).sharding
        if any(sharding.spec):
            whole = jax.sharding.reshard(grad, sharding.update(spec=jax.P()))
            return jax.sharding.reshard(self.update(whole, slots, param, step), sharding)
        inputs, outputs = self.axes
        last = range(-len(inputs + outputs), 0)
        moved = jnp.moveaxis(grad, inputs + outputs, last)
        m, n = (math.prod(grad.shape[axis] for axis in side) for side in self.axes)
        matrices = moved.reshape(*moved.shape[: last.start], m, n)
        result = 0.2 * math.sqrt(max(m, n)) * orthogonalize(matrices) if grad.size else matrices
        return jnp.moveaxis(result.reshape(moved.shape), last, inputs + outputs)
