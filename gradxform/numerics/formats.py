"""The formats that hold a slot between steps: 32, 16 or 8 bits for each element."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradxform.numerics.dtypes import working_dtype
from gradxform.numerics.elementwise import from_bits, saturate, significand, to_bits
from gradxform.numerics.rounding import round_stochastically
from gradxform.numerics.sharding import across_shards
from gradxform.numerics.xla import fused_max

SMALLEST_COMPRESSED_LEAF = 256


class Stored(NamedTuple):
    """One slot of one leaf. Only the 8-bit format has a scale."""

    data: jax.Array
    scale: Any = None


class Full:
    """The value itself, in at least float32. It saturates rather than overflows."""

    dtypes = ("float32", "float64", "complex64", "complex128")

    def dtype(self, param: jax.Array, nonnegative: bool) -> Any:
        dtype = working_dtype(param)
        return jnp.finfo(dtype).dtype if nonnegative else dtype

    def pack(self, value: jax.Array, old: jax.Array, dtype: Any, dither: Any) -> Stored:
        return Stored(saturate(value, dtype).astype(dtype))

    def unpack(self, stored: Stored) -> jax.Array:
        return stored.data


class Half:
    """The bits of a bfloat16, rounded stochastically so that slow averages keep moving.

    They are kept as integers, since XLA:CPU widens real bfloat16 arrays even to choose between two.
    """

    dtypes = ("uint16",)

    def dtype(self, param: jax.Array, nonnegative: bool) -> Any:
        return jnp.uint16

    def pack(self, value: jax.Array, old: jax.Array, dtype: Any, dither: Any) -> Stored:
        value = _no_derivative(saturate(value, jnp.bfloat16).astype(jnp.float32))
        return Stored(
            (to_bits(round_stochastically(jnp.bfloat16, value, dither)) >> 16).astype(dtype)
        )

    def unpack(self, stored: Stored) -> jax.Array:
        return from_bits(stored.data.astype(jnp.int32) << 16)


class Byte:
    """A tapered minifloat, rounded stochastically, times one power of two for the whole leaf.

    Going down from the scale, the codes fall 8 to an octave as far as a knee, then 2 to an octave.
    Code 0 is zero. An int8 slot has 12 fine octaves and 15 coarse ones. A uint8 slot, which holds
    squares, has twice as many of each, and never rounds a positive value to zero.

    Scales for blocks of a leaf would not divide evenly over every mesh that the leaf itself does.
    """

    dtypes = ("int8", "uint8")

    def dtype(self, param: jax.Array, nonnegative: bool) -> Any:
        return jnp.uint8 if nonnegative else jnp.int8

    def pack(self, value: jax.Array, old: jax.Array, dtype: Any, dither: Any) -> Stored:
        top, knee_code, knee_bits = self._grid(dtype)
        value = _no_derivative(value.astype(jnp.float32))
        magnitude = to_bits(value) & 0x7FFFFFFF
        largest = across_shards(lax.pmax, fused_max(magnitude, range(value.ndim)).reshape(()))
        exponent = jnp.clip((largest >> 23) + 1, 64, 254)
        scale = jnp.where(largest > 0x7F800000, jnp.nan, from_bits(exponent << 23))

        above_knee = magnitude - (((exponent - 127) << 23) + knee_bits)
        if dtype == jnp.uint8:
            above_knee += _bend(value, old.astype(jnp.float32))
        tapered = jnp.maximum(above_knee, above_knee >> 2)
        code = ((tapered + (dither >> 12).astype(jnp.int32)) >> 20) + knee_code
        if dtype == jnp.uint8:
            return Stored(jnp.clip(code, jnp.minimum(magnitude, 1), top).astype(dtype), scale)
        code = jnp.clip(code, 0, top)
        return Stored(jnp.where(value < 0, -code, code).astype(dtype), scale)

    def unpack(self, stored: Stored) -> jax.Array:
        _, knee_code, knee_bits = self._grid(stored.data.dtype)
        code = stored.data.astype(jnp.int32)
        tapered = (jnp.abs(code) - knee_code) << 20
        bits = jnp.minimum(tapered, tapered << 2) + knee_bits
        return from_bits(jnp.where(code == 0, 0, bits | (code & -(2**31)))) * stored.scale

    def _grid(self, dtype: Any) -> tuple[int, int, int]:
        """The code of 1.0, the code of the knee, and the knee's float32 bits."""
        top, fine_octaves = (255, 24) if dtype == jnp.uint8 else (127, 12)
        return top, top - 8 * fine_octaves, (127 - fine_octaves) << 23


Format = Full | Half | Byte
FORMATS: dict[int, Format] = {32: Full(), 16: Half(), 8: Byte()}


def format_for(leaf: jax.Array, bits: int) -> Format:
    """The format of a leaf's slots when `bits` are asked for."""
    if bits < 32 and jnp.iscomplexobj(leaf):
        raise TypeError(
            "`compress` cannot store the state of complex parameters. "
            "Give them an uncompressed optimizer with `groups`."
        )
    return FORMATS[bits if leaf.size >= SMALLEST_COMPRESSED_LEAF else 32]


def stored_dtypes(leaf: jax.Array, bits: int) -> tuple[str, ...]:
    """What a leaf's slots may be. Under `shard_map`, a small leaf may be part of a large one."""
    return tuple(dict.fromkeys(format_for(leaf, bits).dtypes + FORMATS[bits].dtypes))


def format_of(stored: Stored) -> Format:
    """The format that a slot is in."""
    return FORMATS[min(8 * stored.data.dtype.itemsize, 32)]


def _bend(new: jax.Array, old: jax.Array) -> jax.Array:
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
