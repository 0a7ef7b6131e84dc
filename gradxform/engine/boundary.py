"""Where a user's pytrees enter the engine, and where updates leave it."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradxform.engine.foreign import Foreign
from gradxform.engine.stage import Context, Stage, find, only
from gradxform.engine.state import State, optimizer_states
from gradxform.numerics import random
from gradxform.numerics.dtypes import is_array, is_half, widen
from gradxform.numerics.rounding import representable_update
from gradxform.trees.checks import check_gradients, float_leaves
from gradxform.trees.paths import FlatTree, Leaves, PyTree, describe


def init(stage: Stage, params: PyTree) -> Any:
    """The first state of `stage` for any tree of parameters."""
    flat = FlatTree.of(jax.tree.map(_as_array, params))
    with jax.numpy_dtype_promotion("standard"):
        return stage.init(_without(float_leaves(flat), stage.frozen(flat)), flat)


def update(
    stage: Stage, grads: PyTree, state: Any, params: PyTree, lr_scale: Any, extras: dict[str, Any]
) -> tuple[PyTree, Any]:
    """One update of any tree: compiled as a whole unless it holds an optax transformation.

    Those run as they are, since they may take functions as keywords or be made anew at each step.
    """
    if any(find(stage, Foreign)):
        run = _update
    else:
        run, extras = _jitted_update, only(extras, {"weight"})
    if run is _jitted_update and _all_jax_arrays((grads, params)):
        return run(stage, grads, state, params, lr_scale, extras)

    grads, flat = jax.tree.map(_as_array, grads), FlatTree.of(params)
    has_gradient = {path for path, grad in FlatTree.of(grads).leaves.items() if grad is not None}
    # A Python number with no gradient may be a setting, as in Equinox, so it must stay a number.
    idle = {
        path: type(leaf)(0)
        for path, leaf in flat.leaves.items()
        if type(leaf) in (int, float) and path not in has_gradient
    }
    arrays = {path: _as_array(leaf) for path, leaf in flat.leaves.items() if path not in idle}
    updates, state = run(stage, grads, state, flat.build(arrays), lr_scale, extras)
    return (flat.build(FlatTree.of(updates).leaves | idle) if idle else updates), state


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Add `updates` to `params`, keeping each parameter's dtype.

    This gives what `optax.apply_updates` gives, in one compiled call. It also checks shapes, and
    leaves a parameter whose update is `None` as it is.

    >>> gx.apply_updates({"w": jnp.ones(2)}, {"w": jnp.array([0.5, -0.5])})
    {'w': Array([1.5, 0.5], dtype=float32)}
    """
    if _all_jax_arrays((params, updates)):
        return _apply_updates(params, updates)
    flat = FlatTree.of(params)
    new = FlatTree.of(_apply_updates(*jax.tree.map(_as_array, (params, updates)))).leaves
    moved = {path for path, x in FlatTree.of(updates).leaves.items() if is_array(x) or x}
    return flat.build(flat.leaves | {p: new[p] for p in moved if new.get(p) is not None})


@jax.jit
def _apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    flat, changes = FlatTree.of(params), FlatTree.of(jax.tree.map(_as_array, updates))
    check_gradients(changes, flat, "update")
    steps = {p: x for p, x in changes.leaves.items() if x is not None}
    with jax.numpy_dtype_promotion("standard"):
        moved = optax.apply_updates({path: flat.leaves[path] for path in steps}, steps)
    return flat.build(flat.leaves | moved)


def _update(
    stage: Stage, grads: PyTree, state: Any, params: PyTree, lr_scale: Any, extras: Mapping
) -> tuple[PyTree, Any]:
    if any(find(params, State)) and not any(find(state, State)):
        raise TypeError(
            "`params` holds optimizer state. The order is `update(grads, state, params)`."
        )
    grads, params = jax.tree.map(_as_array, (grads, params))
    given = FlatTree.of(grads)
    flat = given if params is None else FlatTree.of(params)
    check_gradients(given, flat, "gradient")
    float_params, frozen = float_leaves(flat), stage.frozen(flat)
    floats, trained = only(float_leaves(given), float_params), _without(float_params, frozen)
    context = Context(flat, None if params is None else trained, lr_scale, extras)

    with jax.numpy_dtype_promotion("standard"):
        updates, state = stage.update(only(floats, trained), state, context)
        updates = _without(updates, frozen)
        if lr_scale is not None:
            updates = _scale(updates, lr_scale, stage, state)
        updates = _round(updates, context.params, floats, state)
        for path, leaf in flat.leaves.items():
            if leaf is not None:
                step = updates[path] if path in updates else jnp.zeros_like(leaf)
                updates[path] = step.astype(
                    jnp.promote_types(leaf.dtype, floats.get(path, leaf).dtype)
                )
    return flat.build(updates), state


_jitted_update = jax.jit(_update)


def _without(leaves: Leaves, paths: set[str]) -> Leaves:
    return only(leaves, leaves.keys() - paths)


def _scale(updates: Leaves, lr_scale: Any, stage: Stage, state: Any) -> Leaves:
    if not optimizer_states(state) and all(f.descends() is False for f in find(stage, Foreign)):
        raise ValueError(
            "`lr_scale` reached a transform with no learning rate, which cannot tell whether "
            "another will apply it. Join the transforms with `gx.chain`, not `optax.chain`."
        )
    return {path: widen(update) * lr_scale for path, update in updates.items()}


def _round(updates: Leaves, params: Leaves | None, grads: Leaves, state: Any) -> Leaves:
    """If these updates are the final step, make them ones that half precision cannot lose."""
    half = [path for path, x in (grads if params is None else params).items() if is_half(x)]
    if not half or not (optimizers := optimizer_states(state)):
        return updates
    if params is None:
        raise ValueError(
            f"The gradient of {describe(half[0])} is {grads[half[0]].dtype}. Small steps vanish in "
            "half precision unless they are rounded against the parameters, so pass those too: "
            "`update(grads, state, params)`."
        )
    seed = random.step_seed(functools.reduce(jnp.maximum, [found.count for found in optimizers]))
    return updates | {
        path: representable_update(updates[path], params[path], seed, random.name_seed(path))
        for path in half
        if path in updates
    }


def _all_jax_arrays(tree: PyTree) -> bool:
    """The common case, which needs no conversion before `jit`."""
    return all(issubclass(kind, jax.Array) for kind in set(map(type, jax.tree.leaves(tree))))


def _as_array(leaf: Any) -> jax.Array | None:
    """An array of numbers as a JAX array. Functions, flags, keys and float0 become `None`."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError("To work on shapes alone, use `jax.eval_shape(tx.init, params)`.")
    if is_array(leaf):
        numeric = jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == jnp.bool_
        return jnp.asarray(leaf) if numeric else None
    return jnp.asarray(leaf) if type(leaf) in (int, float, complex) else None
