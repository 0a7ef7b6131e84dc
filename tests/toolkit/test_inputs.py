"""Frames, string labels and wide numbers, wherever data enters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import gradxform as gx
from gradxform import augment, layers, study
from gradxform.toolkit.inputs import as_array

FRAME = pd.DataFrame(
    {"size": [0.5, 1.5] * 3, "open": [True, False] * 3, "rooms": pd.array([1, 2] * 3, "Int64")}
)
MATRIX = np.array([[0.5, 1, 1], [1.5, 0, 2]] * 3)
LABELS = pd.Series(["shop", "home"] * 3)
ZEROS = np.zeros(6)


def fit(data, loss=lambda w, x, *_: (w - x) ** 2 / 2, start=0.0, **options):
    sgd = optax.sgd(1.0)
    return study.fit(
        loss, start, sgd, data, epochs=1, batch_size=6, key=0, progress=False, **options
    )


def distance(w, x, *_):
    return ((w - x) ** 2).sum(-1) / 2


def first(w, x):
    return w + x[:, 0]


def class_means(key, data, weights=None):
    members = jax.nn.one_hot(data[1], 2).T
    return members @ data[0] / jnp.maximum(members.sum(1, keepdims=True), 1)


def nearness(centres, x):
    return -distance(centres[None], x[:, None])


def predict_on(x):
    return study.Ensemble(jnp.arange(2.0), jnp.ones(2), first, "mean").predict(x)


ENTRANCES = {
    "fit": lambda x: fit(x, distance, np.zeros(3)).params,
    "validation": lambda x: fit(MATRIX, distance, np.zeros(3), validation=x).history.gap,
    "cross_validate": lambda x: study.cross_validate(
        lambda key, x: x.mean(0), distance, x, {}, folds=2, key=0
    ).losses,
    "bootstrap": lambda x: study.bootstrap(0, x),
    "bagging": lambda x: study.bagging(
        lambda key, data: data[0].mean(), first, (x, ZEROS), members=2, key=0
    ).members,
    "boosting": lambda x: study.boosting(
        class_means, nearness, (x, [1, 0] * 3), members=1, key=0
    ).members,
    "predict": predict_on,
    "bias_variance": lambda x: study.bias_variance(
        lambda *_: 0.0, first, lambda key: 0, (x, ZEROS), repeats=2, key=0
    ).error,
    "mixup": lambda x: augment.mixup(0, x, np.eye(6), 1.0)[0],
    "dropout": lambda x: layers.dropout(0, x, 0.5),
    "batch_norm": lambda x: layers.batch_norm(x, *layers.init_batch_norm(3), training=False)[0],
    "perturb": lambda x: gx.perturb(0, {"x": x, "w": 1.0, "y": LABELS}, 1.0)["x"],
}  # fmt: skip


@pytest.mark.parametrize("enter", ENTRANCES.values(), ids=ENTRANCES)
def test_a_mixed_frame_is_its_matrix_and_what_does_not_fit_is_refused(enter):
    np.testing.assert_array_equal(enter(FRAME), enter(MATRIX))
    for wide in (MATRIX * 1e300, FRAME.assign(rooms=1_700_000_000 + np.arange(6))):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            enter(wide)
    with pytest.raises(TypeError, match=r"columns \['rooms'\]"):
        enter(FRAME.assign(rooms=LABELS))


@pytest.mark.parametrize("name", sorted(ENTRANCES.keys() - {"perturb"}))
def test_int64_never_wraps(name):
    with pytest.raises(ValueError, match="int32"):
        ENTRANCES[name](np.full((6, 3), 2**31))


@pytest.mark.parametrize(
    "values",
    [
        np.array([-(2**31), 2**31 - 1]),
        np.array([1e12 + 1, 3e12 + 1, np.nan, -np.inf]),
        np.array([[1e12 + 1, 1 + 1e-15], [1e12 + 1, 1.0]]),
        np.array([1.0, 1e-300]),
        np.ones(2, jnp.bfloat16),
    ],
)
def test_harmless_rounding_is_accepted(values):
    np.testing.assert_allclose(np.float64(as_array("x", values)), np.float64(values), 1e-7, 1e-40)


def test_wide_numbers_are_kept_with_x64():
    with jax.enable_x64():
        assert study.bootstrap(0, np.full(2, 2**40 + 1)).tolist() == [2**40 + 1] * 2


def test_a_missing_number_is_nan():
    frame = pd.DataFrame({"a": pd.array([True, None]), "b": [2, 3]})
    np.testing.assert_array_equal(as_array("x", frame), [[1, 2], [np.nan, 3]])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.Series(["a", None]), "missing labels"),
        (pd.Series(pd.date_range("2020-01-01", periods=2)), "offsets"),
        (FRAME.assign(rooms=pd.Timestamp("2020-01-01")), "offsets"),
        (np.arange(2).astype("m8[s]"), "offsets"),
        (np.full(2, 1e-60), "rescale"),
    ],
)
def test_what_is_no_number_is_named(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        study.bootstrap(0, data)


def test_validation_shares_the_training_sets_classes_and_columns():
    run = fit(LABELS, lambda w, y, *_: w * 0 + y, validation=np.array(["shop"]))
    assert (run.history.train_loss[0], run.history.validation_loss[0]) == (0.5, 1)
    assert ENTRANCES["validation"](MATRIX) == 0
    assert fit(FRAME, distance, np.zeros(3), validation=FRAME.iloc[:, ::-1]).history.gap == 0
    with pytest.raises(ValueError, match=r"labels \['barn'\]"):
        fit(LABELS, validation=np.array(["barn"]))


@pytest.mark.parametrize("y", [LABELS, LABELS.astype("category"), LABELS.tolist()])
def test_ensembles_predict_the_labels_they_were_given(y):
    boost = study.boosting(class_means, nearness, (FRAME, y), members=1, key=0)
    assert boost.classes == ("home", "shop")
    assert boost.predict(FRAME.iloc[:, ::-1]).tolist() == LABELS.tolist()
    assert jax.jit(lambda boost: boost.predict(FRAME))(boost).tolist() == [1, 0] * 3
    with pytest.raises(ValueError, match="same ones"):
        boost.predict(FRAME.rename(columns={"size": "area"}))


def test_a_list_of_labels_may_not_miss_one():
    with pytest.raises(ValueError, match="missing labels"):
        study.boosting(class_means, nearness, (MATRIX, ["shop", np.nan] * 3), members=1, key=0)


def test_a_bootstrap_keeps_string_labels():
    x, y = study.bootstrap(0, (FRAME, LABELS))
    assert y.tolist() == np.where(x[:, 1], "shop", "home").tolist()


def test_cross_validation_of_bagged_fits_on_a_frame():
    def losses(centres, batch, *_):
        return distance(centres[batch[1]], batch[0])

    def learn(key, data, rate):
        def member(key, data):
            start, sgd = jnp.zeros((2, 3)), optax.sgd(rate)
            return study.fit(losses, start, sgd, data, epochs=20, batch_size=12, key=key)

        scores = lambda run, x: nearness(run.params, x)  # noqa: E731
        return study.bagging(member, scores, data, members=3, combine="vote", key=key)

    x, y = pd.concat([FRAME] * 4), pd.concat([LABELS] * 4)
    search = study.cross_validate(
        learn, lambda bag, data: bag.predict(data[0]) != data[1], (x, y),
        {"rate": [1e9, 0.0, 1.0]}, folds=2, stratify=y, key=0,
    )  # fmt: skip
    assert search.losses.tolist() == [np.inf, 0.5, 0]
    assert search.model.predict(FRAME.iloc[:, ::-1]).tolist() == LABELS.tolist()


def test_large_grid_values_are_right_or_refused():
    def search(values):
        return study.cross_validate(
            lambda key, data, c: c, lambda c, data: -c, ZEROS, {"c": values}, folds=2, key=0
        )

    found = search([1, 10**10, 10**30])
    np.testing.assert_allclose(found.losses, [-1, -1e10, -1e30], rtol=1e-6)
    assert found.best == {"c": 10**30}
    for values in ([1e39], [1e-60], [2**40, 2**40 + 1], [1, 1 - 1e-9]):
        with pytest.raises(ValueError, match="cannot hold or tell apart"):
            search(values)


def test_dummies_are_numbers_a_masked_value_is_nan_and_an_empty_frame_keeps_its_columns():
    x = as_array("x", pd.get_dummies(LABELS))
    np.testing.assert_array_equal(x.T @ x, 3 * np.eye(2))
    np.testing.assert_array_equal(as_array("x", np.ma.masked_equal([1, -9], -9)), [1, np.nan])
    assert as_array("x", FRAME.iloc[:0]).shape == (0, 3)


def test_one_row_and_one_column_are_matched_by_name():
    def bagged(x):
        return study.bagging(lambda *_: 0.0, lambda w, x: x[..., 0], (x, ZEROS), members=1, key=0)

    assert bagged(FRAME).predict(FRAME.iloc[:, ::-1].iloc[1]) == 1.5
    with pytest.raises(ValueError, match="same ones"):
        bagged(FRAME[["size"]]).predict(FRAME[["rooms"]])


@pytest.mark.parametrize("dtype", ["int64", "int32", "Int64", "category"])
def test_ids_beside_float_columns_are_exact_or_refused(dtype):
    def frame(largest):
        return pd.DataFrame({"x": [0.5, 1.5], "id": pd.Series([1, largest], dtype=dtype)})

    assert int(as_array("x", frame(2**24))[1, 1]) == 2**24
    with pytest.raises(ValueError, match=r"column 'id'.*of their own"):
        as_array("x", frame(2**24 + 1))
    assert as_array("x", frame(2**24 + 1).astype(float))[1, 1] == 2**24
    with jax.enable_x64():
        assert int(as_array("x", frame(2**24 + 1))[1, 1]) == 2**24 + 1


def test_bias_variance_matches_test_columns_by_name():
    def error(x):
        test, sample = (x, FRAME["size"]), lambda key: study.bootstrap(key, (FRAME, ZEROS))
        return study.bias_variance(lambda *_: 0.0, first, sample, test, repeats=2, key=0).error

    assert error(FRAME.iloc[:, ::-1]) == 0
    with pytest.raises(ValueError, match="same ones"):
        error(FRAME.rename(columns={"size": "area"}))
