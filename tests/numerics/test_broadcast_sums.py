"""Sums over a broadcast, which JAX 0.10.2 gets wrong at random when a CPU has several threads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from gradxform import layers, study

SHAPES = [((200_000,), (3, 200_000)), ((512, 1), (2, 512, 512))]


def always(function, x, expected, calls=20):
    """The threads race, so one right result proves little."""
    compiled = jax.jit(function)
    for _ in range(calls):
        np.testing.assert_allclose(compiled(x), expected, rtol=1e-4)


@pytest.mark.parametrize(("source", "shape"), SHAPES)
def test_norms(source, shape):
    def norm(x):
        return gx.global_norm(jnp.broadcast_to(x, shape))

    for value in 1.0, 1e30:
        always(norm, jnp.full(source, value), value * np.sqrt(np.prod(shape)))


@pytest.mark.parametrize(("source", "shape"), SHAPES)
@pytest.mark.parametrize(
    ("tx", "step"),
    [
        (gx.adafactor(1.0, clipping_threshold=0.5, min_dim_size_to_factor=2), -0.5),
        (gx.adagrad(1.0, per_row=True), -1),
        (gx.scale_by_soap(axes={"w": (-2, -1)}, max_factor_size=0), 0.2),
    ],
)
def test_rules(tx, step, source, shape):
    def update(x):
        x = {"w": jnp.broadcast_to(x, shape)}
        return tx.update(x, tx.init(x), x)[0]["w"].ravel()[0]

    always(update, jnp.ones(source), step)


def test_batch_statistics():
    def mean(x):
        x = jnp.broadcast_to(x[:, None], (3, len(x), 1))
        params, stats = layers.init_batch_norm(1)
        return layers.batch_norm(x, params, stats, training=True, momentum=0.0)[1]["mean"]

    always(mean, jnp.ones(200_000), 1)


def test_the_error_of_a_learner_that_ignores_its_data():
    def error(y):
        parts = study.bias_variance(
            lambda *_: 0.0, lambda w, x: w + 0 * x, lambda key: 0, (y, y), repeats=3, key=0
        )
        return parts.error

    always(error, jnp.ones(200_000), 1)


def test_held_out_losses():
    def loss(x):
        def losses(w, x):
            return jnp.broadcast_to(x, (3, len(x)))

        return study.cross_validate(lambda *_: 0.0, losses, x, {}, folds=2, key=0).losses

    always(loss, jnp.ones(400_000), 1)


def test_sharpness():
    def top(w):
        return gx.sharpness(lambda w: jnp.sum(w.sum(0) ** 2) / 2, w, key=0, iterations=4)

    always(top, jnp.ones((3, 200_000)), 3)
