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

from gradxform.numerics.elementwise import significand, to_bits
from gradxform.numerics.sharding import explicit_sharding, require_whole
from gradxform.numerics.windows import Window

# A uint32[2]. XLA would inline a scalar seed as a constant, and compile one kernel per leaf.
Seed = Any

GOLDEN = np.uint32(0x9E3779B9)  # 2**32 over the golden ratio
_PLASTIC = np.uint32(0xC13FA9A9)  # 2**32 over the plastic ratio

# Minimax fits, lowest power first. log2(m) - (m - 1) on [1, 2], to 9e-4.
_LOG2 = (-1.1641725, 2.06470001, -1.05974814, 0.15922063)
# The z with Pr(|Z| > z) = p is v P(v), where v = log2(1 - log2(p)), to 8e-4 for p >= 2**-31.
_QUANTILE = (0.59721524, 0.07312603, 0.00242535, 0.00177926)


def step_seed(count: Any, key_words: Any = ()) -> Seed:
    """The seed that all leaves share at one step. Rounding has no key."""
    words = jnp.array([*key_words, jnp.asarray(count).astype(jnp.uint32), GOLDEN], jnp.uint32)
    salts = _PLASTIC * np.arange(1, 2 * len(words) + 1, dtype=np.uint32).reshape(2, -1)
    # A reduction is not fused into its consumers. Without it, every leaf's kernel would rehash.
    return jnp.sum(mix(mix(words[None] + salts, salts), salts), axis=1, dtype=jnp.uint32)


def name_seed(name: str) -> Seed:
    """The seed of a leaf's path, or of any other name. The sum of two seeds is a third."""
    return np.frombuffer(hashlib.blake2b(name.encode(), digest_size=8).digest(), "<u4")


def random_bits(seed: Seed, like: jax.Array, window: Window | None = None) -> jax.Array:
    """Uniform uint32 values in the shape and sharding of `like`. The high bits are the best."""
    offset, salt = seed
    size = like.size if window is None else window.length * math.prod(like.shape[1:])
    # The position wraps around in a larger leaf, so each run of 2**31 elements gets its own salt.
    if isinstance(size, int) and size > 2**32:
        salt = mix(
            _ramp(like, jnp.float32(0), np.float32(2.0**-31), window).astype(jnp.uint32), salt
        )
    return mix(_ramp(like, offset, GOLDEN, window), salt)


def slot_dither(
    count: jax.Array, name: str, new: jax.Array, squares: Any, window: Window | None
) -> jax.Array:
    """Uniform uint32 values for rounding a slot. A nonnegative one passes its old `squares`.

    Each element follows the golden-ratio sequence, which covers the range evenly: a value that
    should cross a gap in 100 steps does so in about 100, where with independent draws it may take
    10 or 500. Gradients that come at a fixed period would meet only a few of its values, so the
    sequence takes a random jump every 64 steps. Squares decay over thousands of steps, so for them
    it never jumps as they shrink, and always as they grow.
    """
    stride, start = name_seed(name)
    step = count.astype(jnp.uint32)
    if squares is None:
        return _ramp(new, step * GOLDEN + mix(step >> 6, start), stride | 1, window)
    jump = jnp.where(new < squares, 0, mix(step, start))
    return _ramp(new, step * GOLDEN + start, stride | 1, window) + jump


def normal(seed: Seed, like: jax.Array, window: Window | None = None) -> jax.Array:
    """Standard normal values like `like`, at float32's resolution and within 6.3 deviations."""
    require_whole(like, "Noise")
    if jnp.iscomplexobj(like):
        parts = (normal(seed + name_seed(part), like.real, window) for part in ("re", "im"))
        return lax.complex(*parts) * math.sqrt(0.5)
    # A random sign times 2**31 p, for a uniform tail probability p that is never zero.
    uniform = (random_bits(seed, like, window) | 1).astype(jnp.int32).astype(jnp.float32)
    v = _log2(-_log2(jnp.abs(uniform), minus=32))
    return jnp.copysign(v * _polynomial(_QUANTILE, v), uniform).astype(like.dtype)


def mix(x: jax.Array, salt: Any) -> jax.Array:
    """A bijection of uint32 `x`: the two rounds of MurmurHash3's finalizer, with `salt` between."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B) + salt
    return (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)


def _ramp(like: jax.Array, start: jax.Array, stride: Any, window: Window | None) -> jax.Array:
    """`start + stride * position`, where `position` is each element's row-major index in its leaf.

    It is built from iotas, since a mesh would all-gather a reshape. Every term depends on `start`,
    or loop-invariant code motion would hoist it out of a training loop and keep it in memory.
    """
    sizes = [math.prod(like.shape[axis + 1 :]) for axis in range(like.ndim)]
    numpy: Any = np if isinstance(like.size, int) else jnp  # a symbolic size needs JAX
    strides = numpy.array(sizes).astype(stride.dtype) * stride
    ramp = start * (1 - strides.sum(dtype=stride.dtype, keepdims=True))[0]
    explicit, rows = explicit_sharding(like), window.positions(like) if window else None
    for axis in range(like.ndim):
        index = lax.broadcasted_iota(stride.dtype, like.shape, axis, out_sharding=explicit)
        if axis == 0 and rows is not None:
            index = lax.broadcast_in_dim(
                rows.astype(stride.dtype), like.shape, (0,), out_sharding=explicit
            )
        ramp += (start + index) * strides[axis]
    return ramp


def _log2(x: jax.Array, minus: int = 0) -> jax.Array:
    """`log2(x) - minus`: the float's bits read as an integer, plus a fit of what that misses."""
    linear = (to_bits(x) - ((127 + minus) << 23)).astype(jnp.float32) * 2.0**-23
    return linear + _polynomial(_LOG2, significand(x))


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> Any:
    """A cubic by Estrin's scheme, which has a shorter chain of dependent products than Horner's."""
    a, b, c, d = coefficients
    return (a + b * x) + (c + d * x) * (x * x)
