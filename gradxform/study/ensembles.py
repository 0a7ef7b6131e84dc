"""Bagging and boosting: many models, combined by a weighted mean or vote."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradxform.numerics.arguments import as_key, check_count
from gradxform.numerics.dtypes import widen
from gradxform.study.resampling import bootstrap
from gradxform.study.training import has_diverged
from gradxform.study.trees import (
    as_pair,
    check_predictions,
    is_traced,
    map_in_chunks,
    take,
)

Predict = Callable[[Any, Any], jax.Array]
Combine = Literal["mean", "vote"]

# The error credited to a learner with no mistakes, whose vote would otherwise be infinite.
LEAST_ERROR = 1e-10


@dataclasses.dataclass(frozen=True)
class Ensemble:
    """What `bagging` and `boosting` return, as a pytree.

    Attributes:
        members: The models, stacked along a new first axis.
        weights: Each member's say. A member that diverged has none.
        predict_fn: The `predict` function of one member.
        combine: "mean" or "vote".

    >>> from gradxform import study
    >>> pair = study.Ensemble(jnp.array([1.0, 3.0]), jnp.ones(2), jnp.multiply, "mean")
    >>> float(pair.predict(2.0)), float(pair.disagreement(2.0))
    (4.0, 4.0)
    """

    members: Any
    weights: jax.Array
    predict_fn: Predict = dataclasses.field(metadata={"static": True})
    combine: Combine = dataclasses.field(metadata={"static": True})

    def predict(self, x: Any) -> jax.Array:
        """Return the members' mean output, or the class that wins their vote."""
        mean = _average(self._outputs(x), self.weights)
        return mean.argmax(-1) if self.combine == "vote" else mean

    def disagreement(self, x: Any) -> jax.Array:
        """Return the variance of the members' outputs, or the share of votes against the winner."""
        outputs = self._outputs(x)
        mean = _average(outputs, self.weights)
        if self.combine == "vote":
            return 1 - mean.max(-1)
        return _average((outputs - mean[None]) ** 2, self.weights)

    def _outputs(self, x: Any) -> jax.Array:
        return jax.lax.map(lambda m: _output(self.predict_fn(m, x), self.combine), self.members)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bagging(Ensemble):
    """The `Ensemble` from `bagging`.

    Attributes:
        out_of_bag_error: The error on the training examples, each predicted only by the members
            that never saw it: the error rate for class labels, else the mean squared error.
            Examples that every member saw are left out.

    >>> from gradxform import study
    >>> data = jnp.zeros(9), jnp.full(9, 3.0)
    >>> always_one = study.bagging(lambda key, data: 1.0, jnp.add, data, members=4, key=0)
    >>> float(always_one.out_of_bag_error)
    4.0
    """

    out_of_bag_error: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Boosting(Ensemble):
    """The `Ensemble` from `boosting`.

    Attributes:
        errors: Each member's error rate, under the example weights that it was trained on.

    >>> from gradxform import study
    >>> data = jnp.eye(2)[jnp.array([0, 0, 1, 1])], jnp.array([0, 0, 1, 0])
    >>> study.boosting(lambda *_: 0.0, jnp.add, data, members=1, key=0).errors.tolist()
    [0.25]
    """

    errors: jax.Array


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
    data, size = as_pair("data", data)
    known_targets = None if is_traced(data[1]) else np.asarray(data[1])

    @jax.jit
    def train(key: jax.Array, x: Any, y: jax.Array) -> Bagging:
        def train_one(key: jax.Array) -> tuple[Any, jax.Array, jax.Array, jax.Array]:
            sample_key, learn_key = jax.random.split(key)
            rows = bootstrap(sample_key, jnp.arange(size))
            model = learn(learn_key, take((x, y), rows))
            output = _output(predict(model, x), combine)
            sound = ~has_diverged(model) & jnp.isfinite(output).all()
            return model, sound, output, sound & (jnp.bincount(rows, length=size) == 0)

        keys = jax.random.split(key, members)
        models, sound, outputs, unseen = map_in_chunks(train_one, keys, chunk_size)
        mean = _average(outputs, unseen)
        if combine == "vote" or (mean.ndim == 2 and mean.shape[1] > 1 and y.ndim == 1):
            _check_labels(mean.shape, y if known_targets is None else known_targets)
            errors = widen(mean.argmax(-1) != y)
        else:
            check_predictions(mean.shape, y)
            errors = ((mean - widen(y)) ** 2).reshape(size, -1).mean(1)
        return Bagging(models, widen(sound), predict, combine, errors.mean(where=unseen.any(0)))

    ensemble = train(as_key(key), *data)
    _check_any_member(ensemble, "diverged. Lower the learning rate, or look for NaN in the data")
    return ensemble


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
    data, size = as_pair("data", data)
    known_labels = None if is_traced(data[1]) else np.asarray(data[1])

    @jax.jit
    def train(key: jax.Array, x: Any, y: jax.Array) -> Boosting:
        def add_member(log_weights: jax.Array, key: jax.Array) -> tuple[jax.Array, Any]:
            weights = jax.nn.softmax(log_weights)
            model = learn(key, (x, y), size * weights)
            ballots = _output(predict(model, x), "vote")
            _check_labels(ballots.shape, y if known_labels is None else known_labels)
            wrong = ballots.argmax(-1) != y
            error = weights.sum(where=wrong)
            odds = (1 - error) / jnp.maximum(error, LEAST_ERROR)
            say = jnp.log(odds) + math.log(ballots.shape[1] - 1)
            sound = ~has_diverged(model) & jnp.isfinite(ballots).all()
            say = jnp.where(sound & (say > 0), say, 0)
            return log_weights + jnp.where(wrong, say, 0), (model, say, error)

        keys = jax.random.split(key, members)
        _, (models, says, errors) = jax.lax.scan(add_member, jnp.zeros(size), keys)
        return Boosting(models, says, predict, "vote", errors)

    ensemble = train(as_key(key), *data)
    _check_any_member(ensemble, "diverged or was no better than chance. Use a stronger learner")
    return ensemble


