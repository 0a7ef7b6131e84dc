"""`bias_variance`: where a learner's squared error comes from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradxform.numerics.arguments import as_key, check_count
from gradxform.numerics.dtypes import widen
from gradxform.numerics.xla import summable
from gradxform.study.divergence import all_finite, blame_data, has_diverged, void_if
from gradxform.study.trees import (
    as_examples,
    as_pair,
    check_predictions,
    is_traced,
    list_to_array,
    map_in_chunks,
)
from gradxform.toolkit.inputs import Names, as_array, names_in, recording_names


class BiasVariance(NamedTuple):
    """The result of `bias_variance`. Each is a mean over the test set.

    Attributes:
        bias_squared: The squared distance from the average model to the truth. The estimate is
            unbiased, so it may be slightly negative. Without `truth`, it includes the noise.
        variance: The variance of the predictions from one training set to the next.
        noise: The squared distance from the targets to the truth; `None` without `truth`.
        error: The mean squared error on the targets. In expectation, the sum of the other three.

    >>> from gradxform import study
    >>> test = jnp.zeros(1), jnp.zeros(1)
    >>> parts = study.bias_variance(lambda *_: 2.0, jnp.add, lambda key: 0, test, repeats=2, key=0)
    >>> float(parts.bias_squared), float(parts.variance)
    (4.0, 0.0)
    """

    bias_squared: jax.Array
    variance: jax.Array
    noise: jax.Array | None
    error: jax.Array


def bias_variance(
    learn: Callable[[jax.Array, Any], Any],
    predict: Callable[[Any, Any], jax.Array],
    sample: Callable[[jax.Array], Any],
    test: tuple[Any, ArrayLike],
    *,
    repeats: int,
    key: ArrayLike,
    truth: ArrayLike | None = None,
    chunk_size: int = 8,
) -> BiasVariance:
    """Split a learner's squared error on `test = (x, y)` into bias, variance and noise.

    Args:
        learn: `learn(key, data)` returns a model.
        predict: `predict(model, x)` returns values shaped like `y`.
        sample: `sample(key)` draws a training set. With only one data set to draw from, pass
            `lambda key: study.bootstrap(key, data)`.
        test: Inputs and their observed targets. A frame's columns are matched by name to those
            of the frame that `sample` passes to `study.bootstrap`. If `sample` draws from arrays,
            or is itself jitted, there are no names, and the columns are read in their order.
        repeats: The number of training sets, and so of models.
        key: The seed for `sample` and `learn`.
        truth: The targets without their noise, if known. Nothing else tells noise from bias.
        chunk_size: The most models to train at once under `vmap`.

    Half the mean of 4 standard normals, as an estimate of 0, has a variance of 1/16:

    >>> import jax, numpy as np
    >>> from gradxform import study
    >>> parts = study.bias_variance(
    ...     learn=lambda key, data: data.mean() / 2,
    ...     predict=lambda model, x: model + x,
    ...     sample=lambda key: jax.random.normal(key, (4,)),
    ...     test=(np.zeros(1), np.zeros(1)), repeats=4000, key=0)
    >>> round(1 / float(parts.variance))
    16
    """
    check_count("repeats", repeats, minimum=2)
    check_count("chunk_size", chunk_size)
    test = as_pair("test", test)
    (x, y), _ = as_examples("test", test, _training_columns(sample, as_key(key), test))
    truth = None if truth is None else as_array("truth", list_to_array(truth))
    if truth is not None and truth.shape != y.shape:
        raise ValueError(
            f"`truth` has shape {truth.shape}, but the targets have {y.shape}. "
            "Pass the noiseless value of each target."
        )

    @jax.jit
    def decompose(key: jax.Array, x: Any, y: jax.Array, truth: jax.Array | None) -> Any:
        def train_and_predict(key: jax.Array) -> tuple[jax.Array, jax.Array]:
            sample_key, learn_key = jax.random.split(key)
            model = learn(learn_key, sample(sample_key))
            prediction = widen(predict(model, x))
            return prediction, has_diverged(model) | ~all_finite(prediction)

        predictions, diverged = map_in_chunks(
            train_and_predict, jax.random.split(key, repeats), chunk_size
        )
        check_predictions(predictions.shape[1:], y)
        predictions = summable(predictions)
        variance = predictions.var(0, ddof=1).mean()
        offset = predictions.mean(0) - (y if truth is None else truth)
        parts = BiasVariance(
            # The average of finitely many models still varies, which is no part of the bias.
            bias_squared=jnp.mean(offset**2) - variance / repeats,
            variance=variance,
            noise=None if truth is None else jnp.mean((y - truth) ** 2),
            error=jnp.mean((predictions - y[None]) ** 2),
        )
        return void_if(diverged.any(), parts), diverged.sum()

    parts, failures = decompose(as_key(key), x, widen(y), None if truth is None else widen(truth))
    if not is_traced(parts) and (failures or not all_finite(parts)):
        blame_data("test", (x, y), "the error is not finite")
    if not is_traced(parts) and failures:
        raise ValueError(
            f"{failures} of {repeats} models diverged. Look for NaN in what `sample` returns, or "
            "lower the learning rate."
        )
    return parts


def _training_columns(sample: Callable[..., Any], key: jax.Array, test: Any) -> tuple[Names, ...]:
    """For each frame in `test`, the columns of the matching frame that `sample` draws from."""
    frames = [each for each in names_in("test", test) if each.columns]
    if not frames:
        return ()
    with recording_names() as recorded:
        jax.eval_shape(lambda key: names_in("sample", sample(key)) and None, key)
    by_path = {each.path: each.columns for each in recorded}
    by_set = {frozenset(each.columns): each.columns for each in recorded}
    return tuple(
        Names(path, by_set.get(frozenset(columns), by_path.get(path, ())))
        for path, columns, _ in frames
    )
