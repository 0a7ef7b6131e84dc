"""How the toolkit takes a loss: its shape, its mean, and which function it calls."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform import study

X = np.linspace(1, 2, 8)


def search(loss, data):
    return study.cross_validate(lambda key, data: 2.0, loss, data, {}, folds=2, key=0).losses[0]


def evaluate(loss, data, batch_size=4, **options):
    run = study.fit(
        lambda w, batch, *_: loss(w, batch), 2.0, optax.sgd(0.0), data, epochs=1,
        batch_size=batch_size, key=0, progress=False, **options,
    )  # fmt: skip
    return run.history.train_loss[0]


def squared(w, data):
    return (w * data[0] - data[1]) ** 2


@pytest.mark.parametrize("take", [search, evaluate])
@pytest.mark.parametrize("data", [(X, X[:, None]), (X[:, None], X)])
@pytest.mark.parametrize(
    "loss",
    [
        squared,
        lambda w, data: squared(w, data).mean(-1),
        lambda w, data: jax.jit(squared)(w, data).mean(0),
        lambda w, data: optax.sigmoid_binary_cross_entropy(w * data[0], data[1]).mean(-1),
        lambda w, data: jnp.where(data[1] > 0, -w * data[0], w * data[0]).mean(-1),
        lambda w, data: ((w * data[0] > 3) != data[1]).mean(-1),
    ],
)
def test_a_loss_that_broadcasts_is_refused(take, data, loss):
    with pytest.raises(ValueError, match="one loss for each example"):
        take(loss, data)


def test_broadcasts_are_found_in_a_mean_in_more_axes_and_in_validation():
    for call in [
        lambda: search(lambda w, data: squared(w, data).mean(), (X, X[:, None])),
        lambda: search(lambda w, d: (d[0].sum(-1, keepdims=True) - d[1]).mean(), (X[:, None], X)),
        lambda: search(squared, (np.ones((8, 3)), np.ones((8, 1, 3)))),
        lambda: evaluate(
            lambda w, data: squared(w, data).reshape(4, -1).mean(1),
            (X, X),
            validation=(X, X[:, None]),
        ),
    ]:
        with pytest.raises(ValueError, match="one loss for each example"):
            call()


def test_pairwise_losses_and_outputs_as_many_as_the_examples_are_kept():
    def pairwise(w, x):
        return ((w * x[:, None] - x) ** 2).mean(1)

    assert evaluate(pairwise, X, 8) == pytest.approx(((2 * X[:, None] - X) ** 2).mean())
    all_pairs = lambda w, d: jnp.subtract(*jnp.broadcast_arrays(w * d[0][:, None], d[1])).mean(1)  # noqa: E731
    assert evaluate(all_pairs, (X, X), 8) == pytest.approx(1.5)
    assert search(lambda w, x: (w * x - x.T).mean(), X[:, None]) == pytest.approx(1.5)
    assert search(lambda w, x: x * jnp.arange(4), X[:, None]) == pytest.approx(1.5 * 1.5)
    assert search(squared, (np.ones((8, 4)), np.zeros((8, 4)))) == 4


def test_the_mean_of_a_million_losses_is_accurate():
    data = np.full(1_000_000, 0.1, np.float32)
    loss = lambda w, x: x + 0 * w  # noqa: E731
    assert evaluate(loss, data, batch_size=1) == pytest.approx(0.1, rel=1e-5)
    assert search(loss, data) == pytest.approx(0.1, rel=1e-5)
    pair, zero = (data, data), lambda w, x: w * x
    bag = study.bagging(lambda *_: 0.0, zero, pair, members=2, key=0)
    assert bag.out_of_bag_error == pytest.approx(0.01, rel=1e-5)
    parts = study.bias_variance(lambda *_: 0.0, zero, lambda key: 0, pair, repeats=3, key=0)
    assert (parts.error, parts.bias_squared) == pytest.approx((0.01, 0.01), rel=1e-5)


def test_an_infinite_loss_stays_infinite():
    with pytest.warns(RuntimeWarning, match="diverged"):
        assert evaluate(lambda w, x: 1 / (x - 1), X, batch_size=2) == np.inf


def bagged(loss):
    bag = study.bagging(lambda *_: 2.0, loss, (X, X), members=1, key=0)
    return bag.predict(X)[0]


@pytest.mark.parametrize(
    "take",
    [
        lambda loss: search(loss, X),
        lambda loss: evaluate(loss, X),
        bagged,
        lambda loss: gx.sam(loss, 0.0)(2.0, 1.0)[1],
        lambda loss: gx.sharpness(lambda w: 2 * loss(w, 1.0), 2.0, key=0, iterations=1),
    ],
)
def test_a_function_is_read_afresh_and_not_kept(take):
    config = {"scale": 1.0}

    def loss(w, x):
        return config["scale"] * w**2 / 2 * jnp.ones_like(x)

    assert take(loss) == pytest.approx(2)
    config["scale"] = 5.0
    assert take(loss) == pytest.approx(10)
    alive = weakref.ref(loss)
    del loss
    gc.collect()
    assert alive() is None