def _output(prediction: jax.Array, combine: Combine) -> jax.Array:
    """Return what is averaged over members: the prediction, or a one-hot ballot."""
    prediction = widen(prediction)
    if combine == "mean":
        return prediction
    if prediction.ndim != 2 or prediction.shape[1] < 2:
        raise ValueError(
            "To vote, `predict` must return scores of shape (examples, classes), but returned "
            f"{prediction.shape}. If it returns labels, use `jax.nn.one_hot`."
        )
    ballots = jax.nn.one_hot(prediction.argmax(-1), prediction.shape[1])
    return jnp.where(jnp.isnan(prediction).any(-1, keepdims=True), jnp.nan, ballots)


def _average(outputs: jax.Array, weights: jax.Array) -> jax.Array:
    """Take the weighted mean over members, in which NaN of weight zero has no part."""
    weights = jnp.expand_dims(weights, range(weights.ndim, outputs.ndim)).astype(outputs.dtype)
    return jnp.sum(weights * outputs, axis=0, where=weights > 0) / weights.sum(0)


def _check_labels(scores: tuple[int, ...], y: jax.Array | np.ndarray) -> None:
    if y.shape != scores[:1]:
        raise ValueError(
            f"`predict` returns scores of shape {scores}, so `y` must be class labels of shape "
            f"{scores[:1]}, but has {y.shape}. If it is one-hot, pass `y.argmax(-1)`."
        )
    if isinstance(y, np.ndarray) and not np.isin(y, np.arange(scores[1])).all():
        raise ValueError(
            f"`predict` scores {scores[1]} classes, so `y` must be whole numbers from 0 to "
            f"{scores[1] - 1}, but ranges from {y.min()} to {y.max()}. Renumber the classes."
        )


def _check_any_member(ensemble: Ensemble, fault: str) -> None:
    if not is_traced(ensemble.weights) and not np.any(ensemble.weights):
        raise ValueError(f"Every member {fault}.")
