"""Viewing a leaf as a stack of matrices, and turning such a stack back into the leaf."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from gradxform.numerics.sharding import sharded_like, unsharded


@dataclasses.dataclass(frozen=True)
class Matrix:
    """How a leaf holds matrices. Each index of the axes not named here is a separate matrix.

    Attributes:
        inputs: The axes that make up a matrix's rows.
        outputs: The axes that make up its columns.
        splits: The number of matrices that lie side by side along the outputs, as query, key and
            value do in a fused kernel.
        bias: The path of a bias that is treated as one more row of each matrix.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    splits: int = 1
    bias: str | None = None

    def stack_axes(self, rank: int) -> tuple[int, ...]:
        """The axes that tell one matrix from another."""
        return tuple(axis for axis in range(rank) if axis not in self.inputs + self.outputs)

    def shape(self, leaf_shape: tuple[int, ...]) -> tuple[int, int, int]:
        """The numbers of matrices, rows and columns."""
        count, rows, columns = self._sizes(leaf_shape)
        return count * self.splits, rows + (self.bias is not None), columns // self.splits

    def gather(self, arrays: list[jax.Array]) -> jax.Array:
        """A leaf, followed by its bias if it has one, as an array of (matrices, rows, columns)."""
        shapes = self._part_shapes(arrays[0].shape)
        parts = [
            unsharded(x).reshape(shape).transpose(self._order(shape)).reshape(self._sizes(shape))
            for x, shape in zip(arrays, shapes, strict=True)
        ]
        joined = jnp.concatenate(parts, 1)
        count, rows, columns = joined.shape
        side_by_side = joined.reshape(count, rows, self.splits, columns // self.splits)
        return side_by_side.swapaxes(1, 2).reshape(self.shape(arrays[0].shape))

    def scatter(self, matrices: jax.Array, like: list[jax.Array]) -> list[jax.Array]:
        """The inverse of `gather(like)`. The results are sharded as those arrays are."""
        shapes = self._part_shapes(like[0].shape)
        count, rows, columns = self._sizes(shapes[0])
        side_by_side = matrices.reshape(count, self.splits, *matrices.shape[1:]).swapaxes(1, 2)
        joined = side_by_side.reshape(count, matrices.shape[1], columns)
        results = []
        for part, shape, x in zip((joined[:, :rows], joined[:, rows:]), shapes, like, strict=False):
            order = self._order(shape)
            moved = jnp.moveaxis(part.reshape([shape[a] for a in order]), range(len(shape)), order)
            results.append(sharded_like(moved.reshape(x.shape), x))
        return results

    def _order(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.stack_axes(len(shape)) + self.inputs + self.outputs

    def _sizes(self, shape: tuple[int, ...]) -> list[int]:
        groups = self.stack_axes(len(shape)), self.inputs, self.outputs
        return [math.prod(shape[axis] for axis in group) for group in groups]

    def _part_shapes(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        """The leaf's shape, and the bias's as that of a leaf with one input."""
        one_input = tuple(1 if axis in self.inputs else size for axis, size in enumerate(shape))
        return [shape] if self.bias is None else [shape, one_input]


PLAIN = Matrix((0,), (1,))
