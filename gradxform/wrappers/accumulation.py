"""One step for several micro-batches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.engine.stage import Context, Stage, Wrapper, find, new_counter, zero_unless
from gradxform.interop.transformation import as_stage, transformation
from gradxform.numerics import xla
from gradxform.numerics.arguments import check_count
from gradxform.numerics.dtypes import working_dtype
from gradxform.numerics.elementwise import nonzero
from gradxform.numerics.sharding import full_like, sharded_like
from gradxform.storage.policy import Storage
from gradxform.trees.boxes import rename_axes
from gradxform.trees.checks import check_slot, check_state_type
from gradxform.trees.paths import FlatTree, Leaves, PyTree, is_hole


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
    return Accumulate(as_stage(tx), int(every), Storage())


class AccumulateState(NamedTuple):
    """`mean` is the window's mean gradient. While `weight` is zero, it holds nothing of use."""

    micro_step: jax.Array
    weight: jax.Array
    mean: PyTree
    inner: Any


class Accumulate(Wrapper):
    every: int
    storage: Storage  # only its mesh axis counts, since every call needs the whole buffer
    fields = AccumulateState._fields

    def init(self, params: Leaves, flat: FlatTree) -> AccumulateState:
        return AccumulateState(
            new_counter(params, flat),
            new_counter(params, flat, jnp.finfo(working_dtype(*params.values())).dtype),
            self.buffer({path: _zeros(param) for path, param in params.items()}, flat),
            self.inner.init(params, flat),
        )

    def buffer(self, means: Leaves, flat: FlatTree) -> PyTree:
        """The `mean` of a new state."""
        tree = flat.build({path: self.storage.split(mean) for path, mean in means.items()})
        return rename_axes(tree, lambda path, names: self.storage.names(means[path], names))

    @property
    def period(self) -> int:
        return self.every

    def calls(self, state: Any) -> jax.Array:
        return super().calls(state) * self.every + state.micro_step

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, AccumulateState]:
        check_state_type(state, AccumulateState._fields)
        context.require_dense(grads, "`accumulate`")
        flat = FlatTree.of(state.mean)
        check_slot("mean", flat, {path: grad.shape for path, grad in grads.items()}, context.flat)
        given = context.extras.get("weight")
        weight = jnp.asarray(1 if given is None else given).astype(state.weight.dtype)
        weight = context.commit(weight, jnp.zeros_like(weight))
        total = state.weight + weight
        closing = context.active_and(state.micro_step + 1 >= self.every)
        stepping = closing & (total != 0)

        def blend(means: Leaves) -> Leaves:
            share, is_first = weight / nonzero(total), state.weight == 0
            return {p: _blend(mean, grads.get(p), share, is_first) for p, mean in means.items()}

        def step(means: Leaves, inner: Any, active: Any = None) -> tuple[Leaves, Any]:
            # A leaf with no gradient in this call takes part if it had one earlier in the window.
            seen = {
                path: context.active_leaves.get(path, False) | jnp.any(mean != 0)
                for path, mean in means.items()
                if path not in grads or path in context.active_leaves
            }
            extras = {**context.extras, **({} if given is None else {"weight": total})}
            delays = {path: delay // self.every for path, delay in context.delays.items()}
            inside = context.replace(
                active=active, active_leaves=seen, extras=extras, delays=delays
            )
            return self.inner.update(means, inner, inside)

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
        micro_step = context.commit(state.micro_step + 1, state.micro_step)
        micro_step, total = (jnp.where(closing, 0, x) for x in (micro_step, total))
        new = AccumulateState(micro_step, total, flat.build(means), inner)
        return zero_unless(stepping, updates), new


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
