"""Running an optax transformation as a stage."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradxform.engine.context import Context, Gate
from gradxform.engine.foreign import HalfOptaxState, OptaxState
from gradxform.engine.order import OPTAX
from gradxform.engine.plan import Plan
from gradxform.engine.rule import Role
from gradxform.engine.stage import Held, Stage
from gradxform.engine.state import is_optimizer_state
from gradxform.interop.trial import Trial
from gradxform.numerics.dtypes import is_float, widen
from gradxform.numerics.sharding import (
    explicit_sharding,
    full_like,
    is_on_host,
    sharded_like,
    with_auto_axis,
)
from gradxform.numerics.xla import run_if
from gradxform.storage.formats import Stored
from gradxform.storage.policy import Storage
from gradxform.trees.boxes import rename_axes, restore_names
from gradxform.trees.checks import check_state_type
from gradxform.trees.paths import FlatTree, Leaves, find, map_nodes, only
from gradxform.trees.settings import holds_functions

CANNOT_DELAY = (
    "An optax transformation counts one step for all leaves, so those of `freeze(until=...)` "
    "would not start afresh. Use a gradxform optimizer for them."
)
CANNOT_COMPRESS = (
    "`compress` cannot store the state of an optax transformation. Compress only the gradxform "
    "part, as in `gx.chain(optax.ema(0.9), gx.compress(gx.adam(), bits=8))`."
)
_CANNOT_SKIP_ON_HOST = (
    "A step inside an optax transformation cannot be skipped while its slots are on the host. Put "
    "`offload` around the whole optimizer, or join the parts with `gx.chain`."
)


class OptaxStage(Stage):
    """An optax transformation. It sees the user's tree in at least float32, with `None` holes."""

    tx: Any
    trial: Trial
    storage: Storage
    holds_gradients = True  # it may be `optax.MultiSteps`

    @classmethod
    def of(cls, tx: Any) -> "OptaxStage":
        return cls(optax.with_extra_args_support(tx), Trial(tx), Storage())

    def roles(self, plan: Plan) -> Iterator[tuple[Role, str, Collection[str]]]:
        for path, roles in self.trial.roles(plan).items():
            yield from ((role, OPTAX, [path]) for role in roles)

    def held(self, plan: Plan, state: Any) -> Iterator[Held]:
        inner = restore_names(state.inner, plan.flat)
        for keys, slot in jax.tree.leaves_with_path(inner, plan.flat.is_like):
            name = jax.tree_util.keystr(keys[-1:], simple=True)
            for path, x in only(_slot_leaves(slot, plan.flat), plan.leaves).items():
                is_alike = x.shape == plan.leaves[path].shape
                axes = [axis if is_alike else None for axis in range(x.ndim)]
                yield Held(path, name, Stored(x), axes, self.storage)

    def calls(self, state: Any) -> jax.Array:
        check_state_type(state, OptaxState._fields)
        return state.steps

    def steps(self, state: Any) -> jax.Array:
        return _real_steps(self.calls(state), state.inner)

    def init(self, plan: Plan) -> OptaxState:
        flat = plan.flat
        state = self.tx.init(_tree(plan.params, flat))
        if jax.tree.leaves(state) and any(leaf.first_step for leaf in plan.leaves.values()):
            raise TypeError(CANNOT_DELAY)
        if self.storage.bits < 32 and any(map(jnp.ndim, _slot_leaves(state, flat).values())):
            raise TypeError(CANNOT_COMPRESS)
        kind = HalfOptaxState if plan.half else OptaxState
        return kind(plan.zero(), self.place(state, plan))

    def place(self, state: Any, plan: Plan) -> Any:
        """Shard a new state like the parameters, as a jitted `init` of optax's does not."""
        params, flat = plan.params, plan.flat

        def place_leaf(path: str, x: Any) -> Any:
            if not is_float(x) or is_on_host(x):
                return x
            is_like = path in params and params[path].shape == x.shape and not explicit_sharding(x)
            x = full_like(params[path], x) if is_like else x
            return self.storage.send(self.storage.split(x))

        def place_slot(slot: Any) -> Any:
            leaves = {path: place_leaf(path, x) for path, x in _by_path(slot, flat).items()}
            return rename_axes(flat.build(leaves), lambda p, n: self.storage.names(leaves[p], n))

        def place_scalar(x: Any) -> Any:
            is_scalar = isinstance(x, jax.Array) and not x.ndim
            is_number = is_scalar and jnp.issubdtype(x.dtype, jnp.number)
            return full_like(plan.zero(), x) if is_number else x

        state = jax.tree.map(place_scalar, state)  # a count off the mesh makes the step trace twice
        return map_nodes(place_slot, flat.is_like, state)

    def update(
        self, plan: Plan, grads: Leaves, state: Any, context: Context
    ) -> tuple[Leaves, OptaxState]:
        context.runner.needs_whole(grads, "an optax transformation")
        count, flat = self.calls(state), plan.flat
        # optax maps over slots and gradients together, so their boxes must have the same names.
        old = restore_names(state.inner, flat) if self.storage.axis else state.inner
        old = _map_slots(self.storage.fetch, old, flat)
        slots = _slot_leaves(old, flat)
        # A leaf with no gradient takes part if `optax.MultiSteps` holds an earlier one for it.
        held = _slot_leaves([x.acc_grads for x in find(old, optax.MultiStepsState)], flat)
        gate = context.gate.or_held(held, grads)
        grads = {p: jnp.zeros_like(x) for p, x in held.items() if p not in grads} | grads
        own = None if context.params is None else only(context.params, plan.leaves)
        has_holes = flat.leaves.keys() != grads.keys()
        # optax needs a gradient for every leaf that it has slots for.
        known = slots if own is None else own
        filled = grads | {p: jnp.zeros_like(x) for p, x in known.items() if p not in grads}
        params = None if own is None else _tree(_beside(own, slots), flat)
        extras = _narrow_extras(context, filled, flat) if has_holes else context.extras

        def step(carry: tuple[Any, Any]) -> tuple[Any, Any]:
            def update(carry: tuple[Any, Any], params: Any, extras: Any) -> Any:
                return self.tx.update(*carry, params, **extras)

            # A line search's function holds arrays whose types name the explicit axis.
            axis = None if holds_functions(dict(extras)) else self.storage.axis
            return with_auto_axis(update, axis, like=carry)(carry, params, extras)

        carry = _tree(_beside(filled, slots), flat), old
        if gate.call is None or not jax.tree.leaves(old):
            updates, inner = step(carry)
        elif any(map(is_on_host, slots.values())):
            raise TypeError(_CANNOT_SKIP_ON_HOST)
        else:
            updates, inner = run_if(gate.call, step, carry)
        if has_holes or gate.present:
            inner = _keep_idle_slots(inner, old, grads, gate, flat)
        if context.lr_scale.is_given:
            inner = _scale_reported_rates(inner, old, context.lr_scale.factor)
        updates = only(FlatTree.of(updates).leaves, grads)
        for path in updates:
            if (takes_part := gate.leaf(path)) is not None:
                updates[path] = jnp.where(takes_part, updates[path], 0)
        steps = context.gate.commit(optax.safe_increment(count), count)
        inner = _map_slots(lambda x: self.storage.send(self.storage.share(x)), inner, flat)
        if self.storage.axis:
            inner = jax.tree.unflatten(jax.tree.structure(state.inner), jax.tree.leaves(inner))
        return updates, state._replace(steps=steps, inner=inner)


