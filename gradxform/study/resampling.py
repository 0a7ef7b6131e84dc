"""Ways to draw examples from a data set: the bootstrap, and folds."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradxform.numerics.arguments import as_key
from gradxform.numerics.random import mix
from gradxform.study.trees import as_examples, is_traced, take
from gradxform.toolkit.inputs import names_in
from gradxform.trees.paths import PyTree


def bootstrap(key: ArrayLike, data: PyTree) -> PyTree:
    """Draw as many examples as `data` has, with replacement. For many samples, `vmap` over keys.

    String labels come back as strings or, under `jit` and `vmap`, as class numbers.

    >>> import numpy as np
    >>> from gradxform import study
    >>> x, y = study.bootstrap(0, (np.arange(5), 10 * np.arange(5)))
    >>> x.shape, bool((y == 10 * x).all())
    ((5,), True)
    """
    names = names_in("data", data)
    data, size = as_examples("data", data, names)
    sample = take(data, jax.random.randint(as_key(key), (size,), 0, size))
    if is_traced(sample):
        return sample
    classes = {each.path: np.array(each.classes) for each in names if each.classes}

    def name_classes(keys: Any, leaf: jax.Array) -> Any:
        path = jax.tree_util.keystr(keys)
        return classes[path][np.asarray(leaf)] if path in classes else leaf

    return jax.tree.map_with_path(name_classes, sample)


def shuffle(key: jax.Array, size: int, draw: ArrayLike) -> jax.Array:
    """Return a random order of `range(size)`, a new one for each integer `draw`.

    This sorts by a keyed hash of the position, which is one-to-one, so there are no ties. It
    compiles to one kernel and a sort, where `jax.random.permutation` is a large part of a small
    model's compilation time on a CPU.
    """
    ranks = jnp.arange(size, dtype=jnp.uint32)
    words = jax.random.key_data(key)
    for word in (*words, jnp.asarray(draw).astype(jnp.uint32), *words):
        ranks = mix(ranks ^ word, word)
    return jnp.argsort(ranks, stable=False)


@functools.partial(jax.jit, static_argnames=("size", "folds"))
def split_folds(
    key: jax.Array, size: int, folds: int, labels: jax.Array | None
) -> list[tuple[jax.Array, jax.Array]]:
    """Return the training and held-out rows, (fold, row), for the folds of each length.

    Shuffled examples are dealt to the folds like cards, class after class if there are `labels`.
    Folds thus differ by at most one example, in all and in every class. The longer come first.
    """
    order = shuffle(key, size, draw=-1)  # no epoch has this draw, so `fit` can share the key
    if labels is not None:
        order = order[jnp.argsort(labels[order], stable=True)]
    held_out = np.arange(size) % folds == np.arange(folds)[:, None]

    def rows(mask: np.ndarray) -> jax.Array:
        return order[mask.nonzero()[1].reshape(len(mask), -1)]

    groups = np.split(held_out, [size % folds])
    return [(rows(~group), rows(group)) for group in groups if len(group)]
