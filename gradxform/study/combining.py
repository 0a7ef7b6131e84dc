"""An ensemble, and how it combines its members' outputs: by a weighted mean or a vote."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.numerics.dtypes import widen
from gradxform.study.divergence import Judged
from gradxform.study.trees import is_traced
from gradxform.toolkit.inputs import Names, as_arrays, names_in

Predict = Callable[[Any, Any], jax.Array]
Combine = Literal["mean", "vote"]

STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ensemble(Judged):
    """What `bagging` and `boosting` return, as a pytree.

    Attributes:
        members: The models, stacked along a new first axis.
        weights: Each member's weight in the result, which is zero if it diverged.
        predict_fn: The `predict` function of one member.
        combine: "mean" or "vote".
        classes: The label of each column of scores; empty for a regression.
        diverged: Whether all weights are zero. That is an error, except under `jit` or `vmap`.

    >>> from gradxform import study
    >>> pair = study.Ensemble(jnp.array([1.0, 3.0]), jnp.ones(2), jnp.multiply, "mean")
    >>> float(pair.predict(2.0)), float(pair.disagreement(2.0))
    (4.0, 4.0)
    """

    members: Any
    weights: jax.Array
    predict_fn: Predict = dataclasses.field(metadata=STATIC)
    combine: Combine = dataclasses.field(metadata=STATIC)
    classes: tuple[Any, ...] = dataclasses.field(default=(), kw_only=True, metadata=STATIC)
    _names: tuple[Names, ...] = dataclasses.field(default=(), kw_only=True, metadata=STATIC)

    @property
    def diverged(self) -> jax.Array:
        return ~jnp.any(self.weights > 0, axis=-1)

    def predict(self, x: Any) -> Any:
        """Return the members' mean output, or the label that wins their vote.

        Under `jit` or `vmap` a winner is its index in `classes`, and -1 if the scores are NaN.
        """
        mean = average(self._outputs(x), self.weights)
        if self.combine == "mean":
            return mean
        winners = jnp.where(jnp.isnan(mean).any(-1), -1, mean.argmax(-1))
        if is_traced(winners):
            return winners
        if len(rows := np.flatnonzero(np.asarray(winners) < 0)):
            raise ValueError(
                f"The scores are NaN for {len(rows)} of the examples, first at row {rows[0]}, so "
                "no class wins. Look for NaN in `x`, and check the ensemble's `diverged`."
            )
        named = any(isinstance(label, str) for label in self.classes)
        return np.array(self.classes)[np.asarray(winners)] if named else winners

    def disagreement(self, x: Any) -> jax.Array:
        """Return the variance of the members' outputs, or the share of votes against the winner."""
        outputs = self._outputs(x)
        mean = average(outputs, self.weights)
        if self.combine == "vote":
            return 1 - mean.max(-1)
        # Members that agree on a score of -inf do not differ by NaN.
        deviations = jnp.where(outputs == mean[None], 0, outputs - mean[None])
        return average(deviations**2, self.weights)

    def _outputs(self, x: Any) -> jax.Array:
        x = as_arrays("x", x, self._names)
        return jax.lax.map(
            lambda m: contribution(self.predict_fn(m, x), self.combine), self.members
        )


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


def with_names(ensemble: Any, data: tuple[Any, Any]) -> Any:
    """Give an ensemble the column names and the string labels of `data = (x, y)`."""
    inputs = tuple(each for each in names_in("x", data[0]) if each.columns)
    labels = next((each.classes for each in names_in("y", data[1])), ())
    classes = labels if len(labels) == len(ensemble.classes) else ensemble.classes
    return dataclasses.replace(ensemble, classes=classes, _names=inputs)


def contribution(prediction: jax.Array, combine: Combine) -> jax.Array:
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


def average(outputs: jax.Array, weights: jax.Array) -> jax.Array:
    """Take the weighted mean over members, in which NaN of weight zero has no part."""
    weights = jnp.expand_dims(weights, range(weights.ndim, outputs.ndim)).astype(outputs.dtype)
    return jnp.sum(weights * outputs, axis=0, where=weights > 0) / weights.sum(0)
