"""Bagging and boosting: training the members of an ensemble."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradxform.numerics.arguments import as_key, check_count
from gradxform.numerics.dtypes import widen
from gradxform.study.combining import (
    Bagging,
    Boosting,
    Combine,
    Ensemble,
    Predict,
    average,
    contribution,
    with_names,
)
from gradxform.study.divergence import all_finite, blame_data, has_diverged
from gradxform.study.resampling import bootstrap
from gradxform.study.trees import (
    as_examples,
    as_pair,
    check_predictions,
    is_traced,
    map_in_chunks,
    take,
)
from gradxform.toolkit.inputs import names_in

# The error credited to a learner with no mistakes, whose vote would otherwise be infinite.
LEAST_ERROR = 1e-10


def bagging(
    learn: Callable[[jax.Array, Any], Any],
    predict: Predict,
    data: tuple[Any, ArrayLike],
    *,
    members: int,
    key: ArrayLike,
    combine: Combine = "mean",
    chunk_size: int = 8,
) -> Bagging:
    """Train each member on its own bootstrap sample of `data = (x, y)` (Breiman, 1996).

    `learn(key, data)` returns a model. `predict(model, x)` returns values shaped like `y` or, where
    `y` is class labels, scores of shape (examples, classes). "mean" averages these outputs; "vote"
    counts each member's top class. At most `chunk_size` members train at once, under `vmap`.

    >>> import numpy as np
    >>> from gradxform import study
    >>> learn = lambda key, data: data[0] @ data[1] / (data[0] @ data[0])
    >>> x = np.linspace(1, 2, 20)
    >>> bag = study.bagging(learn, lambda slope, x: slope * x, (x, 3 * x), members=8, key=0)
    >>> round(float(bag.predict(2.0)), 3), round(float(bag.out_of_bag_error), 3)
    (6.0, 0.0)
    """
    check_count("members", members)
    check_count("chunk_size", chunk_size)
    if combine not in ("mean", "vote"):
        raise ValueError(f"`combine` must be 'mean' or 'vote', but is {combine!r}.")
    data = as_pair("data", data)
    arrays, size, labels = _read(data)

    def is_classifier(shape: tuple[int, ...]) -> bool:
        return combine == "vote" or (len(shape) == 2 and shape[1] > 1 and arrays[1].ndim == 1)

    @jax.jit
    def train(key: jax.Array, x: Any, y: jax.Array) -> tuple[Any, ...]:
        def train_one(key: jax.Array) -> tuple[Any, jax.Array, jax.Array, jax.Array]:
            sample_key, learn_key = jax.random.split(key)
            rows = bootstrap(sample_key, jnp.arange(size))
            model = learn(learn_key, take((x, y), rows))
            prediction = widen(predict(model, x))
            sound = _is_sound(model, prediction, is_classifier(prediction.shape))
            unseen = jnp.bincount(rows, length=size) == 0
            return model, sound, contribution(prediction, combine), unseen

        keys = jax.random.split(key, members)
        models, sound, outputs, unseen = map_in_chunks(train_one, keys, chunk_size)
        classes = jnp.arange(0)
        if is_classifier(shape := outputs.shape[1:]):
            _check_labels(shape, arrays[1], labels)
            classes = jnp.arange(shape[1])
        else:
            _check_values(shape, y, labels)
        sound &= _can_trust(sound, x, y, classes)
        unseen &= sound[:, None]
        mean = average(outputs, unseen)
        if len(classes):
            errors = widen(mean.argmax(-1) != y)
        else:
            errors = ((mean - widen(y)) ** 2).reshape(size, -1).mean(1)
        return models, widen(sound), errors.mean(where=unseen.any(0)), classes

    # Made outside the `jit`, because JAX caches an output's structure and would keep `predict`.
    models, votes, error, classes = train(as_key(key), *arrays)
    ensemble = Bagging(models, votes, predict, combine, error, classes=tuple(range(len(classes))))
    _check_any_member(ensemble, arrays, "diverged. Lower the learning rate")
    return with_names(ensemble, data)


def boosting(
    learn: Callable[[jax.Array, Any, jax.Array], Any],
    predict: Predict,
    data: tuple[Any, ArrayLike],
    *,
    members: int,
    key: ArrayLike,
) -> Boosting:
    """Train classifiers in turn, each on `data = (x, y)` reweighted toward the mistakes so far.

    This is AdaBoost for any number of classes (SAMME; Zhu et al., 2009). `learn(key, data,
    weights)` returns a model; the weights have mean 1. `predict(model, x)` returns scores of shape
    (examples, classes), and `y` is class labels. A member with weighted error `e` gets the vote
    `log((1 - e) / e) + log(classes - 1)`, or none if it is no better than chance or diverged.

    >>> import jax.numpy as jnp
    >>> from gradxform import study
    >>> def stump(key, data, weights):  # the best rule of the form `(x > cut) != flip`
    ...     x, y = data
    ...     error = ((x[None] > x[:, None]) != y[None]) @ weights / weights.sum()
    ...     best = jnp.abs(error - 0.5).argmax()
    ...     return x[best], error[best] > 0.5
    >>> predict = lambda rule, x: jnp.eye(2)[((x > rule[0]) != rule[1]).astype(int)]
    >>> x, y = jnp.arange(6), jnp.array([0, 0, 1, 1, 0, 0])
    >>> study.boosting(stump, predict, (x, y), members=5, key=0).predict(x).tolist()
    [0, 0, 1, 1, 0, 0]
    """
    check_count("members", members)
    data = as_pair("data", data)
    arrays, size, labels = _read(data)

    @jax.jit
    def train(key: jax.Array, x: Any, y: jax.Array) -> tuple[Any, ...]:
        def add_member(log_weights: jax.Array, key: jax.Array) -> tuple[jax.Array, Any]:
            weights = jax.nn.softmax(log_weights)
            model = learn(key, (x, y), size * weights)
            scores = widen(predict(model, x))
            ballots = contribution(scores, "vote")
            _check_labels(ballots.shape, arrays[1], labels)
            wrong = ballots.argmax(-1) != y
            error = weights.sum(where=wrong)
            odds = (1 - error) / jnp.maximum(error, LEAST_ERROR)
            vote = jnp.log(odds) + math.log(ballots.shape[1] - 1)
            sound = _is_sound(model, scores, is_classifier=True)
            vote = jnp.where(sound & (vote > 0), vote, 0)
            return log_weights + jnp.where(wrong, vote, 0), (model, vote, error, sound, ballots[0])

        keys = jax.random.split(key, members)
        _, (models, votes, errors, sound, ballots) = jax.lax.scan(add_member, jnp.zeros(size), keys)
        classes = jnp.arange(ballots.shape[-1])
        return models, jnp.where(_can_trust(sound, x, y, classes), votes, 0), errors, classes

    models, votes, errors, classes = train(as_key(key), *arrays)
    ensemble = Boosting(models, votes, predict, "vote", errors, classes=tuple(range(len(classes))))
    fault = "diverged or was no better than chance. Use a stronger learner"
    _check_any_member(ensemble, arrays, fault)
    return with_names(ensemble, data)


def _read(data: tuple[Any, Any]) -> tuple[tuple[Any, jax.Array], int, tuple[str, ...]]:
    """Return a pair as arrays, its number of examples, and its targets' string labels, if any."""
    targets = tuple(each for each in names_in("data", data) if each.path == "[1]")
    return *as_examples("data", data, targets), targets[0].classes if targets else ()


