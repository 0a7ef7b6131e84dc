"""Dropout and batch normalization as pure functions, for models written without Flax."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradxform.numerics.arguments import as_key, check_count, check_number
from gradxform.numerics.dtypes import is_float, is_half, widen_with_result_dtype
from gradxform.numerics.xla import summable
from gradxform.toolkit.inputs import as_array

__all__ = ["batch_norm", "dropout", "init_batch_norm"]

Arrays = dict[str, jax.Array]


def dropout(key: ArrayLike, x: ArrayLike, rate: ArrayLike, *, training: bool = True) -> jax.Array:
    """Zero each element with probability `rate`, and scale the rest by `1 / (1 - rate)`.

    With `training=False` the values pass through. Floats keep their dtype, and integers become
    float32.

    >>> import jax.numpy as jnp
    >>> from gradxform import layers
    >>> jnp.unique(layers.dropout(0, jnp.ones(100), rate=0.5)).tolist()
    [0.0, 2.0]
    """
    check_number("rate", rate, "[0, 1]")
    wide, dtype = widen_with_result_dtype(as_array("x", x))
    if not training:
        return wide.astype(dtype)
    keep = jnp.asarray(1 - rate, float)
    kept = jax.random.bernoulli(as_key(key), keep, wide.shape)
    divisor = jnp.where(keep > 0, keep, 1).astype(wide.dtype)
    return jnp.where(kept, wide / divisor, 0).astype(dtype)


def init_batch_norm(features: int) -> tuple[Arrays, Arrays]:
    """Return the parameters and the running statistics that `batch_norm` starts from.

    >>> from gradxform import layers
    >>> params, stats = layers.init_batch_norm(3)
    >>> list(params), list(stats)
    (['scale', 'bias'], ['mean', 'var'])
    """
    check_count("features", features)
    params = {"scale": jnp.ones(features), "bias": jnp.zeros(features)}
    return params, {"mean": jnp.zeros(features), "var": jnp.ones(features)}


def batch_norm(
    x: ArrayLike,
    params: Arrays,
    stats: Arrays,
    *,
    training: bool,
    momentum: ArrayLike = 0.9,
    eps: ArrayLike = 1e-5,
) -> tuple[jax.Array, Arrays]:
    """Normalize each feature (the last axis) over all other axes, then scale and shift it.

    Training uses the batch's mean and variance, and returns running statistics moved toward them:
    `momentum * old + (1 - momentum) * new`. Evaluation uses `stats` and returns them unchanged.
    Arithmetic is at least float32. Floats keep their dtype, and integers become float32.

    >>> import jax.numpy as jnp
    >>> from gradxform import layers
    >>> params, stats = layers.init_batch_norm(1)
    >>> y, stats = layers.batch_norm(jnp.array([[0.0], [20.0]]), params, stats, training=True)
    >>> y.round(3).tolist(), stats["mean"].round(3).tolist()
    ([[-1.0], [1.0]], [1.0])
    """
    check_number("momentum", momentum, "[0, 1]")
    check_number("eps", eps, "(0, inf)")
    x, dtype = widen_with_result_dtype(as_array("x", x))
    shapes = {jnp.shape(v) for v in (params["scale"], params["bias"], stats["mean"], stats["var"])}
    if shapes != {x.shape[-1:]}:
        raise ValueError(
            f"`x` is {x.shape}, features last, but `params` and `stats` have shapes {shapes}. "
            "Use `init_batch_norm(x.shape[-1])`."
        )
    used = stats
    if training:
        if math.prod(x.shape[:-1]) < 2:
            raise ValueError(
                f"`x` has shape {x.shape}, and one value per feature has no variance. "
                "Train on batches of two or more examples."
            )
        if any(is_half(value) or not is_float(value) for value in stats.values()):
            raise TypeError(
                "`stats` must be at least float32 in training, or rounding stalls the running "
                "averages. Keep them as `init_batch_norm` returns them."
            )
        x, axes = summable(x), tuple(range(x.ndim - 1))
        used = {"mean": x.mean(axes), "var": x.var(axes)}
        stats = {
            name: (momentum * stats[name] + (1 - momentum) * new).astype(stats[name].dtype)
            for name, new in jax.lax.stop_gradient(used).items()
        }
    mean, var, scale, bias = (
        jax.lax.broadcast_to_rank(jnp.asarray(value, x.dtype), x.ndim)
        for value in (used["mean"], used["var"], params["scale"], params["bias"])
    )
    return ((x - mean) * (scale * jax.lax.rsqrt(var + eps)) + bias).astype(dtype), stats
