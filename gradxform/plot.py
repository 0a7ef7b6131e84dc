"""Pictures of a run, on matplotlib axes. Needs the `plot` extra."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from gradxform.numerics.arguments import check_count
from gradxform.study import Fit
from gradxform.toolkit.table import repeats
from gradxform.trees.masks import Pattern, PatternLike
from gradxform.trees.paths import FlatTree
from gradxform.wrappers.monitoring import FIGURES

try:
    from matplotlib import pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.collections import PolyCollection
    from matplotlib.colors import LogNorm
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("`gradxform.plot` needs matplotlib. Install `gradxform[plot]`.") from error

__all__ = ["landscape", "layer_history", "learning_curves", "optimizer_paths"]

Function = Callable[[jax.Array], jax.Array]
Limits = tuple[float, float]

_MOST_LABELS = 32  # that fit along the height of a figure


def landscape(fn: Function, xlim: Limits, ylim: Limits, *, ax: Axes | None = None) -> Axes:
    """Draw the contours of `fn([x, y])`, and arrows in the direction of steepest descent.

    Contours lie at quantiles of the function's values, so a flat valley shows as well as its walls.

    >>> from gradxform import plot
    >>> ax = plot.landscape(lambda p: p[0] ** 2 / 20 + p[1] ** 2, (-8, 8), (-3, 3))
    >>> ax.set_title("A narrow bowl").get_text()
    'A narrow bowl'
    """
    for name, limits in (("xlim", xlim), ("ylim", ylim)):
        if np.shape(limits) != (2,) or not -np.inf < limits[0] < limits[1] < np.inf:
            raise ValueError(f"`{name}` must be finite `(low, high)`, but is {limits!r}.")
    x, y = np.meshgrid(np.linspace(*xlim, 200), np.linspace(*ylim, 200))
    points = np.stack([x, y], axis=-1).reshape(-1, 2)
    values, grads = jax.jit(jax.vmap(jax.value_and_grad(fn)))(points)
    heights = np.ma.masked_invalid(np.asarray(values, float).reshape(x.shape))
    if heights.count() == 0:
        raise ValueError(f"`fn` is nowhere finite in {xlim} by {ylim}. Choose other limits.")

    ax = ax or _new_axes()
    levels = np.unique(np.quantile(heights.compressed(), np.linspace(0.06, 0.98, 12) ** 2))
    ax.contour(x, y, heights, levels=levels, colors="0.75", linewidths=0.7, linestyles="solid")
    sparse = np.s_[7::14, 7::14]
    u, v = np.ma.masked_invalid(-np.asarray(grads, float).T.reshape(2, *x.shape))
    length = np.ma.masked_equal(np.ma.hypot(u, v), 0)
    ax.quiver(
        *(field[sparse] for field in (x, y, u / length, v / length)),
        angles="xy",
        pivot="mid",
        scale=32,
        width=0.003,
        color="0.7",
    )
    ax.set(xlim=xlim, ylim=ylim, xlabel="x", ylabel="y")
    return ax


def optimizer_paths(
    fn: Function,
    optimizers: Mapping[str, optax.GradientTransformation],
    start: ArrayLike | tuple[float, float],
    *,
    steps: int = 30,
    xlim: Limits | None = None,
    ylim: Limits | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each named optimizer's path from `start` over the `landscape` of `fn([x, y])`.

    The default limits frame the paths that end no higher than they began. One that diverges
    leaves the picture.

    >>> import gradxform as gx
    >>> from gradxform import plot
    >>> bowl = lambda p: p[0] ** 2 / 20 + p[1] ** 2
    >>> ax = plot.optimizer_paths(bowl, {"SGD": gx.sgd(0.95)}, start=(-7, 2))
    >>> ax.lines[0].get_xydata()[-1].round(2).tolist()
    [-0.35, 0.08]
    """
    check_count("steps", steps)
    if not isinstance(optimizers, Mapping) or not optimizers:
        raise TypeError(f"`optimizers` must be like `{{'SGD': gx.sgd(0.1)}}`, not {optimizers!r}.")
    origin = jnp.asarray(start, float)
    if origin.shape != (2,):
        raise ValueError(f"`start` must be one point `(x, y)`, but has shape {origin.shape}.")
    paths = {name: _descend(fn, tx, origin, steps) for name, tx in optimizers.items()}
    descents = [path for path in paths.values() if -np.inf < fn(path[-1]) <= fn(origin)]
    x, y = np.concatenate([origin[None], *descents]).T
    ax = landscape(
        fn, _frame(x) if xlim is None else xlim, _frame(y) if ylim is None else ylim, ax=ax
    )
    for name, path in paths.items():
        ax.plot(*np.asarray(path).T, marker="o", markersize=3, linewidth=1.2, label=str(name))
    _legend(ax)
    return ax


