"""One step for several micro-batches."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.engine.context import Context, both
from gradxform.engine.plan import Plan
from gradxform.engine.rule import Leaf
from gradxform.engine.stage import Held, Stage, Wrapper
from gradxform.interop.transformation import Transform, as_stage, transformation
from gradxform.numerics import xla
from gradxform.numerics.arguments import check_count
from gradxform.numerics.dtypes import working_dtype
from gradxform.numerics.elementwise import nonzero
from gradxform.numerics.sharding import full_like, sharded_like
from gradxform.storage.formats import Stored
from gradxform.storage.policy import Storage
from gradxform.trees.boxes import rename_axes
from gradxform.trees.checks import check_slot, check_state_type
from gradxform.trees.paths import FlatTree, Leaves, PyTree, find, is_hole, only


@transformation
def accumulate(tx: Transform, every: int) -> Stage:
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
    return Accumulate(as_stage(tx), Storage(), int(every))


class AccumulateState(NamedTuple):
    """`mean` is the window's mean gradient. Its value is ignored while `weight` is zero."""

    micro_step: jax.Array
    weight: jax.Array
    mean: PyTree
    inner: Any


class Accumulate(Wrapper):
    storage: Storage  # only `shard_state` applies, since each call rewrites the whole buffer
    period: int
    fields = AccumulateState._fields
    holds_gradients = True

    def init(self, plan: Plan) -> AccumulateState:
        policy = {path: leaf.placed(self.storage) for path, leaf in plan.leaves.items()}
        means = {path: policy[path].split(_zeros(x)) for path, x in plan.params.items()}
        tree = rename_axes(plan.flat.build(means), lambda p, x: policy[p].names(means[p], x))
        return AccumulateState(plan.zero(), plan.wide_zero(), tree, plan.inner.init())

    def divide(self, plan: Plan) -> list[tuple[Stage, dict[str, Leaf]]]:
        def inside(leaf: Leaf) -> Leaf:
            return dataclasses.replace(leaf, first_call=leaf.first_call // self.period)

        return [(self.inner, {path: inside(leaf) for path, leaf in plan.leaves.items()})]

    def held(self, plan: Plan, state: Any) -> Iterator[Held]:
        for path, x in only(FlatTree.of(state.mean).leaves, plan.leaves).items():
            storage = plan.leaves[path].placed(self.storage.replace(on_host=False))
            yield Held(path, "mean", Stored(x), range(x.ndim), storage)

    def calls(self, state: Any) -> jax.Array:
        return super().calls(state) * self.period + state.micro_step

    def update(
        self, plan: Plan, grads: Leaves, state: Any, context: Context
    ) -> tuple[Leaves, AccumulateState]:
        check_state_type(state, AccumulateState._fields)
        context.runner.needs_whole(grads, "`accumulate`")
        flat = FlatTree.of(state.mean)
        check_slot("mean", flat, {path: grad.shape for path, grad in grads.items()}, plan.flat)
        given = context.extras.get("weight")
        weight = jnp.asarray(1 if given is None else given).astype(state.weight.dtype)
        weight = context.gate.commit(weight, jnp.zeros_like(weight))
        total = state.weight + weight
        closing = both(context.gate.call, state.micro_step + 1 >= self.period)
        stepping = closing & (total != 0)

        def blend(means: Leaves) -> Leaves:
            share, is_first = weight / nonzero(total), state.weight == 0
            return {p: _blend(mean, grads.get(p), share, is_first) for p, mean in means.items()}

        def step(means: Leaves, inner: Any, call: Any = None) -> tuple[Leaves, Any]:
            gate = dataclasses.replace(context.gate.or_held(means, grads), call=call)
            extras = {**context.extras, **({} if given is None else {"weight": total})}
            updates, inner = plan.inner.update(
                means, inner, context.replace(gate=gate, extras=extras)
            )
            return means | updates, inner

        means = {path: mean for path, mean in flat.leaves.items() if not is_hole(mean)}
        if any(storage.on_host for storage in find(self.inner, Storage)):
            means = blend(means)  # XLA:GPU cannot carry host memory through a loop or a branch
            updates, inner = step(means, state.inner, stepping)
        else:
            # The updates take the place of the means, so they need no memory. Blending after the
            # loop shares a kernel, and a read of that buffer, with the caller's `apply_updates`.
            carry = means, state.inner
            means, inner = xla.run_if(stepping, lambda x: step(blend(x[0]), x[1]), carry)
            updates = means = xla.overwrite(stepping, means, blend(means))
        micro_step = context.gate.commit(state.micro_step + 1, state.micro_step)
        micro_step, total = (jnp.where(closing, 0, x) for x in (micro_step, total))
        new = AccumulateState(micro_step, total, flat.build(means), inner)
        return context.zero_unless(stepping, only(updates, plan.leaves)), new


@jax.jit
def _zeros(param: jax.Array) -> jax.Array:
    return full_like(param, jnp.zeros((), working_dtype(param)))


@jax.jit
def _blend(mean: jax.Array, grad: Any, share: jax.Array, is_first: jax.Array) -> jax.Array:
    """Add a gradient to the running mean. One of weight zero is ignored, even if it is NaN."""
    share = share.astype(jnp.finfo(mean.dtype).dtype)
    old = jnp.where(is_first, 0, (1 - share) * mean)
    if grad is None:
        return old
    return old + jnp.where(share == 0, 0, share * sharded_like(grad, mean).astype(mean.dtype))
