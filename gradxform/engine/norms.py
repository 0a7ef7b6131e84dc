"""The Euclidean norm of many arrays, free of overflow and underflow."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradxform.engine.devices import across_shards
from gradxform.engine.layout import PyTree
from gradxform.engine.numerics import abs_sq, is_float, safe_sqrt, widen, working_dtype


class ScaledNorm(NamedTuple):
    """`value` is the norm of `scale` times the arrays. It is finite if every element is."""

    value: jax.Array
    scale: jax.Array


@jax.jit
def scaled_norm(arrays: Sequence[jax.Array]) -> ScaledNorm:
    """Read the arrays once, and a second time only if their squares leave the dtype's range."""
    info = jnp.finfo(working_dtype(*arrays))

    def sum_of_squares(scale: jax.Array | None = None) -> jax.Array:
        sums = [_sum_of_squares(array, scale).astype(info.dtype) for array in arrays]
        return jnp.sum(jnp.array(sums, info.dtype))

    total = sum_of_squares()
    jump = jnp.array(2.0 ** (info.maxexp * 5 // 8), info.dtype)
    scale = jnp.where(total > info.max, 1 / jump, jnp.where(total < 1 / jump, jump, 1))
    total = lax.cond(scale == 1, lambda: total, lambda: sum_of_squares(scale))
    return ScaledNorm(safe_sqrt(total), scale)


def global_norm(tree: PyTree) -> jax.Array:
    """The Euclidean norm over all floating-point leaves of `tree`, in at least float32.

    >>> float(gx.global_norm({"a": jnp.array([3.0]), "b": 4.0}))
    5.0
    """
    leaves = jax.tree.leaves(tree)
    norm = scaled_norm([x for x in leaves if is_float(x) or isinstance(x, float | complex)])
    return norm.value / norm.scale


@jax.jit
def _sum_of_squares(x: jax.Array, scale: jax.Array | None) -> jax.Array:
    x = widen(x) if scale is None else widen(x) * scale.astype(working_dtype(x, scale))
    return across_shards(lax.psum, jnp.sum(abs_sq(x)))
