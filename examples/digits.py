"""Scikit-learn's 8 by 8 digits and a small network for them, shared by the examples."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

Data = tuple[jax.Array, jax.Array]
Params = dict[str, dict[str, jax.Array]]


def load(train_size: int = 1077, seed: int = 0) -> tuple[Data, Data, Data]:
    """Return training, validation and test sets of (64 pixels in [0, 1], integer label).

    The validation and test sets have 360 examples each, and do not depend on `train_size`.
    """
    pixels, labels = load_digits(return_X_y=True)
    rest, test = train_test_split(
        np.arange(len(labels)), test_size=360, stratify=labels, random_state=seed
    )
    train, validation = train_test_split(
        rest, test_size=360, stratify=labels[rest], random_state=seed
    )

    def take(rows: np.ndarray) -> Data:
        return jax.device_put((np.float32(pixels[rows] / 16), np.int32(labels[rows])))

    return take(train[:train_size]), take(validation), take(test)


def init(key: jax.Array, sizes: Sequence[int] = (64, 64, 10)) -> Params:
    """Return {"layer0": {"kernel": ..., "bias": ...}, ...} for layers of the given widths."""
    glorot = jax.nn.initializers.glorot_uniform()
    return {
        f"layer{i}": {
            "kernel": glorot(jax.random.fold_in(key, i), shape),
            "bias": jnp.zeros(shape[1]),
        }
        for i, shape in enumerate(itertools.pairwise(sizes))
    }


def dense(layer: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    return x @ layer["kernel"] + layer["bias"]


def apply(params: Params, x: jax.Array) -> jax.Array:
    """Return the logits of a ReLU network."""
    *hidden, last = (params[f"layer{i}"] for i in range(len(params)))
    for layer in hidden:
        x = jax.nn.relu(dense(layer, x))
    return dense(last, x)


def losses(
    params: Params, batch: Data, key: jax.Array | None = None, training: bool = False
) -> jax.Array:
    """Return each example's cross-entropy, in the form that `study.fit` takes."""
    x, y = batch
    return optax.softmax_cross_entropy(apply(params, x), jax.nn.one_hot(y, 10))


def loss(params: Params, batch: Data) -> jax.Array:
    """Return the mean cross-entropy."""
    return losses(params, batch).mean()


def accuracy(params: Params, data: Data) -> jax.Array:
    x, y = data
    return jnp.mean(apply(params, x).argmax(-1) == y)