def _is_sound(model: Any, prediction: jax.Array, is_classifier: bool) -> jax.Array:
    """Tell whether a member is usable. A score of -inf is allowed, and rules its class out."""
    finite = jnp.isfinite(prediction)
    usable = finite.any() & (prediction < jnp.inf).all() if is_classifier else finite.all()
    return usable & ~has_diverged(model)


def _can_trust(sound: jax.Array, x: Any, y: jax.Array, classes: jax.Array) -> jax.Array:
    """Check the data's labels and NaN in a form that also works under `jit`.

    If NaN in the data broke some members, the others only missed it by chance, so none is kept.
    """
    trusted = sound.all() | all_finite((x, y))
    return trusted & jnp.isin(y, classes).all() if len(classes) else trusted


def _check_values(shape: tuple[int, ...], y: jax.Array, labels: tuple[str, ...]) -> None:
    if labels:
        raise ValueError(
            "`y` holds string labels, so `predict` must return scores of shape (examples, "
            f"{len(labels)}) and `y` be a vector, but they have shapes {shape} and {y.shape}."
        )
    check_predictions(shape, y)


def _check_labels(scores: tuple[int, ...], y: jax.Array, labels: tuple[str, ...]) -> None:
    if y.shape != scores[:1]:
        raise ValueError(
            f"`predict` returns scores of shape {scores}, so `y` must be class labels of shape "
            f"{scores[:1]}, but has {y.shape}. If it is one-hot, pass `y.argmax(-1)`."
        )
    if labels and len(labels) != scores[1]:
        raise ValueError(
            f"`predict` scores {scores[1]} classes, but `y` has {len(labels)} labels. Return one "
            "score for each label, in sorted order."
        )
    if not is_traced(y) and not np.isin(known := np.asarray(y), np.arange(scores[1])).all():
        raise ValueError(
            f"`predict` scores {scores[1]} classes, so `y` must be whole numbers from 0 to "
            f"{scores[1] - 1}, but ranges from {known.min()} to {known.max()}. Renumber them."
        )


def _check_any_member(ensemble: Ensemble, data: Any, fault: str) -> None:
    if not is_traced(ensemble.weights) and not np.any(ensemble.weights):
        blame_data("data", data, "members diverged")
        raise ValueError(f"Every member {fault}.")
