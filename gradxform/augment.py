"""Augmentations that mix pairs of examples, and their labels, within a batch.

Label smoothing is `optax.smooth_labels`; flips, crops and rotations are in dm-pix.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradxform.numerics.arguments import as_key, check_number
from gradxform.numerics.dtypes import widen_with_result_dtype
from gradxform.toolkit.inputs import as_array, as_arrays
from gradxform.trees.paths import PyTree

__all__ = ["cutmix", "mixup"]


def mixup(key: ArrayLike, x: PyTree, y: ArrayLike, alpha: ArrayLike) -> tuple[PyTree, jax.Array]:
    """Blend each example and its label with a random partner's (Zhang et al., 2018).

    Each example keeps its own share, drawn from Beta(`alpha`, `alpha`); `alpha=0` mixes nothing.
    `x` is an array or a pytree of arrays, batch first, and `y` is one-hot or soft. Floats keep
    their dtype, and integers become float32 on the same scale.

    >>> import numpy as np
    >>> from gradxform import augment
    >>> x, y = augment.mixup(0, 10 * np.eye(4), np.eye(4), alpha=0.4)
    >>> np.allclose(x, 10 * y)
    True
    """
    x, y = as_arrays("x", x), _as_soft_labels(y)
    partner, share = _draw_pairs(as_key(key), x, y, alpha)
    return jax.tree.map(lambda leaf: _blend(leaf, partner, share), x), _blend(y, partner, share)


def cutmix(
    key: ArrayLike, images: ArrayLike, y: ArrayLike, alpha: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Paste a random box from a random partner into each image (Yun et al., 2019).

    The box's share of the area is drawn from Beta(`alpha`, `alpha`), then the box is cut to whole
    pixels and to the image's edges. The partner's label gets the share that was really pasted.
    `alpha=0` pastes nothing. `images` is (batch, height, width) or (batch, height, width,
    channels) and keeps its dtype; `y` is one-hot or soft.

    >>> import numpy as np
    >>> from gradxform import augment
    >>> black_and_white = np.stack([np.zeros((8, 8)), np.ones((8, 8))] * 2)
    >>> images, y = augment.cutmix(0, black_and_white, np.eye(2)[[0, 1, 0, 1]], alpha=1.0)
    >>> np.allclose(images.mean((1, 2)), y[:, 1])
    True
    """
    images, y = as_array("images", images), _as_soft_labels(y)
    if images.ndim not in (3, 4):
        raise ValueError(
            f"`images` must be (batch, height, width[, channels]), but has shape {images.shape}."
        )
    pair_key, row_key, column_key = jax.random.split(as_key(key), 3)
    partner, share = _draw_pairs(pair_key, images, y, alpha)
    side = jnp.sqrt(1 - share)
    rows = _draw_spans(row_key, side, images.shape[1])
    columns = _draw_spans(column_key, side, images.shape[2])
    box = rows[:, :, None] & columns[:, None, :]
    mixed = jnp.where(_align(box, images), images[partner], images)
    return mixed, _blend(y, partner, 1 - box.mean((1, 2), dtype=jnp.float32))


def _as_soft_labels(labels: Any) -> jax.Array:
    """Refuse class numbers, whose blend would be another class."""
    y = as_array("y", labels)
    is_integer = jnp.issubdtype(y.dtype, jnp.integer)
    if y.ndim < 2 or (is_integer and y.shape[-1] == 1):
        raise ValueError(
            f"`y` must be one-hot or soft, (batch, classes), but has shape {y.shape}. "
            "Use `jax.nn.one_hot(y, classes)`, or pass a binary label as a float."
        )
    if is_integer and not isinstance(y, jax.core.Tracer) and not np.isin(y, (0, 1)).all():
        raise ValueError(
            "`y` must be one-hot or soft, but holds integers other than 0 and 1. "
            "Use `jax.nn.one_hot(y, classes)`, or pass a regression's targets as floats."
        )
    return y


def _draw_pairs(
    key: jax.Array, x: Any, y: jax.Array, alpha: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Draw each example's partner, and the share of itself that it keeps."""
    check_number("alpha", alpha, "[0, inf)")
    for leaf in jax.tree.leaves(x):
        if jnp.shape(leaf)[:1] != y.shape[:1]:
            raise ValueError(
                f"The inputs have shape {jnp.shape(leaf)} and `y` has {y.shape}. "
                "Pass arrays with the same batch as their first axis."
            )
    partner_key, share_key = jax.random.split(key)
    alpha = jnp.asarray(alpha, jnp.float32)
    share = _symmetric_beta(share_key, alpha, len(y))
    return jax.random.permutation(partner_key, len(y)), jnp.where(alpha > 0, share, 1)


def _symmetric_beta(key: jax.Array, alpha: jax.Array, size: int) -> jax.Array:
    """Draw from Beta(`alpha`, `alpha`) without the rejection loops of `jax.random.beta`.

    The polar method gives `t`, a Student variate with `2 * alpha` degrees of freedom over the root
    of that number. Then `(1 + t / √(1 + t²)) / 2` has this distribution.
    """
    radial, angular = jax.random.uniform(key, (2, size), jnp.float32)
    t = jnp.sqrt(jnp.expm1(-jnp.log1p(-radial) / alpha)) * jnp.cos(jnp.pi * angular)
    return (1 + jnp.sin(jnp.arctan(t))) / 2


def _draw_spans(key: jax.Array, fraction: jax.Array, size: int) -> jax.Array:
    """Mark, for each example, the pixels within `fraction / 2` of a random centre on one axis."""
    centre = jax.random.uniform(key, fraction.shape, jnp.float32)
    pixels = (jnp.arange(size, dtype=jnp.float32) + 0.5) / size
    return jnp.abs(pixels[None, :] - centre[:, None]) < fraction[:, None] / 2


def _blend(x: ArrayLike, partner: jax.Array, share: jax.Array) -> jax.Array:
    wide, dtype = widen_with_result_dtype(x)
    share = _align(share, wide).astype(wide.dtype)
    return (share * wide + (1 - share) * wide[partner]).astype(dtype)


def _align(leading: jax.Array, x: jax.Array) -> jax.Array:
    """Append axes to `leading` so that it broadcasts against the first axes of `x`."""
    return jnp.expand_dims(leading, range(leading.ndim, x.ndim))
