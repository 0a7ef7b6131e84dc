"""Operations on stacks of matrices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradxform.numerics.elementwise import abs_sq, clamp, nonzero, safe_sqrt
from gradxform.numerics.sharding import with_auto_axis

# Odd quintics `a x + b x³ + c x⁵`. Each is the minimax fit to 1 over the range of the one before
# (the method of Amsel et al., 2025), with 1% of room for rounding. Together they take
# [0.004, 1.01] into [0.85, 1.15].
_QUINTICS = (
    (8.06, -22.26103, 15.94916),
    (3.90151, -2.7829, 0.51493),
    (3.34078, -2.4586, 0.49112),
    (2.33751, -1.67796, 0.40773),
)


def adjoint(x: Array) -> Array:
    return x.conj().mT


def precise_matmul(*matrices: Array) -> Array:
    """A product in full precision. By default GPUs round float32 to TF32, and TPUs to bfloat16."""
    return functools.reduce(functools.partial(jnp.matmul, precision="highest"), matrices)


def identity_like(x: Array) -> Array:
    return lax.expand_dims(jnp.eye(x.shape[-1], dtype=x.dtype), range(x.ndim - 2))


def diagonal(x: Array) -> Array:
    """The real diagonal of Hermitian matrices."""
    return jnp.diagonal(x, axis1=-2, axis2=-1).real


def eigenvectors(x: Array) -> Array:
    """The eigenvectors of positive semidefinite matrices, as columns, by falling eigenvalue.

    A row of zeros gets exactly its own unit vector, and is not mixed into the rest of a null space.
    """
    is_zero, index = diagonal(x) == 0, jnp.arange(x.shape[-1])
    # Distinct negative eigenvalues set those rows apart, and sort their vectors last.
    apart = x - identity_like(x) * jnp.where(is_zero, 1 + index, 0)[..., None].astype(x.dtype)
    vectors = _decompose(lambda x: jnp.linalg.eigh(x)[1][..., ::-1], apart)
    is_last = index[::-1] < is_zero.sum(-1, keepdims=True)
    is_exact = is_zero[..., :, None] | is_last[..., None, :]
    return jnp.where(is_exact, jnp.abs(vectors).round().astype(x.dtype), vectors)


def orthonormal(x: Array) -> Array:
    """The columns of square matrices after Gram-Schmidt."""
    return _decompose(lambda x: jnp.linalg.qr(x)[0], x)


def _decompose(function: Callable[[Array], Array], x: Array) -> Array:
    """JAX 0.10 cannot lower a QR decomposition of a stack that an explicit mesh axis splits."""
    return with_auto_axis(function, jax.typeof(x).sharding.spec[0], like=x)(x)


def unit_rms(x: Array, eps: Any) -> Array:
    """Scale each matrix to a root mean square of 1. One that is all below `eps` fades to zero."""
    x, largest = _over_largest(x, x.dtype)
    rms = safe_sqrt(jnp.mean(abs_sq(x), (-2, -1), keepdims=True))
    return x * (jnp.minimum(largest, eps) / eps / nonzero(rms)).astype(x.dtype)


def orthogonalize(x: Array, eps: Any) -> Array:
    """Bring the singular values of a stack of matrices near 1.

    A matrix whose elements are all below `eps` fades to zero with them.
    """
    # Staying with the Gram matrix saves work but squares the condition number, which is too much
    # for bfloat16. Tensor cores multiply that twice as fast as float32.
    is_oblong = max(x.shape[-2:]) >= 1.5 * min(x.shape[-2:])
    narrow = jnp.bfloat16 if x.dtype == jnp.float32 else x.dtype
    return lax.platform_dependent(
        x,
        eps,
        cpu=functools.partial(_iterate, dtype=x.dtype, on_gram=is_oblong),
        default=functools.partial(_iterate, dtype=narrow, on_gram=False),
    )


def _iterate(x: Array, eps: Any, dtype: Any, on_gram: bool) -> Array:
    """Apply each quintic as `x ← (a + b G + c G²) x`, where `G` is the smaller Gram matrix.

    Matrices are held in `dtype`. Sums and scalars have the precision of `x`.
    """
    wide, full = x.shape[-2] <= x.shape[-1], x.dtype

    def gram_of(x: Array) -> Array:
        return x @ adjoint(x) if wide else adjoint(x) @ x

    def times(factor: Array, x: Array) -> Array:
        return factor @ x if wide else x @ factor

    x, largest = _over_largest(x, dtype)
    gram = gram_of(x)
    square = gram @ gram
    identity = identity_like(gram).astype(full)
    # The largest singular value is at most ‖G²‖^¼, a far tighter bound than ‖x‖ itself.
    norm = safe_sqrt(jnp.sum(abs_sq(square.astype(full)), (-2, -1), keepdims=True))
    shrink = lax.rsqrt(nonzero(norm)).astype(full)
    gram, square = gram.astype(full) * shrink, square.astype(full) * (shrink * shrink)
    pending = []  # the factors that `x` has yet to be multiplied by
    for index, (a, b, c) in enumerate(_QUINTICS, 1):
        factor = a * identity + b * gram.astype(full) + c * square.astype(full)
        pending.append((factor * jnp.sqrt(shrink) if index == 1 else factor).astype(dtype))
        if index == len(_QUINTICS) or not on_gram:
            x, pending = times(functools.reduce(jnp.matmul, reversed(pending)), x), []
        if index < len(_QUINTICS):
            gram = factor @ gram @ factor if on_gram else gram_of(x)
            square = gram @ gram
    return x.astype(full) * (jnp.minimum(largest.astype(norm.dtype), eps) / eps).astype(full)


def _over_largest(x: Array, dtype: Any) -> tuple[Array, Array]:
    """Divide each matrix by its largest magnitude, so it is safe to square. Return both."""
    x = clamp(x, float(jnp.finfo(x.dtype).max) / 16).astype(dtype)  # keeps `1 / largest` normal
    largest = jnp.max(jnp.abs(x), axis=(-2, -1), keepdims=True)
    return x / nonzero(largest).astype(dtype), largest
