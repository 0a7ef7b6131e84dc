"""Where a user's pytrees enter the engine, and where updates leave it."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.engine.chain import Chain
from gradxform.engine.freezing import Trained
from gradxform.engine.order import check_order, routes, stepped
from gradxform.engine.stage import Context, Stage, find, only, walk
from gradxform.engine.state import State
from gradxform.numerics import random, rows
from gradxform.numerics.dtypes import is_half
from gradxform.numerics.sharding import gathered, sharded_like
from gradxform.storage.policy import Storage
from gradxform.storage.rounding import representable_update
from gradxform.trees.arrays import all_jax_arrays, as_arrays
from gradxform.trees.checks import check_gradients, float_leaves
from gradxform.trees.paths import FlatTree, Leaves, PyTree, describe, is_hole
from gradxform.trees.rows import Rows


def init(stage: Stage, params: PyTree) -> Any:
    """The first state of `stage` for any tree of parameters."""
    flat = FlatTree.of(as_arrays(params))
    if any(find(stage, Chain)):
        check_order(routes(stage, flat).values())
    trained = Trained.of(stage, flat)
    with jax.numpy_dtype_promotion("standard"):
        state = stage.init(trained.leaves, flat)
    trained.check_state(stage, flat, state)
    return state


def with_any_leaves(run: Callable[..., Any], grads: PyTree, state: Any, params: PyTree) -> Any:
    """`run(grads, state, params)`, on trees that may hold more than JAX arrays."""
    if all_jax_arrays((grads, params)):
        return run(grads, state, params)
    grads, flat = as_arrays(grads), FlatTree.of(params)
    has_gradient = {path for path, grad in FlatTree.of(grads).leaves.items() if grad is not None}
    # A Python number with no gradient may be a setting, as in Equinox, so it must stay a number.
    idle = {
        path: type(leaf)(0)
        for path, leaf in flat.leaves.items()
        if type(leaf) in (int, float) and path not in has_gradient
    }
    arrays = {path: as_arrays(leaf) for path, leaf in flat.leaves.items() if path not in idle}
    updates, state = run(grads, state, flat.build(arrays))
    return (flat.build(FlatTree.of(updates).leaves | idle) if idle else updates), state


def update(
    stage: Stage, lr_scale: Any, extras: Mapping, grads: PyTree, state: Any, params: PyTree
) -> tuple[PyTree, Any]:
    """One update of trees of arrays."""
    if any(find(params, State)) and not any(find(state, State)):
        raise TypeError(
            "`params` holds optimizer state. The order is `update(grads, state, params)`."
        )
    given = FlatTree.of(as_arrays(grads))
    flat = given if params is None else FlatTree.of(as_arrays(params))
    sparse = {path: x for path, x in given.leaves.items() if isinstance(x, Rows)}
    if sparse and params is None:
        raise ValueError("`Rows` need their table: call `update(grads, state, params)`.")
    check_gradients(given, flat, "gradient")
    trained, floats = Trained.of(stage, flat), only(float_leaves(given), float_leaves(flat))
    sharded = only(_sharded_leaves(stage, flat), flat.leaves.keys() - sparse)

    with jax.numpy_dtype_promotion("standard"):
        # Stages see only what a replica works on: its share of a leaf, or a table's batch of rows.
        grads, own, indices = only(floats, trained.leaves), dict(trained.leaves), {}
        for leaves in grads, own:
            leaves |= {path: sharded[path].share(leaves[path]) for path in only(sharded, leaves)}
        for path, x in only(sparse, grads).items():
            indices[path], grads[path] = rows.merged(x.indices, x.values, len(own[path]))
            own[path] = rows.take(own[path], indices[path])

        context = Context(flat, None if params is None else own, lr_scale, extras=extras)
        context = context.replace(delays=trained.first_call, rows=indices)
        updates, new_state = stage.update(trained.thawed(grads, stage, state), state, context)
        updates = _round(stage, state, trained.thawed(updates, stage, state), grads, context)

        def whole(path: str, param: jax.Array) -> Any:
            dtype = jnp.promote_types(param.dtype, floats.get(path, param).dtype)
            if path in sparse:  # a frozen table gets no rows, since dense zeros would cost a pass
                values = updates.get(path, sparse[path].values[:0])
                return Rows(indices.get(path, ()), values.astype(dtype))
            step = (updates[path] if path in updates else jnp.zeros_like(param)).astype(dtype)
            step = gathered(step, sharded[path].axis) if path in sharded else step
            return sharded_like(step, param)

        result = {path: whole(path, x) for path, x in flat.leaves.items() if not is_hole(x)}
    return flat.build(result), new_state


def _sharded_leaves(stage: Stage, flat: FlatTree) -> dict[str, Any]:
    """The storage policy of each leaf that is under `shard_state`."""
    found: dict[str, Storage] = {}
    for part in walk(stage, flat):
        own = [value for value in vars(part.stage).values() if not any(find(value, Stage))]
        for storage in find(own, Storage):
            found |= dict.fromkeys(part.paths if storage.axis else (), storage)
    return found


def _round(stage: Stage, state: Any, updates: Leaves, grads: Leaves, context: Context) -> Leaves:
    """Make the updates that are final steps into ones that half precision cannot lose."""
    params = context.params
    half = {path for path, x in (grads if params is None else params).items() if is_half(x)}
    if not half and context.lr_scale is None:
        return updates
    steps = stepped(routes(stage, context.flat))
    if context.lr_scale is not None and updates and not steps:
        raise ValueError(
            "`lr_scale` reached a transform with no learning rate, which cannot tell whether "
            "another will apply it. Join the transforms with `gx.chain`, not `optax.chain`."
        )
    if not (paths := sorted(half & steps & updates.keys())):
        return updates
    if params is None:
        raise ValueError(
            f"The gradient of {describe(paths[0])} is {grads[paths[0]].dtype}. Small steps vanish "
            "in half precision unless they are rounded against the parameters, so pass those too: "
            "`update(grads, state, params)`."
        )
    seed = random.step_seed(stage.calls(state))
    return updates | {
        p: representable_update(updates[p], params[p], grads.get(p), seed, random.name_seed(p))
        for p in paths
    }