def _real_steps(calls: jax.Array, state: Any) -> jax.Array:
    """`calls`, less those that a wrapper around all leaves accumulated or skipped."""
    some_leaves = optax.MaskedState, optax.PartitionState
    for node in find(state, (optax.MultiStepsState, optax.ApplyIfFiniteState, *some_leaves)):
        if isinstance(node, optax.MultiStepsState):
            return _real_steps(node.gradient_step, node.inner_opt_state)
        if isinstance(node, optax.ApplyIfFiniteState):
            return _real_steps(calls - node.total_notfinite, node.inner_state)
    return calls


def _beside(leaves: Leaves, slots: Leaves) -> Leaves:
    """Gradients or parameters sharded like their slots, where an explicit mesh splits those."""
    split = {p: x for p, x in slots.items() if p in leaves and explicit_sharding(x)}
    return leaves | {
        p: sharded_like(leaves[p], x) for p, x in split.items() if x.shape == leaves[p].shape
    }


def _map_slots(function: Any, state: Any, flat: FlatTree) -> Any:
    return map_nodes(functools.partial(map_nodes, function, is_float), flat.is_like, state)


def _tree(leaves: Leaves, flat: FlatTree) -> Any:
    return flat.build({path: widen(leaf) for path, leaf in leaves.items()})


def _narrow_extras(context: Context, paths: Leaves, flat: FlatTree) -> dict[str, Any]:
    """Restrict a line search's `grad` and `value_fn` to the leaves that this stage trains."""
    extras = dict(context.extras)
    if "grad" in extras:
        extras["grad"] = _tree(only(FlatTree.of(extras["grad"]).leaves, paths), flat)
    if "value_fn" in extras:

        @functools.wraps(extras["value_fn"])
        def value_fn(part: Any, **kwargs: Any) -> Any:
            whole = flat.build(flat.leaves | only(FlatTree.of(part).leaves, paths))
            return context.extras["value_fn"](whole, **kwargs)

        extras["value_fn"] = value_fn
    return extras


def _by_path(slot: Any, flat: FlatTree) -> dict[str, Any]:
    return dict(zip(flat.leaves, flat.structure.flatten_up_to(slot), strict=True))


def _slot_leaves(state: Any, flat: FlatTree) -> Leaves:
    """For each leaf, its array in the last part of `state` that is shaped like the parameters."""
    slots = [_by_path(x, flat) for x in jax.tree.leaves(state, flat.is_like) if flat.is_like(x)]
    return {path: leaf for slot in slots for path, leaf in slot.items() if is_float(leaf)}


def _keep_idle_slots(new: Any, old: Any, grads: Leaves, gate: Gate, flat: FlatTree) -> Any:
    """Restore the slots of the leaves that had no gradient."""

    def keep(new: Any, old: Any) -> Any:
        before, after = _by_path(old, flat), _by_path(new, flat)
        for path, active in gate.present.items():
            choose = functools.partial(jnp.where, active)
            after[path] = jax.tree.map(choose, after[path], before[path])
        return flat.build(before | only(after, grads))

    return map_nodes(keep, flat.is_like, new, old)


def _scale_reported_rates(new: Any, old: Any, lr_scale: Any) -> Any:
    """Correct the rates in `metrics`: optax's wrappers hide `lr_scale` from what they hold."""

    def scale(new: Any, old: Any) -> Any:
        factor = jnp.where(new.count == old.count, 1, lr_scale).astype(jnp.float32)
        return new._replace(last_learning_rate=factor * new.last_learning_rate)

    return map_nodes(scale, is_optimizer_state, new, old)
