"""`fit`: shuffled epochs, early stopping and a history."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from gradxform.numerics.arguments import as_key, check_count
from gradxform.stopping import early_stopping
from gradxform.study.batches import weigh
from gradxform.study.divergence import Judged, all_finite, blame_data
from gradxform.study.epochs import Loop, Run
from gradxform.study.trees import is_traced
from gradxform.toolkit.inputs import names_in
from gradxform.trees.paths import PyTree

# A training loss that ends this many times above where it began has diverged, though it is finite.
BLOW_UP = 1000


class History(NamedTuple):
    """The losses after each epoch, in evaluation mode, and `gap`: validation less training.

    The last two are `None` without validation data. Under `jit` or `vmap` the arrays keep their
    full length, with NaN for the epochs that did not run.

    >>> import numpy as np
    >>> from gradxform import study
    >>> study.History(np.array([2.0, 1.0]), np.array([2.5, 3.0])).gap.tolist()
    [0.5, 2.0]
    """

    train_loss: jax.Array
    validation_loss: jax.Array | None = None

    @property
    def gap(self) -> jax.Array | None:
        return None if self.validation_loss is None else self.validation_loss - self.train_loss


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fit(Judged):
    """The result of `fit`.

    Attributes:
        params: The parameters with the lowest validation loss; without validation data, the last.
            Under `average` or `schedule_free`, these and the losses are those of `eval_params`.
        state: The model state that goes with `params`.
        history: The losses after each epoch.
        best_epoch: The epoch of `params`, counted from 1; 0 if no validation loss was finite.
        epochs: The number of epochs that ran.
        diverged: Whether a parameter became NaN or infinite, the last losses are not finite, or the
            last training loss is over 1,000 times the larger of 1 and its size before training.

    >>> from gradxform import study
    >>> losses = lambda w, batch, key, training: (w - batch) ** 2
    >>> run = study.fit(losses, 0.0, gx.sgd(0.25), jnp.ones(4), epochs=2, batch_size=4, key=0)
    >>> run.history.train_loss.tolist(), int(run.best_epoch)
    ([0.25, 0.0625], 2)
    """

    params: Any
    state: Any
    history: History
    best_epoch: jax.Array
    epochs: jax.Array
    diverged: jax.Array


def fit(
    loss_fn: Callable[..., Any],
    params: PyTree,
    optimizer: optax.GradientTransformation,
    data: PyTree,
    *,
    epochs: int,
    batch_size: int,
    key: ArrayLike,
    state: optax.OptState | None = None,
    weights: ArrayLike | None = None,
    validation: PyTree | None = None,
    validation_weights: ArrayLike | None = None,
    patience: int | None = None,
    min_delta: ArrayLike = 0.0,
    value_and_grad: Callable[..., Any] = jax.value_and_grad,
    progress: bool = True,
) -> Fit:
    """Minimize the weighted mean of `loss_fn` over `data`, in shuffled batches.

    Args:
        loss_fn: `loss_fn(params, batch, key, training)` returns one loss for each example. With
            `state`, `loss_fn(params, batch, key, training, state)` returns `(losses, state)`.
            `key` is new at each step; `training` is a Python bool, false for the history.
        params: The starting parameters, which are left intact.
        optimizer: Any gradxform or optax transformation.
        data: A pytree of arrays or data frames, with the examples along the first axis. String
            labels reach `loss_fn` as class numbers, in sorted order.
        epochs: The most passes to make. Each trains on every example once.
        batch_size: Examples in a step, from 1 up; more than there are means all of them.
        key: The seed for shuffling and for `loss_fn`.
        state: Model state that is not trained, such as batch statistics.
        weights: Each example's relative weight. An example of weight zero is never seen.
        validation: Held-out data, shaped like `data`, that picks the best epoch.
        validation_weights: As `weights`, for `validation`.
        patience: Stop after this many epochs without improvement, as in `early_stopping`.
        min_delta: The least fall in validation loss that is an improvement.
        value_and_grad: Called as `value_and_grad(fn, has_aux=True)`. For sharpness-aware
            minimization, pass `functools.partial(gx.sam, rho=0.05)`.
        progress: Whether to show a progress bar. There is none under `jit` or `vmap`.

    >>> import numpy as np
    >>> import gradxform as gx
    >>> from gradxform import study
    >>> x = np.linspace(-1, 1, 20)
    >>> def losses(slope, batch, key, training):
    ...     return (slope * batch[0] - batch[1]) ** 2
    >>> run = study.fit(losses, 0.0, gx.sgd(0.5), (x, 3 * x), epochs=20, batch_size=8, key=0)
    >>> round(float(run.params), 3), bool(run.diverged)
    (3.0, False)
    """
    check_count("epochs", epochs)
    check_count("batch_size", batch_size)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"`optimizer` must be like `gx.adam(1e-3)`, but is {optimizer!r}.")
    if any(map(callable, jax.tree.leaves((params, state)))):
        raise TypeError(
            "`params` and `state` may hold only arrays, but one holds a function. Split an Equinox "
            "model with `eqx.partition`, and join it again inside `loss_fn`."
        )
    if validation is None and (patience is not None or validation_weights is not None):
        raise ValueError("`patience` and `validation_weights` need data: pass `validation=(x, y)`.")
    names = names_in("data", data)
    sets = [weigh("data", data, "weights", weights, names)]
    if validation is not None:
        sets += [weigh("validation", validation, "validation_weights", validation_weights, names)]

    loop = Loop(
        loss_fn,
        optax.with_extra_args_support(optimizer),
        value_and_grad,
        early_stopping(epochs + 1 if patience is None else patience, min_delta),
        batch_size,
    )
    run, first_loss = jax.jit(lambda *args: loop.start(*args))(params, state, as_key(key), sets)
    epoch = jax.jit(lambda run, sets: loop.epoch(run, sets))

    # The loss or the optimizer may close over a tracer, which only the jaxpr's constants show.
    if is_traced((run, sets)) or is_traced(jax.make_jaxpr(epoch)(run, sets).consts):
        run, losses = jax.lax.scan(lambda run, _: epoch(run, sets), run, length=epochs)
        return _summarize(run, losses, first_loss)

    run, rows = _run_on_host(lambda run: epoch(run, sets), run, epochs, progress)
    result = _summarize(run, rows, first_loss)
    if result.diverged:
        for name, examples in zip(("data", "validation"), sets, strict=False):
            blame_data(name, examples.data, "training diverged")
        warnings.warn(
            f"Training diverged: the losses were {rows[-1].tolist()} after epoch {len(rows)}. "
            "Lower the learning rate, or clip the gradients.",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


def _run_on_host(
    epoch: Callable[[Run], tuple[Run, jax.Array]], run: Run, epochs: int, progress: bool
) -> tuple[Run, np.ndarray]:
    """Call one compiled epoch from Python, where it can be watched and interrupted."""
    rows: list[np.ndarray] = []
    with contextlib.closing(_progress_bar(epochs)) if progress else contextlib.nullcontext() as bar:
        while len(rows) < epochs and run.active:
            run, losses = epoch(run)
            rows.append(np.asarray(losses))
            if bar is not None:
                named = zip(("train", "validation"), rows[-1].tolist(), strict=False)
                bar.set_postfix(dict(named), refresh=False)
                bar.update()
    return run, np.stack(rows)


def _progress_bar(epochs: int) -> Any:
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError(
            "The progress bar needs tqdm. Install `gradxform[study]`, or pass `progress=False`."
        ) from error
    return tqdm(total=epochs, unit="epoch")


@jax.jit
def _summarize(run: Run, losses: jax.Array, first_loss: jax.Array) -> Fit:
    """Make the result from the end of a run and its losses, (epoch, data set)."""
    last = losses[run.epochs - 1]
    blew_up = last[0] > BLOW_UP * jnp.maximum(jnp.abs(first_loss), 1)
    diverged = blew_up | run.broken | ~all_finite(last)
    history = History(*losses.T)
    if run.stopping is None:
        return Fit(run.model, run.state, history, run.epochs, run.epochs, diverged)
    params, state = run.stopping.best_params
    return Fit(params, state, history, run.stopping.best_count, run.epochs, diverged)
