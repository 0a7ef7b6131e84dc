"""Stochastic rounding: right on average, however small the change."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradxform.numerics.elementwise import from_bits, to_bits
from gradxform.numerics.random import GOLDEN, Seed, random_bits
from gradxform.numerics.sharding import sharded_like
from gradxform.numerics.windows import Window


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def round_stochastically(dtype: Any, x: jax.Array, dither: jax.Array) -> jax.Array:
    """Move float32 `x` to one of its two neighbours in `dtype`, and return it as float32.

    The nearer neighbour is the likelier one, given uniform uint32 `dither`. The work is on integer
    bits, since the compiler may drop a conversion to `dtype` and back. The derivative is that of
    the expected value: 1.
    """
    info = jnp.finfo(dtype)
    dropped = 23 - info.nmant

    def drop_bits(y: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(y, jnp.uint32) + (dither >> (32 - dropped))
        return lax.bitcast_convert_type(bits >> dropped << dropped, jnp.float32)

    if dtype == jnp.float16:  # its subnormals have the spacing of its smallest normal numbers
        tiny = float(info.smallest_normal)
        shift = jnp.where(jnp.abs(x) < tiny, jnp.copysign(tiny, x), 0)
        rounded = drop_bits(x + shift) - shift
    else:
        rounded = drop_bits(x)
    return jnp.where(jnp.isnan(x), x, rounded)


@round_stochastically.defjvp
def _round_jvp(dtype: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return round_stochastically(dtype, *primals), tangents[0]


@jax.jit
def representable_update(
    update: jax.Array,
    param: jax.Array,
    grad: jax.Array | None,
    step: Seed,
    leaf: Seed,
    window: Window | None = None,
) -> jax.Array:
    """An update, equal to `update` on average, that half-precision `param` can absorb exactly.

    A run that calls `init` anew repeats its step counts, so the dither also depends on the leading
    16 bits of `grad`. With fewer bits, a weight would see too few dithers, which biases its steps.
    With all 32, a difference in the gradient's last bit would change which weights move.
    """
    start, update = sharded_like(param, update).astype(jnp.float32), update.astype(jnp.float32)
    dither = random_bits(step + leaf, start, window)
    if grad is not None:
        bits = lax.stop_gradient(sharded_like(grad, start)).astype(jnp.float32).view(jnp.uint32)
        dither += ((bits ^ step[0]) >> 16) * GOLDEN
    end = round_stochastically(param.dtype, start + update, dither)
    return jnp.where(jnp.isinf(start), update, end - start)


@jax.custom_jvp
def add_stochastically(x: jax.Array, change: jax.Array, dither: jax.Array) -> jax.Array:
    """`x + change`, right on average even where float32 would round the change away.

    The change is first moved to one of the two nearest multiples of the spacing of `x`.
    """
    if x.dtype == jnp.complex64:
        real, imaginary = (
            add_stochastically(f(x), f(change), dither) for f in (jnp.real, jnp.imag)
        )
        return lax.complex(real, imaginary)
    if x.dtype != jnp.float32:
        return x + change
    exponent = jnp.clip(to_bits(x) & 0x7F800000, 24 << 23, 254 << 23)
    spacing, inverse = (
        from_bits(exponent - (23 << 23)),
        from_bits((254 << 23) - exponent + (23 << 23)),
    )
    multiples = change * inverse
    rounded = jnp.floor(multiples + (dither >> 8).astype(jnp.int32).astype(x.dtype) * 2.0**-24)
    return x + jnp.where(jnp.abs(multiples) < 2**10, rounded * spacing, change)


@add_stochastically.defjvp
def _add_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return add_stochastically(*primals), tangents[0] + tangents[1]
