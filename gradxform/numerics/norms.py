"""The Euclidean norm of many arrays, free of overflow and underflow."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradxform.numerics.dtypes import widen, working_dtype
from gradxform.numerics.elementwise import abs_sq, safe_sqrt
from gradxform.numerics.sharding import across_shards
from gradxform.numerics.xla import run_if


class ScaledNorm(NamedTuple):
    """`value` is the norm of `scale` times the arrays. It is finite if every element is."""

    value: jax.Array
    scale: jax.Array


@jax.jit
def scaled_norm(arrays: Sequence[jax.Array]) -> ScaledNorm:
    """Sum the squares, or those of rescaled arrays if the plain ones leave the dtype's range."""
    info = jnp.finfo(working_dtype(*arrays))
    jump, zero = (np.array(x, info.dtype) for x in (2.0 ** (info.maxexp * 5 // 8), 0))

    def rescaled(scale: Any) -> Any:
        return functools.reduce(lambda total, x: _add_squares(total, x, scale), arrays, zero)

    total = jnp.sum(jnp.array([_sum_of_squares(x) for x in arrays], info.dtype))
    large, small = total > info.max, total < 1 / jump
    scale = jnp.where(large, 1 / jump, jnp.where(small, jump, 1))
    if jax.default_backend() == "cpu":  # here each sum reads the arrays, and a branch is free
        total = run_if(large | small, lambda _: rescaled(scale), total)
    else:  # here sums can share one read, and a branch waits for the host
        total = jnp.where(large, rescaled(1 / jump), jnp.where(small, rescaled(jump), total))
    return ScaledNorm(safe_sqrt(total), scale)


@jax.jit
def _sum_of_squares(x: jax.Array) -> jax.Array:
    return across_shards(lax.psum, jnp.sum(abs_sq(widen(x))))


@jax.jit
def _add_squares(total: jax.Array, x: jax.Array, scale: jax.Array) -> jax.Array:
    # XLA:CPU writes a scalar out in full if two arrays of one shape use it, so each gets its own.
    scale = jnp.where(total < 0, total, scale)
    return total + _sum_of_squares(x * scale)
