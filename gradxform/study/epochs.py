"""The compiled part of `fit`: one epoch of training and evaluation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradxform.numerics.dtypes import widen
from gradxform.study.batches import Examples, fold_batches
from gradxform.study.broadcasts import check_broadcasts
from gradxform.study.divergence import has_broken
from gradxform.study.resampling import shuffle
from gradxform.study.trees import take
from gradxform.wrappers.evaluation import eval_params


class Run(NamedTuple):
    """What one epoch hands to the next.

    `stopping` is `None` without validation data. `calls` counts every epoch, and `epochs` those
    that began while the run was `active`. `broken` says that the parameters overflowed or hold NaN.
    """

    params: Any
    state: Any
    optimizer_state: Any
    stopping: Any
    key: jax.Array
    calls: jax.Array
    epochs: jax.Array
    active: jax.Array
    broken: jax.Array

    @property
    def model(self) -> Any:
        """The parameters to evaluate and to return: the optimizer's average, if it keeps one."""
        return optax.tree.cast_like(eval_params(self.optimizer_state, self.params), self.params)


class Loop(NamedTuple):
    """The fixed ingredients of a run. `sets` is the training set, then any validation set."""

    loss_fn: Callable[..., Any]
    optimizer: optax.GradientTransformationExtraArgs
    value_and_grad: Callable[..., Any]
    stopper: Any
    batch_size: int

    def start(
        self, params: Any, state: Any, key: jax.Array, sets: list[Examples]
    ) -> tuple[Run, jax.Array]:
        """Return the run before its first epoch, and its training loss."""
        # A Python scalar's weak type would change in the first epoch, and compile a second one.
        params, state = jax.tree.map(lambda x: jnp.asarray(x, x.dtype), (params, state))
        stopping = self.stopper.init((params, state)) if len(sets) > 1 else None
        optimizer_state = self.optimizer.init(params)
        zero, active = jnp.int32(0), jnp.array(True)
        run = Run(params, state, optimizer_state, stopping, key, zero, zero, active, ~active)
        for examples in sets:
            self.check_loss(run, examples)
        return run, self.evaluate(run, sets[0])

    def check_loss(self, run: Run, examples: Examples) -> None:
        shares = jnp.ones(min(self.batch_size, examples.size))
        check_broadcasts(
            lambda batch: self.weighted_loss(run.params, run.state, batch, shares, run.key, False),
            take(examples.data, slice(len(shares))),
        )

    def epoch(self, run: Run, sets: list[Examples]) -> tuple[Run, jax.Array]:
        """Train for an epoch and return each set's loss; once the run is over, return NaN."""

        def advance(run: Run) -> tuple[Run, jax.Array]:
            before, run = run.params, self.train(run, sets[0])
            broken = run.broken | has_broken(before, run.params)
            losses = jnp.stack([self.evaluate(run, examples) for examples in sets])
            active, stopping = run.active & ~broken, run.stopping
            if stopping is not None:
                # Some losses stay finite on broken parameters, which must never be kept.
                loss = jnp.where(active, losses[1], jnp.nan)
                stopping = self.stopper.update(stopping, loss, (run.model, run.state))
                active &= ~stopping.should_stop
            return run._replace(stopping=stopping, active=active, broken=broken), losses

        if run.stopping is None:
            # Only broken parameters end such a run, and training them on is harmless. Without a
            # branch, a caller who reads only the parameters compiles no checks and no evaluation.
            after, losses = advance(run)
        else:
            after, losses = jax.lax.cond(run.active, advance, lambda run: (run, jnp.zeros(2)), run)
        after = after._replace(
            calls=run.calls + 1, epochs=run.epochs + run.active.astype(jnp.int32)
        )
        return after, jnp.where(run.active, losses, jnp.nan)

    def train(self, run: Run, examples: Examples) -> Run:
        loss_key = jax.random.fold_in(run.key, run.calls + 1)

        def step(carry: Any, batch: Any, shares: jax.Array, index: jax.Array) -> Any:
            params, state, optimizer_state = carry
            key = jax.random.fold_in(loss_key, index)

            def objective(params: Any) -> tuple[jax.Array, Any]:
                return self.weighted_loss(params, state, batch, shares, key, training=True)

            (value, new_state), grads = self.value_and_grad(objective, has_aux=True)(params)
            grads = optax.tree.conj(grads)
            line_search = {"value": value, "grad": grads, "value_fn": lambda p: objective(p)[0]}
            updates, optimizer_state = self.optimizer.update(
                grads, optimizer_state, params, **line_search
            )
            return optax.apply_updates(params, updates), new_state, optimizer_state

        carry = run.params, run.state, run.optimizer_state
        order = shuffle(run.key, examples.size, run.calls)
        params, state, optimizer_state = fold_batches(step, carry, examples, self.batch_size, order)
        return run._replace(params=params, state=state, optimizer_state=optimizer_state)

    def evaluate(self, run: Run, examples: Examples) -> jax.Array:
        """Return the weighted mean loss in evaluation mode, with the same keys at every epoch."""
        loss_key, model = jax.random.fold_in(run.key, 0), run.model

        def step(sums: Any, batch: Any, shares: jax.Array, index: jax.Array) -> Any:
            key = jax.random.fold_in(loss_key, index)
            loss, _ = self.weighted_loss(model, run.state, batch, shares, key, training=False)
            return _add_compensated(sums, jnp.array([loss, shares.sum()], float))

        order = jnp.arange(examples.size)
        zeros = jnp.zeros(2), jnp.zeros(2)
        (total, weight), _ = fold_batches(step, zeros, examples, self.batch_size, order)
        return total / weight

    def weighted_loss(
        self, params: Any, state: Any, batch: Any, shares: jax.Array, key: jax.Array, training: bool
    ) -> tuple[jax.Array, Any]:
        if state is None:
            losses = self.loss_fn(params, batch, key, training)
            if isinstance(losses, tuple):
                raise TypeError(
                    "`loss_fn` returned a tuple. Return the losses alone, or give `fit` a `state`."
                )
        else:
            result = self.loss_fn(params, batch, key, training, state)
            if not isinstance(result, tuple) or len(result) != 2:
                raise TypeError("With a `state`, `loss_fn` must return `(losses, state)`.")
            losses, state = result
        if jnp.shape(losses) != shares.shape:
            raise ValueError(
                f"`loss_fn` must return one loss for each example, shape {shares.shape}, but "
                f"returned {jnp.shape(losses)}. Give the predictions and the targets the same "
                "shape, and reduce over every axis except the batch."
            )
        losses = widen(losses)
        return jnp.sum(shares.astype(losses.dtype) * jnp.where(shares > 0, losses, 0)), state


def _add_compensated(sums: tuple[jax.Array, ...], term: jax.Array) -> tuple[jax.Array, ...]:
    """Take a step of Kahan summation. A plain float32 sum is 1% off after a million terms."""
    total, excess = sums
    term -= excess
    new_total = total + term
    return new_total, jnp.where(jnp.isfinite(new_total), (new_total - total) - term, 0)
