"""Orthogonalizing matrices with nothing but matrix products."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from gradxform.numerics.elementwise import abs_sq, clamp, safe_sqrt
from gradxform.numerics.xla import run_if

# Odd quintics `a x + b x³ + c x⁵`. Each is the minimax fit to 1 over the range of the one before
# (the method of Amsel et al., 2025), with 1% of room for rounding. Together they take
# [0.004, 1.01] into [0.85, 1.15].
_QUINTICS = (
    (8.06, -22.26103, 15.94916),
    (3.90151, -2.7829, 0.51493),
    (3.34078, -2.4586, 0.49112),
    (2.33751, -1.67796, 0.40773),
)


def orthogonalize(x: Array) -> Array:
    """Bring the singular values of a matrix, or a stack of them, near 1."""
    x = clamp(x, float(jnp.finfo(x.dtype).max) / 16)  # so that `1 / largest` is a normal number
    largest = jnp.max(jnp.abs(x), axis=(-2, -1), keepdims=True)

    def iterate(x: Array, on_gram: bool = False) -> Array:
        return _iterate(x / _positive(largest), on_gram)

    def on_cpu(x: Array) -> Array:
        # Staying with the Gram matrix saves work but squares the condition number, which is too
        # much for the reduced precision that accelerators multiply in.
        run = functools.partial(iterate, on_gram=max(x.shape[-2:]) >= 1.5 * min(x.shape[-2:]))
        # Inside a branch, large leaves take turns with one block of scratch memory.
        return run_if(jnp.any(largest != 0), run, x) if x.size >= 2**17 else run(x)

    return lax.platform_dependent(x, cpu=on_cpu, default=iterate)


def _iterate(x: Array, on_gram: bool) -> Array:
    """Apply each quintic as `x ← (a + b G + c G²) x`, where `G` is the smaller Gram matrix."""
    wide = x.shape[-2] <= x.shape[-1]

    def gram_of(x: Array) -> Array:
        return x @ x.conj().mT if wide else x.conj().mT @ x

    def times(factor: Array, x: Array) -> Array:
        return factor @ x if wide else x @ factor

    gram = gram_of(x)
    identity = jnp.eye(gram.shape[-1], dtype=x.dtype)
    identity = lax.expand_dims(identity, range(x.ndim - 2))
    square = gram @ gram
    # The largest singular value is at most ‖G²‖^¼, a far tighter bound than ‖x‖ itself.
    shrink = lax.rsqrt(_positive(safe_sqrt(jnp.sum(abs_sq(square), (-2, -1), keepdims=True))))
    gram, square = gram * shrink, square * (shrink * shrink)
    pending = []  # the factors that `x` has yet to be multiplied by
    for index, (a, b, c) in enumerate(_QUINTICS, 1):
        factor = a * identity + b * gram + c * square
        pending.append(factor * jnp.sqrt(shrink) if index == 1 else factor)
        if index == len(_QUINTICS) or not on_gram:
            x, pending = times(functools.reduce(jnp.matmul, reversed(pending)), x), []
        if index < len(_QUINTICS):
            gram = factor @ gram @ factor if on_gram else gram_of(x)
            square = gram @ gram
    return x


def _positive(divisor: Array) -> Array:
    return jnp.where(divisor == 0, 1, divisor)
