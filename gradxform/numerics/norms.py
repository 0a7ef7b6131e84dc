"""The Euclidean norm of many arrays, free of overflow and underflow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradxform.numerics.dtypes import is_smaller, widen, working_dtype
from gradxform.numerics.elementwise import abs_sq, safe_sqrt
from gradxform.numerics.sharding import across_shards, spans_devices
from gradxform.numerics.xla import materialized, sum_each, sum_together, summable

_SMALL = 4096  # below this many elements, launching an array's kernel costs more than running it


class ScaledNorm(NamedTuple):
    """`value` is the norm of `scale` times the arrays. It is finite if every element is."""

    value: jax.Array
    scale: jax.Array


@jax.jit
def scaled_norm(arrays: Sequence[jax.Array]) -> ScaledNorm:
    """Sum the squares, or those of rescaled arrays if the plain ones leave the dtype's range."""
    dtype = jnp.finfo(working_dtype(*arrays)).dtype
    if not arrays:
        return ScaledNorm(jnp.zeros((), dtype), jnp.ones((), dtype))
    if not any(map(spans_devices, arrays)):
        small = [widen(x).ravel() for x in arrays if is_smaller(x.shape, _SMALL)]
        arrays = [x for x in arrays if not is_smaller(x.shape, _SMALL)]
        arrays += [jnp.concatenate(small, dtype=working_dtype(*small))] if small else []
    jump = _jump(dtype)
    total, scale = lax.platform_dependent(arrays, jump, cpu=_with_branch, default=_in_one_pass)
    return ScaledNorm(safe_sqrt(total), scale)


@jax.jit(static_argnames="keep")
def square_sums(x: jax.Array, keep: tuple[int, ...]) -> list[jax.Array]:
    """Three sums of squares over all axes but those in `keep`, of which one is within range.

    They are for `x`, `x` scaled down and `x` scaled up. The sums of an array's parts can be added.
    """
    jump, axes = _jump(working_dtype(x)), _row_axes(x, keep)
    squares = [_squares(summable(x), scale) for scale in (jnp.ones_like(jump), 1 / jump, jump)]
    return _totals(sum_each(squares, axes), keep)


@jax.jit(static_argnames="keep")
def plain_square_sums(arrays: Sequence[jax.Array], keep: tuple[int, ...]) -> list[jax.Array]:
    """The sum of squares of each of some arrays of one shape, over all axes but those in `keep`."""
    squares = [_squares(summable(x), None) for x in arrays]
    return _totals(sum_each(squares, _row_axes(arrays[0], keep)), keep)


def _totals(row_sums: list[jax.Array], keep: tuple[int, ...]) -> list[jax.Array]:
    """Finish several sums in one kernel."""
    with jax.numpy_dtype_promotion("standard"):
        rows = materialized(jnp.stack(row_sums))
    axes = [axis for axis in range(1, rows.ndim) if axis - 1 not in keep]
    return list(across_shards(lax.psum, rows.sum(axes, keepdims=True)))


def norm_from(sums: Sequence[jax.Array]) -> ScaledNorm:
    """The norm from the three results of `square_sums`."""
    (plain, down, up), jump = sums, _jump(sums[0].dtype)
    total = _choose(plain, jump, down, up, plain)
    return ScaledNorm(safe_sqrt(total), _choose(plain, jump, 1 / jump, jump, 1))


def rms(x: jax.Array, keep: tuple[int, ...] = ()) -> jax.Array:
    """The root mean square over all axes but those in `keep`. The others get a length of 1."""
    axes = tuple(axis for axis in range(x.ndim) if axis not in keep)
    total = jnp.sum(abs_sq(summable(widen(x))), axes, keepdims=True)
    return safe_sqrt(total / max(x.size // max(total.size, 1), 1))


def _with_branch(arrays: Sequence[jax.Array], jump: jax.Array) -> tuple[jax.Array, jax.Array]:
    """On a CPU each sum is another pass over the arrays, and a branch is free."""

    def rescaled(scale: jax.Array) -> jax.Array:
        total = jnp.zeros_like(scale)
        for x in arrays:
            total = _add_squares(total, x, scale)
        return total

    plain = jnp.array([_sum_of_squares(x) for x in arrays], jump.dtype).sum()
    scale = _choose(plain, jump, 1 / jump, jump, 1)
    return lax.cond(scale == 1, lambda _: plain, rescaled, scale), scale


def _in_one_pass(arrays: Sequence[jax.Array], jump: jax.Array) -> tuple[jax.Array, jax.Array]:
    """On an accelerator three sums share one read, and a branch would wait for the host."""
    scales = jnp.ones_like(jump), 1 / jump, jump
    if any(map(spans_devices, arrays)):  # the compiler combines the all-reduces of scalars into one
        plain, down, up = (sum(_sum_of_squares(x, scale) for x in arrays) for scale in scales)
    else:
        plain, down, up = (sum_together([_row_sums(x, scale) for x in arrays]) for scale in scales)
    return _choose(plain, jump, down, up, plain), _choose(plain, jump, 1 / jump, jump, 1)


def _jump(dtype: Any) -> Any:
    """The factor that brings squares which overflow or underflow back into the dtype's range."""
    return np.array(2.0 ** (jnp.finfo(dtype).maxexp * 5 // 8), jnp.finfo(dtype).dtype)


def _choose(plain: Any, jump: jax.Array, large: Any, small: Any, usual: Any) -> jax.Array:
    return jnp.where(jnp.isinf(plain), large, jnp.where(plain < 1 / jump, small, usual))


@jax.jit
def _sum_of_squares(x: jax.Array, scale: jax.Array | None = None) -> jax.Array:
    return across_shards(lax.psum, jnp.sum(_squares(summable(x), scale)))


@jax.jit
def _row_sums(x: jax.Array, scale: jax.Array) -> jax.Array:
    """A GPU needs two kernels to sum a large array, and all arrays can share the second."""
    return jnp.sum(_squares(x, scale), _row_axes(x))


def _row_axes(x: jax.Array, keep: tuple[int, ...] = ()) -> tuple[int, ...]:
    """The fewest last axes that make a row long enough to sum efficiently, without `keep`."""
    first = x.ndim - 1
    while first > 0 and is_smaller(x.shape[first:], 256):
        first -= 1
    return tuple(axis for axis in range(x.ndim)[first:] if axis not in keep)


@jax.jit
def _add_squares(total: jax.Array, x: jax.Array, scale: jax.Array) -> jax.Array:
    # Each array gets its own copy of `scale`. XLA:CPU would merge the broadcasts of one scalar to
    # arrays of one shape, and write the result to memory.
    return total + _sum_of_squares(x, jnp.where(total < 0, total, scale))


def _squares(x: jax.Array, scale: jax.Array | None) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        return abs_sq(widen(x) if scale is None else widen(x) * scale)
