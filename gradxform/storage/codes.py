"""The arithmetic of 8-bit codes.

A code is a minifloat times a power of two, which the values of one block share. Going down from
that power, the codes fall 8 to an octave as far as a knee, then 2 to an octave. Code 0 is zero. An
int8 has 12 fine octaves and 15 coarse ones. A uint8, which holds squares, has twice as many of
each, and never rounds a positive value to zero.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradxform.numerics.elementwise import from_bits, significand, to_bits
from gradxform.numerics.sharding import across_shards, sharded_like
from gradxform.numerics.xla import materialized, max_abs


def decode(codes: jax.Array, scale: jax.Array) -> jax.Array:
    """The float32 values of some codes, given the scale of each block."""
    return minifloats(codes) * materialized(from_bits(exponent_of(scale) << 23))


def block_bound(x: jax.Array, scale: jax.Array) -> jax.Array:
    """The largest magnitude in each block of `x`, or NaN, shaped and sharded like `scale`."""
    largest = to_bits(block_max(no_derivative(x), scale.shape))
    return sharded_like(from_bits(across_shards(lax.pmax, largest, like=scale)), scale)


def minifloats(codes: jax.Array) -> jax.Array:
    """The values of 8-bit codes, at a scale of 1."""
    _, knee_code, knee_bits = _grid(codes.dtype)
    codes = codes.astype(jnp.int32)
    tapered = (jnp.abs(codes) - knee_code) << 20
    bits = jnp.minimum(tapered, tapered << 2) + knee_bits
    return from_bits(jnp.where(codes == 0, 0, bits | (codes & -(2**31))))


def encode(value: jax.Array, scale: jax.Array, old: jax.Array, dither: jax.Array) -> jax.Array:
    """The codes that replace `old` ones, rounded stochastically by uniform uint32 `dither`."""
    dtype, value, exponent = old.dtype, value.astype(jnp.float32), exponent_of(scale)
    top, knee_code, knee_bits = _grid(dtype)
    magnitude = to_bits(value) & 0x7FFFFFFF
    above_knee = magnitude - materialized(((exponent - 127) << 23) + knee_bits)
    if dtype == jnp.uint8:
        above_knee += _to_logarithmic(value, minifloats(old))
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


def exponent_of(scale: jax.Array) -> jax.Array:
    """The float32 exponent of each block's power of two, or infinity's for a block with NaN."""
    if scale.dtype == jnp.uint8:
        return scale.astype(jnp.int32)
    bits = to_bits(scale) & 0x7FFFFFFF
    # Two codes of room above the bound, or clipping would bias values that round up past it.
    above = (jnp.minimum(bits, 254 << 23) + (5 << 21)) >> 23
    return jnp.where(bits > 255 << 23, 255, jnp.clip(above, 60, 254))  # below 60, zero has a code


def block_max(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The largest magnitude in each block of `x`, for scales of this shape."""
    axes = [axis for axis in range(x.ndim) if not shape or shape[axis] == 1]
    largest = max_abs(x.astype(jnp.float32), axes)
    return largest if shape else largest.squeeze()


def _to_logarithmic(new: jax.Array, old: jax.Array) -> jax.Array:
    """What to add to a change in a float's bits to make it the change in its logarithm.

    A steady decay then crosses every gap between codes in the same number of steps, as even dither
    needs. Rounding the logarithm also leaves the mean of `1 / value`, a step's size, unbiased.
    """
    a, b = significand(new), significand(old)
    return to_bits(1.5 + 0.346 * (a - b) * (3 - a - b)) - to_bits(jnp.float32(1.5))


@jax.custom_jvp
def no_derivative(x: jax.Array) -> jax.Array:
    return x


@no_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "Compressed state is rounded, so a derivative through it would be wrong. "
        "Remove `compress` from an optimizer that you differentiate through."
    )
