"""One step for several micro-batches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.engine.stage import Context, Stage, new_counter, only, zero_unless
from gradxform.engine.transformation import as_stage, transformation
from gradxform.numerics.arguments import check_count
from gradxform.numerics.dtypes import working_dtype
from gradxform.numerics.formats import Full
from gradxform.numerics.sharding import full_like, sharded_like
from gradxform.numerics.xla import run_if
from gradxform.trees.checks import check_slot, check_state_type
from gradxform.trees.paths import FlatTree, Leaves, PyTree


@transformation
def accumulate(tx: Any, every: int) -> Stage:
    """Run `tx` once in `every` calls, on the mean of their gradients. Other updates are zero.

    `update(..., weight=n)` weights a micro-batch, by its number of examples or tokens say, so that
    the run equals one with large batches. A window whose weights are all zero changes nothing.

    >>> tx = gx.accumulate(gx.sgd(1.0), every=2)
    >>> first, state = tx.update(10.0, tx.init(0.0), weight=1)
    >>> second, state = tx.update(0.0, state, weight=9)
    >>> float(first), round(float(second), 6)
    (0.0, -1.0)
    """
    check_count("every", every)
    return Accumulate(as_stage(tx), int(every))


class AccumulateState(NamedTuple):
    """`mean` is the window's mean gradient. While `weight` is zero, it holds nothing of use."""

    micro_step: jax.Array
    weight: jax.Array
    mean: PyTree
    inner: Any


class Accumulate(Stage):
    inner: Stage
    every: int

    def init(self, params: Leaves, flat: FlatTree) -> AccumulateState:
        return AccumulateState(
            new_counter(params, flat),
            new_counter(params, flat, jnp.finfo(working_dtype(*params.values())).dtype),
            flat.build({path: _zeros(param) for path, param in params.items()}),
            self.inner.init(params, flat),
        )

    def calls(self, state: Any) -> jax.Array:
        check_state_type(state, AccumulateState._fields)
        return self.inner.calls(state.inner) * self.every + state.micro_step

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, AccumulateState]:
        check_state_type(state, AccumulateState._fields)
        flat = FlatTree.of(state.mean)
        check_slot("mean", flat, grads, context.flat, lambda _: Full.dtypes)
        given = context.extras.get("weight")
        weight = jnp.asarray(1 if given is None else given).astype(state.weight.dtype)
        weight = context.commit(weight, jnp.zeros_like(weight))
        total = state.weight + weight
        share = weight / jnp.where(total == 0, 1, total)
        means = {
            path: _blend(mean, grads.get(path), share, state.weight == 0)
            for path, mean in flat.leaves.items()
            if mean is not None
        }
        closing = context.active_and(state.micro_step + 1 >= self.every)
        stepping = closing & (total != 0)

        def step(carry: tuple[Leaves, Any]) -> tuple[Leaves, Any]:
            """Put the updates in the buffers of the means, so that they need no memory."""
            means, inner = carry
            # A leaf with no gradient in this call takes part if it had one earlier in the window.
            seen = {path: jnp.any(mean != 0) for path, mean in means.items() if path not in grads}
            extras = {**context.extras, **({} if given is None else {"weight": total})}
            inside = context.replace(active=None, active_leaves=seen, extras=extras)
            updates, inner = self.inner.update(means, inner, inside)
            for path in seen:
                updates |= zero_unless(seen[path], only(updates, {path}))
            return updates, inner

        means, inner = run_if(stepping, step, (means, state.inner))
        micro_step = context.commit(state.micro_step + 1, state.micro_step)
        micro_step, total = (jnp.where(closing, 0, x) for x in (micro_step, total))
        new = AccumulateState(micro_step, total, flat.build(means), inner)
        return zero_unless(stepping, means), new


@jax.jit
def _zeros(param: jax.Array) -> jax.Array:
    return full_like(param, jnp.zeros((), working_dtype(param)))


@jax.jit
def _blend(mean: jax.Array, grad: Any, share: jax.Array, is_first: jax.Array) -> jax.Array:
    """The running mean with one more gradient. One of no weight counts for nothing, NaN or not."""
    share = share.astype(jnp.finfo(mean.dtype).dtype)
    old = jnp.where(is_first, 0, (1 - share) * mean)
    if grad is None:
        return old
    return old + jnp.where(share == 0, 0, share * sharded_like(grad, mean).astype(mean.dtype))
