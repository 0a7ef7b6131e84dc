import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from scipy import stats

from gradxform import study
from gradxform.study.resampling import shuffle
from gradxform.toolkit.flatness import sam

VALUES = np.arange(7.0)
fit = functools.partial(study.fit, key=0, progress=False)


def squared(mean, batch, key, training):
    return (mean - batch) ** 2 / 2


def tally(params, rows, key, training):
    """SGD at rate 1 adds each example's share to its own parameter."""
    return -params[rows]


@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_every_example_has_its_weight_once_an_epoch(batch_size):
    weights = np.array([1, 2, 0, 4, 1, 0, 2])
    run = fit(
        tally, np.zeros(7), optax.sgd(1), np.arange(7), weights=weights, epochs=2,
        batch_size=batch_size,
    )  # fmt: skip
    np.testing.assert_allclose(run.params, 2 * weights / 2 / min(batch_size, 5), rtol=1e-6)


def test_batches_are_full_shuffled_and_freshly_keyed():
    def record(params, batch, key, training, state):
        step, batches, draws = state
        draw = jax.random.uniform(key)
        return params * batch, (step + 1, batches.at[step].set(batch), draws.at[step].set(draw))

    state = 0, np.zeros((6, 3)), np.zeros(6)
    run = fit(record, 0.0, optax.sgd(0.1), VALUES, state=state, epochs=2, batch_size=3)
    steps, batches, draws = jax.device_get(run.state)
    first, second = batches.reshape(2, 9)[:, :7].tolist()
    assert sorted(first) == sorted(second) == VALUES.tolist()
    assert first != second
    assert all(len(set(batch)) == 3 for batch in batches)
    assert steps == len(set(draws)) == 6


def test_orders_are_uniform_and_independent_across_seeds_and_epochs():
    orders = jax.jit(
        jnp.vectorize(lambda s, e: shuffle(jax.random.key(s), 4, e), signature="(),()->(n)")
    )
    codes = np.asarray(orders(*np.indices((200, 200)))) @ 4 ** np.arange(4)
    for pairs in (256 * codes[::2] + codes[1::2], 256 * codes[:, ::2] + codes[:, 1::2]):
        counts = np.unique(pairs, return_counts=True)[1]
        assert len(counts) == 24**2
        assert stats.chisquare(counts).pvalue > 0.001


def test_traced_zero_weights_hide_examples_and_take_no_steps():
    def count(mean, batch, key, training, state):
        return squared(mean, batch, key, training), (state[0] + 1, state[1] + batch.sum())

    data = np.array([3, np.nan, 3, np.nan, 3, 3])

    def train(weights):
        return fit(
            count, 0.0, optax.sgd(0.5), data, state=(0, 0.0), weights=weights, epochs=1,
            batch_size=2,
        )  # fmt: skip

    run = jax.vmap(train)(np.array([[1, 0, 1, 0, 1, 1], [0, 0, 5, 0, 0, 5]]))
    np.testing.assert_allclose(run.params, [2.25, 1.5])
    np.testing.assert_allclose(run.state, [[2, 1], [12, 6]])


def test_early_stopping_and_history_match_the_closed_form():
    def train(rate):
        return fit(
            squared, 0.0, optax.sgd(rate), np.full(4, 2.0), validation=np.array([1, 1, 1, 1, 9.0]),
            validation_weights=[1, 1, 1, 1, 0], patience=2, epochs=9, batch_size=4,
        )  # fmt: skip

    path = 2 * (1 - 0.8 ** np.arange(1, 6))
    gap = ((path - 1) ** 2 - (path - 2) ** 2) / 2
    run = train(0.2)
    assert (run.best_epoch, run.epochs, run.diverged) == (3, 5, False)
    np.testing.assert_allclose(run.params, path[2], rtol=1e-6)
    np.testing.assert_allclose(run.history.gap, gap, rtol=1e-5)

    runs = jax.vmap(train)(np.array([0.2, 0.01, 1e30]))
    np.testing.assert_allclose(runs.history.gap[0], [*gap, *[np.nan] * 4], rtol=1e-5)
    assert runs.epochs.tolist()[:2] == [5, 9]
    assert runs.diverged.tolist() == [False, False, True]


def test_more_epochs_trace_nothing_more(capsys):
    def traces(epochs):
        modes = []

        def losses(mean, batch, key, training):
            modes.append(training)
            return squared(mean, batch, key, training)

        study.fit(losses, 0.0, optax.sgd(0.1), VALUES, epochs=epochs, batch_size=3, key=0)
        return modes.count(True)

    assert traces(4) == 1
    assert "4/4" in capsys.readouterr().err


@pytest.mark.parametrize("rate", [2.5, 1e20])
def test_divergence_is_reported_whether_finite_or_not(rate):
    with pytest.warns(RuntimeWarning, match="diverged"):
        assert fit(squared, 0.0, optax.sgd(rate), VALUES, epochs=20, batch_size=7).diverged


def test_flax_batch_norm_sees_only_real_examples():
    layer = linen.BatchNorm(momentum=0.0)

    def losses(params, x, key, training, state):
        variables = {"params": params, **state}
        y, state = layer.apply(variables, x, not training, mutable=["batch_stats"])
        return y[:, 0] ** 2, state

    x = np.full((7, 1), 5.0)
    state = jax.jit(lambda: layer.init(jax.random.key(0), x, False))()
    run = fit(losses, state.pop("params"), optax.sgd(0.1), x, state=state, epochs=1, batch_size=3)
    np.testing.assert_allclose(run.state["batch_stats"]["mean"], 5, rtol=1e-6)


def test_sam_with_half_precision():
    run = fit(
        squared, jnp.bfloat16(0), optax.sgd(0.5), np.full(2, 2, jnp.bfloat16), epochs=1,
        batch_size=2, value_and_grad=functools.partial(sam, rho=1.0),
    )  # fmt: skip
    assert (run.params, run.params.dtype) == (1.5, jnp.bfloat16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": (VALUES, VALUES[:3])}, "same number of examples"),
        ({"data": [1.0, 2.0]}, "not lists"),
        ({"weights": np.zeros(7)}, "not all zero"),
        ({"weights": VALUES - 1}, "non-negative"),
        ({"weights": np.ones(3)}, "one weight for each"),
        ({"patience": 2}, "pass `validation"),
        ({"batch_size": 0}, "batch_size"),
        ({"optimizer": optax.adam}, "optimizer"),
        ({"loss_fn": lambda *args: squared(*args).mean()}, "one loss for each example"),
        ({"loss_fn": lambda *args: squared(*args[:4]), "state": 0}, r"\(losses, state\)"),
    ],
)
def test_mistakes_are_named(change, message):
    good = {"loss_fn": squared, "optimizer": optax.sgd(0.1), "data": VALUES, "batch_size": 2}
    with pytest.raises((TypeError, ValueError), match=message):
        fit(params=0.0, epochs=1, **good | change)
