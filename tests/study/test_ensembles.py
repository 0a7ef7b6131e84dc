import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import AdaBoostClassifier

from gradxform import study

RNG = np.random.default_rng(0)
LABELS = np.arange(60) % 3
POINTS = RNG.normal(size=(60, 3)) + 1.5 * np.eye(3)[LABELS]
POOL = np.eye(3) + RNG.normal(size=(8, 3, 3))


def centroids(key, data):
    x, y = data
    shares = jax.nn.one_hot(y, 3).T
    return shares @ x / shares.sum(1, keepdims=True)


def nearness(centres, x):
    return -((x[:, None] - centres[None]) ** 2).sum(-1)


def best_of_pool(key, data, weights):
    """Pick the fixed centres with the least weighted error, in NumPy or in JAX."""
    x, y = data
    errors = [(nearness(centres, x).argmax(1) != y) @ weights for centres in POOL]
    xp = x.__array_namespace__()
    return xp.asarray(POOL)[xp.stack(errors).argmin()]


class BestOfPool(ClassifierMixin, BaseEstimator):
    def fit(self, x, y, sample_weight):
        self.classes_ = np.unique(y)
        self.centres_ = best_of_pool(None, (x, y), sample_weight)
        return self

    def predict(self, x):
        return nearness(self.centres_, x).argmax(1)


def test_bootstrap_leaves_out_a_share_of_one_over_e():
    rows = jax.jit(study.bootstrap)(0, np.arange(20_000))
    assert 1 - len(np.unique(rows)) / 20_000 == pytest.approx(np.exp(-1), abs=0.01)


def test_bagged_means_match_numpy_and_ignore_diverged_members():
    y = POINTS[:, 0]

    def learn(key, data):
        return data[0], jnp.where(jax.random.bernoulli(key, 0.3), jnp.nan, data[1].mean())

    def predict(model, x):
        return jnp.full(len(x), model[1])

    bag = study.bagging(learn, predict, (np.arange(60), y), members=7, chunk_size=3, key=0)
    rows, means = jax.device_get(bag.members)
    rows, means = rows[np.isfinite(means)], means[np.isfinite(means)]
    assert 1 < len(means) < 7
    guesses = [means[(rows != i).all(1)] for i in range(60)]
    errors = [(guess.mean() - y[i]) ** 2 for i, guess in enumerate(guesses) if len(guess)]
    np.testing.assert_allclose(bag.out_of_bag_error, np.mean(errors), rtol=1e-5)
    found = jax.jit(lambda bag: (bag.predict(y[:1]), bag.disagreement(y[:1])))(bag)
    np.testing.assert_allclose(np.ravel(found), [means.mean(), means.var()], rtol=1e-5)


def test_bagged_votes_match_numpy_under_jit():
    @jax.jit
    def run(data):
        bag = study.bagging(centroids, nearness, data, members=9, combine="vote", key=0)
        return bag.members, bag.predict(data[0]), bag.disagreement(data[0])

    members, winners, dissent = jax.device_get(run((POINTS, LABELS)))
    votes = sum(np.eye(3)[nearness(member, POINTS).argmax(1)] for member in members)
    np.testing.assert_array_equal(winners, votes.argmax(1))
    np.testing.assert_allclose(dissent, 1 - votes.max(1) / 9, atol=1e-6)


def test_memorizing_earns_nothing_out_of_bag():
    def recall(seen, x):
        return jax.nn.one_hot(jnp.isin(x, seen).astype(int), 2)

    data = np.arange(20), np.ones(20, int)
    assert study.bagging(lambda _, d: d[0], recall, data, members=5, key=0).out_of_bag_error == 1


def test_boosting_matches_scikit_learn():
    expected = AdaBoostClassifier(BestOfPool(), n_estimators=4).fit(POINTS, LABELS)
    boost = study.boosting(best_of_pool, nearness, (POINTS, LABELS), members=4, key=0)
    assert len(expected.estimators_) == 4
    np.testing.assert_allclose(boost.weights, expected.estimator_weights_, rtol=1e-4)
    np.testing.assert_allclose(boost.errors, expected.estimator_errors_, rtol=1e-4)
    np.testing.assert_array_equal(boost.predict(POINTS), expected.predict(POINTS))


def test_boosting_a_perfect_learner_and_a_useless_one():
    def boost(x):
        return study.boosting(lambda *_: 0.0, lambda _, x: x, (x, LABELS), members=2, key=0)

    answers = np.eye(3)[LABELS]
    np.testing.assert_array_equal(boost(answers).predict(answers), LABELS)
    with pytest.raises(ValueError, match="no better than chance"):
        boost(-answers)


def test_bias_variance_of_a_shrunken_mean():
    """Half the mean of 4 draws of N(2, 1) has bias 1 and variance 1/16."""
    parts = study.bias_variance(
        lambda key, data: data.mean() / 2,
        lambda model, x: model + x,
        lambda key: 2 + jax.random.normal(key, (4,)),
        (np.zeros(2), np.array([1.0, 3.0])),
        truth=np.full(2, 2.0),
        repeats=10_000,
        key=0,
    )
    np.testing.assert_allclose(parts, [1, 1 / 16, 1, 2 + 1 / 16], rtol=0.04)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="from 0 to 2"):
        study.boosting(best_of_pool, nearness, (POINTS, LABELS + 1), members=2, key=0)
    with pytest.raises(ValueError, match="one_hot"):
        study.boosting(best_of_pool, lambda _, x: x[:, 0], (POINTS, LABELS), members=2, key=0)
    with pytest.raises(ValueError, match="Reshape"):
        study.bagging(centroids, lambda _, x: x[:, :1], (POINTS, LABELS), members=2, key=0)
    with pytest.raises(ValueError, match="combine"):
        study.bagging(centroids, nearness, (POINTS, LABELS), members=2, key=0, combine="median")
