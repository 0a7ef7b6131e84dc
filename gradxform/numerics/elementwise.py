"""The elementwise arithmetic that rules share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def abs_sq(x: jax.Array) -> jax.Array:
    """The squared magnitude of each element; real for complex input.

    >>> gx.abs_sq(jnp.array([3 + 4j]))
    Array([25.], dtype=float32)
    """
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


@jax.custom_jvp
def safe_sqrt(x: jax.Array) -> jax.Array:
    """The square root, with a derivative of 0 rather than infinity at 0.

    >>> float(jax.grad(gx.safe_sqrt)(0.0))
    0.0
    """
    return jnp.sqrt(x)


@safe_sqrt.defjvp
def _safe_sqrt_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Any, Any]:
    (x,), (dx,) = primals, tangents
    slope = jnp.where(x > 0, 0.5 * lax.rsqrt(jnp.where(x > 0, x, 1)), 0)
    return safe_sqrt(x), slope * dx


def clamp(x: jax.Array, largest: float) -> jax.Array:
    """Clamp `x`, or each part of a complex `x`, to `±largest`. NaN stays NaN."""
    if jnp.iscomplexobj(x):
        return lax.complex(clamp(x.real, largest), clamp(x.imag, largest))
    return lax.clamp(np.array(-largest, x.dtype), x, np.array(largest, x.dtype))


def saturate(x: jax.Array, dtype: Any) -> jax.Array:
    """Clamp `x` to the finite range of `dtype`."""
    return clamp(x, min(float(jnp.finfo(dtype).max), float(jnp.finfo(x.dtype).max)))


def keep_squarable(x: jax.Array) -> jax.Array:
    """Clamp `x` so that its square is finite. Infinity becomes NaN, so that it is not hidden."""
    return clamp(x + 0 * x, 2.0 ** (jnp.finfo(x.dtype).maxexp // 2 - 2))


def nonzero(divisor: jax.Array) -> jax.Array:
    """A divisor with 1 in place of 0, for a quotient whose numerator is then 0 too."""
    return jnp.where(divisor == 0, 1, divisor)


def to_bits(x: jax.Array) -> jax.Array:
    """The bits of a float32, as an int32."""
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    """The float32 with these bits."""
    return lax.bitcast_convert_type(bits, jnp.float32)


def significand(x: jax.Array) -> jax.Array:
    """The magnitude of float32 `x` over the power of two that brings it into [1, 2)."""
    return from_bits(to_bits(x) & 0x7FFFFF | 0x3F800000)
