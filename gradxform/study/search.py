"""`cross_validate`: a k-fold search over a grid of hyperparameters."""

import itertools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradxform.numerics.arguments import as_key, check_count
from gradxform.numerics.dtypes import widen
from gradxform.numerics.xla import summable
from gradxform.study.broadcasts import check_broadcasts
from gradxform.study.combining import Ensemble, with_names
from gradxform.study.divergence import all_finite, blame_data, has_diverged, void_if
from gradxform.study.resampling import split_folds
from gradxform.study.trees import as_examples, count_examples, is_traced, map_in_chunks, take
from gradxform.toolkit.inputs import names_in, to_numpy
from gradxform.trees.paths import PyTree


class Search(NamedTuple):
    """The result of `cross_validate`.

    Attributes:
        model: What `learn` returns for the best setting on all the data.
        best: The best setting, by name.
        settings: Every setting tried: for each name, an array with a value for each setting.
        losses: Each setting's mean held-out loss; infinite if it diverged on any fold.
        fold_losses: The same for each fold, (setting, fold).

    >>> from gradxform import study
    >>> learn, error = lambda key, data, guess: guess, lambda guess, data: abs(guess - data)
    >>> study.cross_validate(learn, error, jnp.ones(5), {"guess": [0.0, 1.5]}, key=0).losses
    Array([1. , 0.5], dtype=float32)
    """

    model: Any
    best: dict[str, Any]
    settings: dict[str, jax.Array]
    losses: jax.Array
    fold_losses: jax.Array


def cross_validate(
    learn: Callable[..., Any],
    loss_fn: Callable[[PyTree, PyTree], ArrayLike],
    data: PyTree,
    grid: Mapping[str, Any],
    *,
    key: ArrayLike,
    folds: int = 5,
    stratify: ArrayLike | None = None,
    chunk_size: int = 8,
) -> Search:
    """Find the setting with the lowest held-out loss, then train it on all the data.

    Args:
        learn: `learn(key, data, **setting)` returns a model, any pytree of arrays. It is given a
            fold's training examples and no others, and always the same key, so that settings are
            compared on equal terms.
        loss_fn: `loss_fn(model, data)` returns the held-out losses or their mean. Lower is better.
        data: A pytree of arrays or data frames, with the examples along the first axis. String
            labels reach `learn` and `loss_fn` as class numbers, in sorted order.
        grid: The numbers to try for each name; every combination is a setting. They reach `learn`
            as tracers, so they cannot set a shape, such as a width or a batch size.
        key: The seed for the folds and for `learn`.
        folds: The number of folds.
        stratify: One class label for each example, to spread every class evenly over the folds.
        chunk_size: The most models to train at once under `vmap`, which bounds the memory used.

    A setting diverged if its held-out loss is not finite, or its model holds NaN or is a `Fit` or
    an `Ensemble` that says so. Such a setting never wins.

    >>> import numpy as np
    >>> from gradxform import study
    >>> def ridge(key, data, penalty):
    ...     x, y = data
    ...     return x @ y / (x @ x + penalty)
    >>> def losses(slope, data):
    ...     return (slope * data[0] - data[1]) ** 2
    >>> x = np.linspace(-1, 1, 20)
    >>> search = study.cross_validate(ridge, losses, (x, 3 * x), {"penalty": [9.0, 0.0]}, key=0)
    >>> search.best, round(float(search.model), 3)
    ({'penalty': 0.0}, 3.0)
    """
    check_count("folds", folds, minimum=2)
    check_count("chunk_size", chunk_size)
    arrays, size = as_examples("data", data, names_in("data", data))
    if folds > size:
        raise ValueError(f"`folds` is {folds}, but `data` has only {size} examples. Use fewer.")
    combinations = _combinations(grid)
    settings = {name: _as_setting(name, [each[name] for each in combinations]) for name in grid}
    key = as_key(key)
    groups = split_folds(key, size, folds, _class_labels(stratify, size))

    @jax.jit
    def score(key: jax.Array, data: Any, settings: Any, group: tuple[jax.Array, ...]) -> jax.Array:
        def score_one(job: tuple[jax.Array, jax.Array]) -> jax.Array:
            setting, fold = job
            train_rows, held_out_rows = take(group, fold)
            model = learn(key, take(data, train_rows), **take(settings, setting))
            loss = _mean_loss(lambda batch: loss_fn(model, batch), take(data, held_out_rows))
            return jnp.where(has_diverged(model) | ~jnp.isfinite(loss), jnp.inf, loss)

        shape = len(combinations), len(group[0])
        jobs = tuple(np.indices(shape).reshape(2, -1))
        return map_in_chunks(score_one, jobs, chunk_size).reshape(shape)

    @jax.jit
    def refit(key: jax.Array, data: Any, settings: Any, scores: list[jax.Array]) -> Any:
        fold_losses = jnp.concatenate(scores, axis=1)
        lengths = np.bincount(np.arange(size) % folds)
        losses = jnp.sum(fold_losses * (lengths / size)[None, :], axis=1)
        # NaN in the data may be what ruled a setting out, and then the rest did not win fairly.
        losses = jnp.where(all_finite(losses) | all_finite(data), losses, jnp.inf)
        best = jnp.argmin(losses)
        setting = take(settings, best)
        model = learn(key, data, **setting)
        diverged = has_diverged(model)
        model, setting = void_if(jnp.isinf(losses[best]), (model, setting))
        return Search(model, setting, settings, losses, fold_losses), best, diverged

    # Folds of each length train apart, so no learner ever meets padding. Nothing here waits for
    # a result: each program compiles while the one before it runs.
    scores = [score(key, arrays, settings, group) for group in groups]
    search, best, diverged = refit(key, arrays, settings, scores)
    if isinstance(search.model, Ensemble) and isinstance(data, tuple | list) and len(data) == 2:
        search = search._replace(model=with_names(search.model, (data[0], data[1])))
    if is_traced(best):
        return search
    if np.isinf(search.losses).all():
        blame_data("data", arrays, "settings diverged")
        raise ValueError(
            "Every setting diverged on some fold. Add gentler ones to `grid`, such as lower "
            "learning rates. If `learn` makes an ensemble, check that class numbers start at 0."
        )
    if diverged:
        raise ValueError(
            f"The best setting, {combinations[int(best)]}, diverged when trained on all the data. "
            "Remove it from `grid`."
        )
    return search._replace(best=combinations[int(best)])


