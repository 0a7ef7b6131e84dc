"""The layers of a stack do not share 8-bit scales."""

import jax
import numpy as np
import optax
import pytest

import gradxform as gx

SIZES = np.logspace(-12, 0, 6)
MODEL = {
    "layers": {
        "up": {"kernel": (6, 48, 96), "bias": (6, 96)},
        "query": {"kernel": (6, 48, 4, 12)},
        "norm": {"scale": (6, 48)},
    }
}


def last_updates(tx, grads):
    params = jax.tree.map(lambda x: np.zeros_like(x[0]), grads)
    _, updates = jax.lax.scan(lambda s, g: tx.update(g, s, params)[::-1], tx.init(params), grads)
    return [np.float64(x[-20:]).reshape(20, 6, -1) for x in jax.tree.leaves(updates)]


@pytest.mark.parametrize(
    "shapes", [(6, 96, 96), pytest.param(MODEL, marks=pytest.mark.slow)], ids=["array", "model"]
)
def test_adams_update_is_close_in_layers_whose_gradients_span_twelve_decades(shapes):
    rng = np.random.default_rng(0)

    def gradients(shape):
        sizes = SIZES.reshape(6, *[1] * (len(shape) - 1))
        return np.float32(rng.normal(size=(80, *shape)) * sizes)

    grads = jax.tree.map(gradients, shapes, is_leaf=lambda node: isinstance(node, tuple))
    ours = last_updates(gx.compress(gx.adam(1.0), 8), grads)
    for actual, exact in zip(ours, last_updates(optax.adam(1.0), grads), strict=True):
        error, size = (np.linalg.norm(x, axis=(0, 2)) for x in (actual - exact, exact))
        assert (error < 0.15 * size).all()
