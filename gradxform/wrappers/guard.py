"""Skipping steps whose gradients are not finite."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradxform.engine.context import Context
from gradxform.engine.plan import Plan
from gradxform.engine.stage import Stage, Wrapper
from gradxform.interop.transformation import Transform, as_stage, transformation
from gradxform.trees.checks import check_state_type
from gradxform.trees.paths import Leaves


@transformation
def skip_nonfinite(tx: Transform) -> Stage:
    """Skip each step in which a gradient is NaN or infinite, and count it.

    A skipped step changes neither the parameters nor the state of `tx`. A gradient that is huge
    but finite is not skipped.

    >>> tx = gx.skip_nonfinite(gx.adam())
    >>> update, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(jnp.ones(2)))
    >>> update, int(gx.metrics(state)["skipped_steps"])
    (Array([0., 0.], dtype=float32), 1)
    """
    return Guard(as_stage(tx))


class GuardState(NamedTuple):
    skipped_steps: jax.Array
    inner: Any


class Guard(Wrapper):
    fields = GuardState._fields

    def init(self, plan: Plan) -> GuardState:
        return GuardState(plan.zero(), plan.inner.init())

    def calls(self, state: Any) -> jax.Array:
        return super().calls(state) + state.skipped_steps

    def update(
        self, plan: Plan, grads: Leaves, state: Any, context: Context
    ) -> tuple[Leaves, GuardState]:
        check_state_type(state, GuardState._fields)
        # The same norm as a clip's, so that the compiler merges the two passes.
        finite = jnp.isfinite(context.runner.norm(grads).value)
        gated = context.replace(gate=context.gate.only_if(finite))
        updates, inner = plan.inner.update(grads, state.inner, gated)
        skipped = jnp.where(finite, state.skipped_steps, optax.safe_increment(state.skipped_steps))
        skipped = context.gate.commit(skipped, state.skipped_steps)
        return context.zero_unless(finite, updates), GuardState(skipped, inner)
