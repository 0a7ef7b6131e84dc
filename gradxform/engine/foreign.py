"""Running an optax transformation as a stage."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradxform.engine.checks import check_state_type
from gradxform.engine.control import run_if
from gradxform.engine.devices import new_counter
from gradxform.engine.layout import Layout, Leaves
from gradxform.engine.numerics import widen
from gradxform.engine.stage import Context, Stage, only


class OptaxState(NamedTuple):
    """The state of an optax transformation, and how often it has run."""

    steps: jax.Array
    inner: Any


class Foreign(Stage):
    """An optax transformation. It sees the user's tree in at least float32, with `None` holes."""

    tx: Any

    def init(self, params: Leaves, layout: Layout) -> OptaxState:
        return OptaxState(new_counter(params), self.tx.init(_tree(params, layout)))

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, OptaxState]:
        check_state_type(state, OptaxState._fields)
        params = None if context.params is None else _tree(context.params, context.layout)
        missing = {
            p: jnp.zeros_like(x) for p, x in (context.params or {}).items() if p not in grads
        }

        def step(carry: tuple[Any, Any]) -> tuple[Any, Any]:
            update = optax.with_extra_args_support(self.tx).update
            return update(*carry, params, **context.extras)

        carry = _tree(grads | missing, context.layout), state.inner
        if context.active is None or not jax.tree.leaves(state.inner):
            updates, inner = step(carry)
        else:
            updates, inner = run_if(context.active, step, carry)
        if context.layout.leaves.keys() - grads.keys():
            inner = _keep_idle_slots(inner, state.inner, grads, context.layout)
        steps = context.commit(optax.safe_increment(state.steps), state.steps)
        return only(Layout.of(updates).leaves, grads), OptaxState(steps, inner)


def _keep_idle_slots(new: Any, old: Any, grads: Leaves, layout: Layout) -> Any:
    """In each part of the state that is shaped like the tree, restore leaves with no gradient."""

    def is_slot(node: Any) -> bool:
        return Layout.of(node).structure == layout.structure

    def keep(old: Any, new: Any) -> Any:
        if not is_slot(old):
            return new
        return layout.build(Layout.of(old).leaves | only(Layout.of(new).leaves, grads))

    return jax.tree.map(keep, old, new, is_leaf=is_slot)


def _tree(leaves: Leaves, layout: Layout) -> Any:
    return layout.build({path: widen(leaf) for path, leaf in leaves.items()})
