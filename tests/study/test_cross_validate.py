import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_score

from gradxform import study

RNG = np.random.default_rng(0)
X = RNG.normal(size=(11, 3))
Y = X @ [1, -2, 0.5] + RNG.normal(size=11)


def ridge(key, data, penalty):
    x, y = data
    return jnp.linalg.solve(x.T @ x + penalty * jnp.eye(3), x.T @ y)


def squared(model, data):
    return (data[0] @ model - data[1]) ** 2


def test_leave_one_out_in_uneven_chunks_matches_scikit_learn():
    penalties = [30.0, 0.1, 3.0]
    models = [Ridge(penalty, fit_intercept=False) for penalty in penalties]
    scoring = "neg_mean_squared_error"
    expected = -np.array(
        [cross_val_score(m, X, Y, cv=LeaveOneOut(), scoring=scoring) for m in models]
    )
    best = expected.mean(1).argmin()
    search = study.cross_validate(
        ridge, squared, (X, Y), {"penalty": penalties}, folds=11, chunk_size=7, key=0
    )
    np.testing.assert_allclose(np.sort(search.fold_losses), np.sort(expected), rtol=1e-3)
    assert search.best == {"penalty": penalties[best]}
    np.testing.assert_allclose(search.model, models[best].fit(X, Y).coef_, rtol=1e-4)


def test_uneven_stratified_folds_partition_the_data_under_jit():
    labels = np.array(list("aaaaaabbbcc"))

    def learn(key, bits, report):
        return bits.sum(), report

    def loss(model, bits):
        """Each example is one bit, so a sum tells which examples there were."""
        return jnp.array([model[0], bits.sum(), bits.mean()])[model[1]]

    bits = 2 ** np.arange(11)
    grid = {"report": [0, 1, 2]}
    search = jax.jit(
        lambda key: study.cross_validate(learn, loss, bits, grid, folds=3, stratify=labels, key=key)
    )(0)
    trained, held_out = np.asarray(search.fold_losses[:2], int)
    assert (trained + held_out == bits.sum()).all()
    assert not (trained & held_out).any()
    assert held_out.sum() == search.model[0] == bits.sum()
    for fold in held_out:
        classes = labels[fold & bits > 0].tolist()
        assert (classes.count("a"), classes.count("b")) == (2, 1)
    np.testing.assert_allclose(search.losses[2], bits.mean(), rtol=1e-6)


def test_a_diverged_fit_never_wins_even_with_the_best_score():
    def learn(key, data, rate):
        losses = lambda mean, batch, *_: (mean - batch) ** 2  # noqa: E731
        return study.fit(losses, 0.0, optax.sgd(rate), data, epochs=9, batch_size=8, key=key)

    def farthest(run, data):
        return -jnp.nan_to_num(jnp.abs(run.params))

    search = study.cross_validate(
        learn, farthest, np.ones(4), {"rate": [1e20, 2, 0.5]}, folds=2, key=0
    )
    assert search.losses.tolist() == [np.inf, np.inf, -1]
    assert (search.best, search.model.params) == ({"rate": 0.5}, 1)


def test_every_combination_is_tried():
    grid = {"a": [1, 2], "b": [10, 20, 30]}
    search = study.cross_validate(
        lambda key, data, a, b: a - b, lambda model, data: model, np.ones(2), grid, folds=2, key=0
    )
    assert search.losses.tolist() == [-9, -19, -29, -8, -18, -28]
    assert search.best == {"a": 1, "b": 30}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"folds": 12}, "only 11 examples"),
        ({"grid": {"penalty": []}}, "one or more numbers"),
        ({"grid": {"penalty": ["l2"]}}, "one or more numbers"),
        ({"grid": {"penalty": 1.0}}, "one or more numbers"),
        ({"stratify": np.eye(11)}, "argmax"),
        ({"grid": {"penalty": [np.nan]}, "folds": 11}, "Every setting diverged"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        study.cross_validate(
            ridge, squared, (X, Y), **{"grid": {"penalty": [1]}, "key": 0} | change
        )
