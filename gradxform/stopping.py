"""Early stopping as an `(init, update)` pair."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradxform.numerics.arguments import check_count, check_number
from gradxform.trees.paths import FlatTree, describe, numbers_in


class EarlyStoppingState(NamedTuple):
    """What `early_stopping` remembers.

    Attributes:
        should_stop: Whether patience has run out. Once true, the state no longer changes.
        best_loss: The lowest finite loss so far, or infinity before there is one.
        best_params: A copy of the parameters that had it.
        best_count: The update that had it, counted from 1; 0 before there is one.
        count: The number of updates so far.
        waited: The number of updates since the last improvement.
        loss_to_beat: The loss below which an update is an improvement.
    """

    should_stop: jax.Array
    best_loss: jax.Array
    best_params: Any
    best_count: jax.Array
    count: jax.Array  # type: ignore[assignment]
    waited: jax.Array
    loss_to_beat: jax.Array


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    """The pair of pure functions that `early_stopping` returns."""

    patience: int
    min_delta: ArrayLike

    def init(self, params: Any) -> EarlyStoppingState:
        """Start with a copy of `params`, so that the caller may donate the original."""
        return EarlyStoppingState(
            should_stop=jnp.array(False),
            best_loss=jnp.array(jnp.inf, float),
            best_params=_map_numbers(lambda _, param: jnp.array(param), params),
            best_count=jnp.array(0, jnp.int32),
            count=jnp.array(0, jnp.int32),
            waited=jnp.array(0, jnp.int32),
            loss_to_beat=jnp.array(jnp.inf, float),
        )

    def update(
        self, state: EarlyStoppingState, validation_loss: ArrayLike, params: Any
    ) -> EarlyStoppingState:
        """Record the validation loss of `params`."""
        loss = jnp.asarray(validation_loss, state.best_loss.dtype)
        if loss.ndim:
            raise ValueError(
                f"`validation_loss` must be a scalar, but has shape {loss.shape}: take its mean."
            )
        running = ~state.should_stop
        counts = running & jnp.isfinite(loss)
        is_best = counts & (loss < state.best_loss)
        improved = counts & (loss < state.loss_to_beat)
        step = running.astype(jnp.int32)
        waited = jnp.where(improved, 0, state.waited + step)

        best = FlatTree.of(state.best_params)

        def keep(path: str, param: Any) -> Any:
            before = jnp.shape(best.leaves[path]) if path in best.leaves else "no such leaf"
            if jnp.shape(param) != before:
                raise ValueError(
                    f"In `params`, {describe(path)} has shape {jnp.shape(param)}, but had {before} "
                    "at `init`. Pass the same model to `init` and `update`."
                )
            return jnp.where(is_best, param, best.leaves[path])

        return EarlyStoppingState(
            should_stop=waited >= self.patience,
            best_loss=jnp.where(is_best, loss, state.best_loss),
            best_params=_map_numbers(keep, params),
            best_count=jnp.where(is_best, state.count + 1, state.best_count),
            count=state.count + step,
            waited=waited,
            loss_to_beat=jnp.where(
                improved, loss - jnp.asarray(self.min_delta, loss.dtype), state.loss_to_beat
            ),
        )


def early_stopping(patience: int, min_delta: ArrayLike = 0.0) -> EarlyStopping:
    """Keep the best parameters, and stop after `patience` updates in a row without improvement.

    An improvement is a finite loss more than `min_delta` below that of the last improvement. A
    smaller gain uses up patience, but its parameters are still kept as the best. After the stop
    the state is frozen, so a `scan` that runs on gives the same result as a loop that breaks.

    >>> import gradxform as gx
    >>> stopper = gx.early_stopping(patience=2)
    >>> state = stopper.init({"w": 0.0})
    >>> for epoch, loss in enumerate([3.0, 1.0, 2.0, 4.0]):
    ...     state = stopper.update(state, loss, {"w": float(epoch)})
    >>> bool(state.should_stop), float(state.best_loss), float(state.best_params["w"])
    (True, 1.0, 1.0)
    """
    check_count("patience", patience)
    check_number("min_delta", min_delta, "[0, inf)")
    return EarlyStopping(patience, min_delta)


def _map_numbers(function: Callable[[str, Any], Any], tree: Any) -> Any:
    flat = FlatTree.of(tree)
    return flat.build(flat.leaves | {p: function(p, x) for p, x in numbers_in(tree).items()})