def _mean_loss(losses: Callable[[Any], ArrayLike], batch: Any) -> jax.Array:
    """Average the held-out losses, which may have further axes, but only one of examples."""
    check_broadcasts(losses, batch)
    values, size = widen(losses(batch)), count_examples(batch)
    if size > 1 and values.shape.count(size) > 1:
        # An axis of outputs may have that length by chance. It would not follow the batch's.
        fewer = jax.eval_shape(lambda batch: widen(losses(batch)), take(batch, slice(1, None)))
        if fewer.shape.count(size - 1) > values.shape.count(size - 1) + 1:
            raise ValueError(
                f"`loss_fn` must return one loss for each example, shape {(size,)}, or their mean, "
                f"but returned {values.shape}. Give the predictions and the targets the same shape."
            )
    return summable(values).mean()


def _as_setting(name: str, values: list[Any]) -> jax.Array:
    """Return one name's values as an array. Whole numbers too large for an int become floats."""
    if any(isinstance(value, jax.Array) for value in values):
        return jnp.asarray(values)
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(int))
    fits = all(limits.min <= value <= limits.max for value in values)
    exact = np.array(values, None if fits else float)
    with np.errstate(over="ignore"):
        rounded = exact.astype(jax.dtypes.canonicalize_dtype(exact.dtype))
    # A value must round neither to another one nor to 0 or infinity.
    landmarks = {0, np.inf, -np.inf}
    if len(landmarks.union(rounded.tolist())) < len(landmarks.union(values)):
        raise ValueError(
            f"`grid[{name!r}]` has values that {rounded.dtype} cannot hold or tell apart. Search "
            "over their logarithms or offsets, or turn on `jax_enable_x64`."
        )
    return jnp.asarray(rounded)


def _combinations(grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    """List a grid's settings, with the last name changing fastest."""
    if not isinstance(grid, Mapping):
        raise TypeError(f"`grid` must be like `{{'rate': [0.01, 0.1]}}`, but is {grid!r}.")
    columns = []
    for name, values in grid.items():
        column = values if is_traced(values) else np.asarray(values).tolist()
        numeric = np.ndim(column) == 1 and all(
            isinstance(value, numbers.Real | jax.Array) for value in column
        )
        if not numeric or len(column) == 0:
            raise ValueError(
                f"`grid[{name!r}]` must be a list of one or more numbers, but is {values!r}. "
                "To compare other things, call `cross_validate` for each with the same `key`."
            )
        columns.append(column)
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*columns)]


def _class_labels(stratify: ArrayLike | None, size: int) -> jax.Array | None:
    """Return labels that JAX can sort, from labels of any type."""
    if stratify is None:
        return None
    if np.shape(stratify) != (size,):
        raise ValueError(
            f"`stratify` must be one class label for each example, shape ({size},), but has shape "
            f"{np.shape(stratify)}. Pass `y`, or `y.argmax(-1)` if it is one-hot."
        )
    if is_traced(stratify):
        return jnp.asarray(stratify)
    return jnp.asarray(np.unique(to_numpy("stratify", stratify), return_inverse=True)[1])