def learning_curves(run: Fit, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the losses of a `study.fit`, the gap between them, the best epoch and the last.

    To compare runs, draw them on the same axes, each with a `label`.

    >>> import numpy as np
    >>> import gradxform as gx
    >>> from gradxform import plot, study
    >>> losses = lambda mean, batch, key, training: (mean - batch) ** 2
    >>> run = study.fit(losses, 0.0, gx.sgd(0.1), np.full(4, 2.0), validation=np.ones(4),
    ...                 epochs=20, patience=3, batch_size=4, key=0)
    >>> [text.get_text() for text in plot.learning_curves(run).get_legend().get_texts()]
    ['training', 'validation', 'best epoch (3)', 'stopped (6)', 'gap']
    """
    if not isinstance(run, Fit):
        raise TypeError(f"`run` must be what `study.fit` returns, but is a {type(run).__name__}.")
    if np.ndim(run.epochs) != 0:
        raise ValueError("`run` holds several runs. Pick one: `jax.tree.map(lambda x: x[0], run)`.")
    ax = ax or _new_axes()
    prefix = "" if label is None else f"{label}: "
    last, best = int(run.epochs), int(run.best_epoch)
    epochs = np.arange(1, last + 1)
    train = np.asarray(run.history.train_loss)[:last]
    marker = "." if last == 1 else None
    (line,) = ax.plot(epochs, train, linestyle="--", marker=marker, label=f"{prefix}training")
    style: dict[str, Any] = {"color": line.get_color()}
    if run.history.validation_loss is not None:
        validation = np.asarray(run.history.validation_loss)[:last]
        ax.plot(epochs, validation, label=f"{prefix}validation", **style)
        ax.fill_between(epochs, train, validation, alpha=0.15, label=f"{prefix}gap", **style)
        if best:
            ax.plot(best, validation[best - 1], "o", label=f"{prefix}best epoch ({best})", **style)
    ending = "diverged" if run.diverged else "stopped"
    ax.axvline(last, linestyle=":", label=f"{prefix}{ending} ({last})", **style)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="epoch", ylabel="loss")
    _legend(ax)
    return ax


def layer_history(
    history: Iterable[Mapping[str, Any]] | Mapping[str, Any],
    figure: str = "update_ratio",
    *,
    pattern: PatternLike = "*",
    ax: Axes | None = None,
) -> Axes:
    """Draw one of `monitor`'s figures over time, as a heat map with a row for each layer.

    `history` is a list of results of `metrics`, or one whose arrays `lax.scan` has stacked.
    `pattern` selects the leaves. Zero is drawn in white, and NaN or infinity in red.

    Up to 32 rows are labelled one by one. Beyond that, each stack or each set of numbered leaves
    is one labelled band, with its first layer at the top.

    >>> import gradxform as gx
    >>> from gradxform import plot
    >>> tx, params = gx.monitor(gx.adam()), {"bias": jnp.ones(4), "stack": jnp.ones((2, 4, 4))}
    >>> state, history = tx.init(params), []
    >>> for _ in range(3):
    ...     _, state = tx.update(params, state, params)
    ...     history.append(gx.metrics(state))
    >>> [label.get_text() for label in plot.layer_history(history).get_yticklabels()]
    ['bias', 'stack[0]', 'stack[1]']
    """
    if figure not in FIGURES:
        raise ValueError(f"`figure` must be one of {FIGURES}, but is {figure!r}.")
    steps, leaves = _stacked(history)
    chosen = Pattern.of(pattern).select(FlatTree.of(dict.fromkeys(leaves)))
    bands = repeats(sorted(chosen, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(9), path)))
    rows = {path: _rows(leaves[path], figure) for _, paths in bands for path in paths}
    values = np.concatenate(list(rows.values()))
    if len(values) <= _MOST_LABELS:
        names = [p + f"[{i}]" * (len(x) > 1) for p, x in rows.items() for i in range(len(x))]
        counts = [1] * len(values)
    else:
        names = [name for name, _ in bands]
        counts = [sum(len(rows[path]) for path in paths) for _, paths in bands]
    # Each name gets the same height, however many layers share it.
    y = np.cumsum([0, *(1 / count for count in counts for _ in range(count))])
    # A step that repeats, as under `accumulate`, would have no width.
    times = steps if np.all(np.diff(steps) > 0) else np.arange(1, len(steps) + 1)
    x = np.append(times[0] - (times[1] - times[0] if len(times) > 1 else 1), times)

    ax = ax or _new_axes()
    is_shown = np.isfinite(values) & (values > 0)
    low, high = np.quantile(values[is_shown], [0.01, 1]) if is_shown.any() else (1, 1)
    shown = np.ma.masked_where(~is_shown, values)
    mesh = ax.pcolormesh(x, y, shown, norm=LogNorm(low / 1.01, high * 1.01), rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label=figure)
    # An outline keeps one bad step visible among more steps than there are pixels.
    ax.add_collection(PolyCollection(_runs(~np.isfinite(values), x, y), color="red", linewidth=1))
    if len(names) <= _MOST_LABELS:
        ax.hlines(range(1, len(names)), x[0], x[-1], color="black", linewidth=0.3)
    every = -(-len(names) // _MOST_LABELS)
    middles = np.arange(0.5, len(names), every)
    ax.set_yticks(middles, names[::every], parse_math=False, usetex=False, size="small")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.set(xlabel="step" if times is steps else "record", xlim=x[[0, -1]], ylim=(len(names), 0))
    return ax


def _stacked(history: Any) -> tuple[np.ndarray, Mapping[str, Any]]:
    """The number of calls at each record, and each leaf's figures with time as their first axis."""
    records = [history] if isinstance(history, Mapping) else list(history)
    if records and all(isinstance(x, Mapping) and x.get("leaves") and "step" in x for x in records):
        kept = [(x["step"] + x.get("skipped_steps", 0), x["leaves"]) for x in records]
        stack: Any = np.asarray if isinstance(history, Mapping) else lambda *xs: np.stack(xs)
        steps, leaves = jax.tree.map(stack, *kept)
        if steps.ndim == 1:
            return steps, leaves
    raise TypeError(
        "`history` must list the `metrics` over time of one optimizer that has a `monitor`."
    )


def _rows(figures: Mapping[str, np.ndarray], figure: str) -> np.ndarray:
    """One leaf's figure by layer and time. The ratio to a parameter of zeros is left blank."""
    values = figures[figure]
    if figure == "update_ratio":
        values = np.where(np.isinf(values) & (figures["param_rms"] == 0), 0, values)
    return values.reshape(len(values), -1).T


def _runs(is_marked: np.ndarray, x: np.ndarray, y: np.ndarray) -> list[Any]:
    """The corners of each run of marked cells along a row, given the edges of the cells."""
    changes = np.argwhere(np.diff(is_marked, prepend=False, append=False))
    return [
        [(x[start], y[row]), (x[end], y[row]), (x[end], y[row + 1]), (x[start], y[row + 1])]
        for (row, start), (_, end) in changes.reshape(-1, 2, 2)
    ]


def _descend(
    fn: Function, optimizer: optax.GradientTransformation, start: jax.Array, steps: int
) -> jax.Array:
    """Return `start` and the point after each step."""
    optimizer = optax.with_extra_args_support(optimizer)

    def step(carry: tuple[jax.Array, Any], _: None) -> tuple[Any, jax.Array]:
        point, state = carry
        value, grad = jax.value_and_grad(fn)(point)
        update, state = optimizer.update(grad, state, point, value=value, grad=grad, value_fn=fn)
        return (optax.apply_updates(point, update), state), point

    return jax.lax.scan(step, (start, optimizer.init(start)), length=steps + 1)[1]


def _frame(coordinates: np.ndarray) -> Limits:
    low, high = float(coordinates.min()), float(coordinates.max())
    margin = 0.15 * (high - low) or max(abs(low), 1.0)
    return low - margin, high + margin


def _new_axes() -> Axes:
    return plt.subplots(layout="constrained")[1]


def _legend(ax: Axes) -> None:
    """Show labels as typed: matplotlib would hide `_name` and typeset `$5 or $6` as a formula."""
    unlabelled = ("_child", "_nolegend_")
    artists = [
        a for a in (*ax.lines, *ax.collections) if not str(a.get_label()).startswith(unlabelled)
    ]
    legend = ax.legend(artists, ["label"] * len(artists), fontsize="small")
    for text, artist in zip(legend.get_texts(), artists, strict=True):
        text.set(text=artist.get_label(), parse_math=False, usetex=False)
