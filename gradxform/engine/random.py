"""Random streams: a hash of the key, the step, the leaf's path and the element's position.

Everything here is elementwise adds, multiplies and bit operations. The compiler therefore fuses
it into the kernel that uses the values, and each device computes only its own shard of them.
The streams are for noise and rounding, not for cryptography.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradxform.engine.devices import require_whole

Seed = tuple[Any, Any]  # two uint32 scalars

_GOLDEN = np.uint32(0x9E3779B9)  # 2**32 over the golden ratio

# Minimax fits. log2(1 + m) = m + m (1 - m) P(m) on [0, 1], to 1.2e-4.
_LOG2 = (0.43872572, -0.23905818, 0.08213065)
# The z with Pr(|Z| > z) = p is v P(v), where v = log2(1 - log2(p)), to 5.4e-5 for p >= 2**-31.
_QUANTILE = (0.60262989, 0.06276186, 0.0086175, 0.00031738313, 0.00011918663)


def step_seed(count: Any, key_words: Any = ()) -> Seed:
    """The seed that all leaves share at one step. Rounding has no key."""
    low = high = jnp.asarray(count).astype(jnp.uint32) * _GOLDEN
    for word in (*key_words, np.uint32(1)):
        low = _mix(low + word, high)
        high = _mix(high + _GOLDEN, low)
    return low, high


def name_seed(name: str) -> Seed:
    """The seed of a leaf's path, or of any other name."""
    low, high = np.frombuffer(hashlib.blake2b(name.encode(), digest_size=8).digest(), "<u4")
    return low, high


def combine(first: Seed, second: Seed) -> Seed:
    """A seed whose stream is unrelated to those of its parts."""
    return first[0] + second[0], first[1] + second[1]


def random_bits(seed: Seed, like: jax.Array) -> jax.Array:
    """Uniform uint32 values in the shape and sharding of `like`."""
    offset, salt = seed
    if like.size > 2**32:  # the position wraps around, so each run of 2**31 gets its own salt
        run = (_position(like, np.float32) * 2.0**-31).astype(jnp.uint32)
        salt = _mix(run, salt)
    return _mix(_position(like, np.uint32) * _GOLDEN + offset, salt)


def normal(seed: Seed, like: jax.Array) -> jax.Array:
    """Standard normal values like `like`, at float32's resolution and within 6.3 deviations."""
    require_whole(like, "Noise")
    if jnp.iscomplexobj(like):
        parts = (normal(combine(seed, name_seed(part)), like.real) for part in ("re", "im"))
        return lax.complex(*parts) * math.sqrt(0.5)
    bits = random_bits(seed, like)
    tail = ((bits >> 1) | 1).astype(jnp.int32).astype(jnp.float32)  # 2**31 times a probability
    v = _log2(32 - _log2(tail))
    magnitude = v * _polynomial(_QUANTILE, v)
    signed = lax.bitcast_convert_type(magnitude, jnp.uint32) ^ (bits << 31)
    return lax.bitcast_convert_type(signed, jnp.float32).astype(like.dtype)


def _mix(x: jax.Array, salt: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer, a bijection of `x`, with `salt` added between its two rounds."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B) + salt
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _position(like: jax.Array, dtype: Any) -> jax.Array:
    """Each element's row-major index, made without a reshape, which a mesh would gather."""
    position = jnp.zeros((), dtype)
    sharding = jax.typeof(like).sharding
    explicit = sharding if any(sharding.spec) else None
    for axis, size in enumerate(like.shape):
        index = lax.broadcasted_iota(dtype, like.shape, axis, out_sharding=explicit)
        position = position * np.int64(size).astype(dtype) + index
    return position


def _log2(x: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(x, jnp.int32)
    m = (bits & 0x7FFFFF).astype(jnp.float32) * 2.0**-23
    return ((bits >> 23) - 127).astype(jnp.float32) + m + m * (1 - m) * _polynomial(_LOG2, m)


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> Any:
    constant, *rest = coefficients
    return constant + x * _polynomial(rest, x) if rest else constant
