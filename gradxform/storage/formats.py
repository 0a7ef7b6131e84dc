"""How a slot is held between steps: as floats, as the bits of bfloat16, or as 8-bit codes.

An 8-bit code is a minifloat times a power of two, of which each row has its own. Going down from
that power, the codes fall 8 to an octave as far as a knee, then 2 to an octave. Code 0 is zero. An
int8 has 12 fine octaves and 15 coarse ones. A uint8, which holds squares, has twice as many of
each, and never rounds a positive value to zero.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradxform.numerics.dtypes import is_half, sizes
from gradxform.numerics.elementwise import from_bits, saturate, significand, to_bits
from gradxform.numerics.sharding import across_shards, sharded_like
from gradxform.numerics.xla import materialized, max_abs
from gradxform.storage.rounding import round_stochastically

ROW = 256  # a float32 for each row of this length costs under 2% of its codes
TO_NEAREST = np.uint32(2**31)  # the dither that rounds to the nearest value


class Stored(NamedTuple):
    """One slot of one leaf. Only 8-bit codes have a `scale`, with one entry for each row.

    A float32 entry is an upper bound on the row's magnitudes. A narrow row has only a uint8: the
    float32 exponent of its power of two.
    """

    data: jax.Array
    scale: Any = None


def decode(stored: Stored) -> jax.Array:
    """The values, in at least float32."""
    data = stored.data
    if stored.scale is not None:
        return minifloats(data) * materialized(from_bits(_exponent(stored.scale) << 23))
    if data.dtype == jnp.uint16:
        return from_bits(data.astype(jnp.int32) << 16)
    return data.astype(jnp.float32) if is_half(data) else data


def encode(value: jax.Array, old: Stored, dither: Any, bound: Any = None) -> Stored:
    """`value` in the format of `old`, rounded stochastically by uniform uint32 `dither`.

    A `bound` on each row's magnitudes saves 8-bit codes the pass that finds their scale.
    """
    dtype = old.data.dtype
    if dtype.itemsize >= 4:
        return Stored(saturate(value, dtype).astype(dtype))
    if jnp.issubdtype(dtype, jnp.floating):
        return Stored(_round(value, dtype, dither).astype(dtype))
    value = _no_derivative(value)
    if dtype == jnp.uint16:  # integers, since XLA:CPU widens bfloat16 arrays even to select one
        return Stored((to_bits(_round(value, jnp.bfloat16, dither)) >> 16).astype(dtype))
    bound = row_bound(value, old.scale) if bound is None else sharded_like(bound, old.scale)
    scale = bound if old.scale.dtype == jnp.float32 else _exponent(bound).astype(jnp.uint8)
    return Stored(_codes(value.astype(jnp.float32), _exponent(scale), old, dither), scale)


def blank(like: jax.Array, dtype: Any, split_vectors: bool) -> Stored:
    """Arrays with the shapes, dtypes and shardings that `encode` gives `like` in this format.

    A row runs along as few axes as make it long, and never along the longest. Each row of a table,
    and each column of an output layer, thus has its own scale. A vector is one row, or with
    `split_vectors` a column: blocks of it would not divide over every mesh that it does.
    """
    data = jnp.zeros_like(like, dtype)
    if data.dtype.itemsize > 1:
        return Stored(data)
    known = sizes(like)
    axes = [axis for axis in range(like.ndim) if axis != np.argmax(known)]
    while math.prod(known[axis] for axis in axes[1:]) >= ROW:
        axes.pop(0)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(like.shape))
    scale = _row_max(like, shape if like.ndim > 1 or split_vectors else ())
    is_long = math.prod(known) >= ROW * math.prod(sizes(scale))
    return Stored(data, scale if is_long else scale.astype(jnp.uint8))


def row_bound(x: jax.Array, scale: jax.Array) -> jax.Array:
    """The largest magnitude in each row of `x`, or NaN, shaped and sharded like a slot's scale."""
    largest = to_bits(_row_max(_no_derivative(x), scale.shape))
    return sharded_like(from_bits(across_shards(lax.pmax, largest, like=scale)), scale)


def minifloats(codes: jax.Array) -> jax.Array:
    """The values of 8-bit codes, at a scale of 1."""
    _, knee_code, knee_bits = _grid(codes.dtype)
    codes = codes.astype(jnp.int32)
    tapered = (jnp.abs(codes) - knee_code) << 20
    bits = jnp.minimum(tapered, tapered << 2) + knee_bits
    return from_bits(jnp.where(codes == 0, 0, bits | (codes & -(2**31))))


def _codes(value: jax.Array, exponent: jax.Array, old: Stored, dither: jax.Array) -> jax.Array:
    dtype = old.data.dtype
    top, knee_code, knee_bits = _grid(dtype)
    magnitude = to_bits(value) & 0x7FFFFFFF
    above_knee = magnitude - materialized(((exponent - 127) << 23) + knee_bits)
    if dtype == jnp.uint8:
        above_knee += _to_logarithmic(value, minifloats(old.data))
    tapered = jnp.maximum(above_knee, above_knee >> 2)
    code = ((tapered + (dither >> 12).astype(jnp.int32)) >> 20) + knee_code
    if dtype == jnp.uint8:
        return lax.clamp(jnp.minimum(magnitude, 1), code, np.int32(top)).astype(dtype)
    code = lax.clamp(np.int32(0), code, np.int32(top))
    return jnp.where(value < 0, -code, code).astype(dtype)


def _grid(dtype: Any) -> tuple[int, int, int]:
    """The code of 1.0, the code of the knee, and the knee's float32 bits."""
    top, fine_octaves = (255, 24) if dtype == jnp.uint8 else (127, 12)
    return top, top - 8 * fine_octaves, (127 - fine_octaves) << 23


def _exponent(scale: jax.Array) -> jax.Array:
    """The float32 exponent of each row's power of two, or infinity's for a row that holds NaN."""
    if scale.dtype == jnp.uint8:
        return scale.astype(jnp.int32)
    bits = to_bits(scale) & 0x7FFFFFFF
    # Two codes of room above the bound, or clipping would bias values that round up past it.
    above = (jnp.minimum(bits, 254 << 23) + (5 << 21)) >> 23
    return jnp.where(bits > 255 << 23, 255, jnp.clip(above, 60, 254))  # below 60, zero has a code


def _row_max(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    axes = [axis for axis in range(x.ndim) if not shape or shape[axis] == 1]
    largest = max_abs(x.astype(jnp.float32), axes)
    return largest if shape else largest.squeeze()


def _round(value: jax.Array, dtype: Any, dither: jax.Array) -> jax.Array:
    return round_stochastically(dtype, saturate(value, dtype).astype(jnp.float32), dither)


def _to_logarithmic(new: jax.Array, old: jax.Array) -> jax.Array:
    """What to add to a change in a float's bits to make it the change in its logarithm.

    A steady decay then crosses every gap between codes in the same number of steps, as even dither
    needs. Rounding the logarithm also leaves the mean of `1 / value`, a step's size, unbiased.
    """
    a, b = significand(new), significand(old)
    return to_bits(1.5 + 0.346 * (a - b) * (3 - a - b)) - to_bits(jnp.float32(1.5))


@jax.custom_jvp
def _no_derivative(x: jax.Array) -> jax.Array:
    return x


@_no_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "Compressed state is rounded, so a derivative through it would be wrong. "
        "Remove `compress` from an optimizer that you differentiate through."
    )
