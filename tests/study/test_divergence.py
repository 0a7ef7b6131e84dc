"""NaN in the data is named, and infinity in a sound model is no divergence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gradxform import study

X = np.linspace(1, 2, 60)
HOLES = np.where(np.arange(60) < 3, np.nan, X)
LABELS = np.arange(60) % 2
fit = functools.partial(study.fit, epochs=3, batch_size=60, key=0, progress=False)
search = functools.partial(study.cross_validate, folds=2, key=0)


def squared(mean, y, *_):
    return (mean - y) ** 2 / 2


def bag_means(y, mean=jnp.mean):
    constant = lambda model, x: jnp.full(len(x), model)  # noqa: E731
    return study.bagging(lambda key, data: mean(data[1]), constant, (X, y), members=64, key=0)


def boost(x, y):
    def scores(unsure, x):
        return jax.nn.one_hot(LABELS, 2) + jnp.where(unsure, x[:, None], 0)

    coin = lambda key, *_: jax.random.bernoulli(key)  # noqa: E731
    return study.boosting(coin, scores, (x, y), members=8, key=0)


def search_fills(y):
    def learn(key, y, fill):
        return jnp.where(fill, jnp.nanmean(y), y.mean())

    return search(learn, lambda mean, y: mean, y, {"fill": [0.0, 1.0]})


def test_nan_that_costs_members_settings_or_a_run_is_named():
    for call, name in [
        (lambda: bag_means(HOLES), r"data\[1\]"),
        (lambda: boost(HOLES, LABELS), r"data\[0\]"),
        (lambda: search_fills(HOLES), "data"),
        (lambda: fit(squared, 0.0, optax.sgd(1), HOLES), "data"),
        (lambda: fit(squared, 0.0, optax.sgd(1), X, validation=HOLES), "validation"),
    ]:
        with pytest.raises(ValueError, match=rf"`{name}` holds NaN or infinity \(3 of 60"):
            call()


def test_under_jit_bad_data_leaves_no_plausible_result():
    assert np.isnan(jax.jit(bag_means)(HOLES).predict(X)).all()
    assert np.isnan(jax.jit(search_fills)(HOLES).model)
    vote = jax.jit(lambda x, y: boost(x, y).predict(X))
    assert vote(X, LABELS).tolist() == LABELS.tolist()
    assert (vote(HOLES, LABELS) == -1).all()
    assert (vote(X, np.where(X == 1, 2, LABELS)) == -1).all()
    assert jax.jit(lambda w: fit(squared, 0.0, optax.sgd(1), X, weights=w))(X - 1.1).diverged


def test_a_learner_that_handles_nan_may_have_it():
    assert bag_means(HOLES, jnp.nanmean).weights.all()


def test_no_class_wins_on_nan():
    voter = study.Ensemble(jnp.ones(2), jnp.ones(2), jnp.multiply, "vote")
    with pytest.raises(ValueError, match="first at row 1"):
        voter.predict(np.array([[0, 1], [np.nan, 1]]))


def test_a_log_prior_of_minus_infinity_is_sound():
    def log_prior(key, data, weights=None):
        return jnp.log(jax.nn.one_hot(data[1], 3).mean(0))

    def scores(prior, x):
        return prior[None] + 9 * jax.nn.one_hot(x, 3)

    data = LABELS, LABELS
    bag = study.bagging(log_prior, scores, data, members=4, key=0)
    assert bag.weights.all() and bag.out_of_bag_error == 0
    assert (bag.disagreement(LABELS)[:, 2] == 0).all()
    assert study.boosting(log_prior, scores, data, members=2, key=0).weights.all()
    found = search(log_prior, lambda prior, data: -prior[data[1]], data, {}, stratify=LABELS)
    np.testing.assert_allclose(found.losses, np.log(2), rtol=1e-6)


def test_fit_trains_beside_an_infinite_parameter():
    def losses(params, y, *_):
        return squared(params[0], y) + jnp.exp(params[1])

    run = fit(losses, np.array([0, -np.inf]), optax.sgd(0.5), X, validation=X)
    assert (run.epochs, run.best_epoch, run.diverged) == (3, 3, False)
    np.testing.assert_allclose(run.params, [1.5 * 7 / 8, -np.inf], rtol=1e-6)


def test_a_parameter_that_overflows_has_diverged_though_its_loss_is_finite():
    with pytest.warns(RuntimeWarning, match="diverged"):
        assert fit(lambda w, y, *_: jnp.tanh(w) * y, 0.0, optax.sgd(3e38), X).diverged


def test_a_search_may_be_a_model_though_one_of_its_settings_diverged():
    def learn(key, y):
        return search(lambda key, y, c: jnp.sqrt(c), squared, y, {"c": [-1.0, 1.0]}, key=key)

    found = search(learn, lambda inner, y: squared(inner.model, y), np.full(4, 3.0), {})
    assert found.losses.tolist() == [2]


def test_a_winner_that_diverges_on_all_the_data_is_refused():
    with pytest.raises(ValueError, match="all the data"):
        search(lambda key, y: jnp.sqrt(50.0 - len(y)), squared, X, {})


def test_bias_variance_refuses_models_that_diverged():
    def decompose(train, test):
        def sample(key):
            return study.bootstrap(key, train)

        learn = lambda key, data: data.mean()  # noqa: E731
        return study.bias_variance(learn, jnp.add, sample, (test, test), repeats=8, key=0)

    with pytest.raises(ValueError, match=r"of 8 models diverged.*`sample`"):
        decompose(np.array([1.0, np.nan]), np.ones(2))
    with pytest.raises(ValueError, match=r"`test\[0\]` holds NaN"):
        decompose(np.ones(2), np.array([1.0, np.nan]))
