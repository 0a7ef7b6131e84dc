"""Ways to draw examples from a data set: the bootstrap, and folds."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradxform.engine.arguments import as_key
from gradxform.study.trees import as_examples, take


def bootstrap(key: ArrayLike, data: Any) -> Any:
    """Draw as many examples as `data` has, with replacement. For many samples, `vmap` over keys.

    >>> import numpy as np
    >>> from gradxform import study
    >>> x, y = study.bootstrap(0, (np.arange(5), 10 * np.arange(5)))
    >>> x.shape, bool((y == 10 * x).all())
    ((5,), True)
    """
    data, size = as_examples("data", data)
    return take(data, jax.random.randint(as_key(key), (size,), 0, size))


@functools.partial(jax.jit, static_argnames=("size", "folds"))
def split_folds(
    key: jax.Array, size: int, folds: int, labels: jax.Array | None
) -> list[tuple[jax.Array, jax.Array]]:
    """Return the training and held-out rows, (fold, row), for the folds of each length.

    Shuffled examples are dealt to the folds like cards, class after class if there are `labels`.
    Folds thus differ by at most one example, in all and in every class. The longer come first.
    """
    order = jax.random.permutation(key, size)
    if labels is not None:
        order = order[jnp.argsort(labels[order], stable=True)]
    held_out = np.arange(size) % folds == np.arange(folds)[:, None]

    def rows(mask: np.ndarray) -> jax.Array:
        return order[mask.nonzero()[1].reshape(len(mask), -1)]

    groups = np.split(held_out, [size % folds])
    return [(rows(~group), rows(group)) for group in groups if len(group)]
