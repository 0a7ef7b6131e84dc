"""Running an optax transformation as a stage."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradxform.engine.stage import Context, Stage, new_counter, only
from gradxform.engine.state import is_optimizer_state
from gradxform.numerics.dtypes import is_float, widen
from gradxform.numerics.xla import run_if
from gradxform.trees.checks import check_state_type
from gradxform.trees.paths import FlatTree, Leaves


class OptaxState(NamedTuple):
    """The state of an optax transformation, and how often it has run."""

    steps: jax.Array
    inner: Any


class Foreign(Stage):
    """An optax transformation. It sees the user's tree in at least float32, with `None` holes."""

    tx: Any

    def init(self, params: Leaves, flat: FlatTree) -> OptaxState:
        return OptaxState(new_counter(params, flat), self.tx.init(_tree(params, flat)))

    def calls(self, state: Any) -> jax.Array:
        check_state_type(state, OptaxState._fields)
        return state.steps

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, OptaxState]:
        count, flat = self.calls(state), context.flat
        params = None if context.params is None else _tree(context.params, flat)
        has_holes = flat.leaves.keys() != grads.keys()
        # optax needs a gradient for every leaf that it has slots for.
        known = _slot_leaves(state.inner, flat) if has_holes and params is None else context.params
        filled = grads | {p: jnp.zeros_like(x) for p, x in (known or {}).items() if p not in grads}
        extras = _narrow_extras(context, filled) if has_holes else context.extras

        def step(carry: tuple[Any, Any]) -> tuple[Any, Any]:
            return optax.with_extra_args_support(self.tx).update(*carry, params, **extras)

        carry = _tree(filled, flat), state.inner
        if context.active is None or not jax.tree.leaves(state.inner):
            updates, inner = step(carry)
        else:
            updates, inner = run_if(context.active, step, carry)
        if has_holes or context.active_leaves:
            inner = _keep_idle_slots(inner, state.inner, grads, context)
        if context.lr_scale is not None:
            inner = _scale_reported_rates(inner, state.inner, context.lr_scale)
        steps = context.commit(optax.safe_increment(count), count)
        return only(FlatTree.of(updates).leaves, grads), OptaxState(steps, inner)

    def descends(self) -> bool | None:
        """Whether this flips a gradient into a step, or `None` if it cannot run on a scalar."""
        try:
            with jax.ensure_compile_time_eval():
                one = jnp.ones(())
                return math.copysign(1, self.tx.update(one, self.tx.init(one), one)[0]) < 0
        except Exception:  # it may need the user's tree, keywords or traced settings
            return None


def _tree(leaves: Leaves, flat: FlatTree) -> Any:
    return flat.build({path: widen(leaf) for path, leaf in leaves.items()})


def _narrow_extras(context: Context, paths: Leaves) -> dict[str, Any]:
    """Show a line search only its own leaves, and its function the whole tree."""
    flat, extras = context.flat, dict(context.extras)
    if "grad" in extras:
        extras["grad"] = _tree(only(FlatTree.of(extras["grad"]).leaves, paths), flat)
    if "value_fn" in extras:

        @functools.wraps(extras["value_fn"])
        def value_fn(part: Any, **kwargs: Any) -> Any:
            whole = flat.build(flat.leaves | only(FlatTree.of(part).leaves, paths))
            return context.extras["value_fn"](whole, **kwargs)

        extras["value_fn"] = value_fn
    return extras


def _is_slot(flat: FlatTree, node: Any) -> bool:
    """Tell a part of an optax state that is shaped like the parameters."""
    shape: Any = jax.tree.structure(node, lambda x: x is None or isinstance(x, optax.MaskedNode))
    return shape == flat.structure


def _by_path(slot: Any, flat: FlatTree) -> dict[str, Any]:
    return dict(zip(flat.leaves, flat.structure.flatten_up_to(slot), strict=True))


def _slot_leaves(state: Any, flat: FlatTree) -> Leaves:
    is_slot = functools.partial(_is_slot, flat)
    slots = [_by_path(slot, flat) for slot in jax.tree.leaves(state, is_slot) if is_slot(slot)]
    return {path: leaf for slot in slots for path, leaf in slot.items() if is_float(leaf)}


def _keep_idle_slots(new: Any, old: Any, grads: Leaves, context: Context) -> Any:
    """Restore the slots of the leaves that had no gradient."""
    flat, is_slot = context.flat, functools.partial(_is_slot, context.flat)

    def keep(old: Any, new: Any) -> Any:
        if not is_slot(old):
            return new
        before, after = _by_path(old, flat), _by_path(new, flat)
        for path, active in context.active_leaves.items():
            choose = functools.partial(jnp.where, active)
            after[path] = jax.tree.map(choose, after[path], before[path])
        return flat.build(before | only(after, grads))

    return jax.tree.map(keep, old, new, is_leaf=is_slot)


def _scale_reported_rates(new: Any, old: Any, lr_scale: Any) -> Any:
    """A gradxform optimizer inside an optax wrapper does not hear of `lr_scale`."""

    def scale(new: Any, old: Any) -> Any:
        if not is_optimizer_state(new):
            return new
        factor = jnp.where(new.count == old.count, 1, lr_scale).astype(jnp.float32)
        return new._replace(last_learning_rate=factor * new.last_learning_rate)

    return jax.tree.map(scale, new, old, is_leaf=is_optimizer_state)
