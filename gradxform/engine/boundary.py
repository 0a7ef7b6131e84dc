"""Where a user's pytrees enter the engine, and where updates leave it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp

from gradxform.engine.chain import Chain
from gradxform.engine.context import Context, Gate, LrScale
from gradxform.engine.foreign import OptaxState
from gradxform.engine.order import check_order, count, stepped
from gradxform.engine.plan import Plan
from gradxform.engine.runner import Runner
from gradxform.engine.stage import Stage
from gradxform.engine.state import State, is_for_half
from gradxform.numerics import random, rows
from gradxform.numerics.sharding import gathered, sharded_like
from gradxform.numerics.windows import RowWindow, Window
from gradxform.storage.policy import Storage
from gradxform.storage.rounding import representable_update
from gradxform.trees.arrays import all_jax_arrays, as_arrays
from gradxform.trees.checks import check_gradients, float_leaves
from gradxform.trees.paths import FlatTree, PyTree, describe, find, is_hole, map_nodes, only
from gradxform.trees.rows import Rows

NEEDS_PARAMS = (
    "Small steps vanish in half precision unless they are rounded against the parameters, so pass "
    "those too: `update(grads, state, params)`. If you keep a float32 copy of the parameters, give "
    "that copy to `init` and `update`."
)


def init(stage: Stage, params: PyTree) -> Any:
    """The first state of `stage` for any tree of parameters."""
    plan = Plan.of(stage, FlatTree.of(as_arrays(params)))
    with jax.numpy_dtype_promotion("standard"):
        # An optax transformation by itself has no order to check, and so needs no trial.
        if any(part.units or isinstance(part.stage, Chain) for part, _ in plan.walk()):
            check_order(plan.routes.values())
        return plan.init()


def with_any_leaves(run: Callable[..., Any], grads: PyTree, state: Any, params: PyTree) -> Any:
    """Call `run(grads, state, params)` after converting the trees' leaves to JAX arrays."""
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
    stage: Stage,
    lr_scale: Any,
    extras: Mapping[str, Any],
    grads: PyTree,
    state: Any,
    params: PyTree,
    runner: Runner | None = None,
    unfinished: frozenset[str] = frozenset(),
) -> tuple[PyTree, Any]:
    """One update of trees of arrays. A later transform will round the `unfinished` leaves."""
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
    plan, floats = Plan.of(stage, flat), only(float_leaves(given), float_leaves(flat))
    rounded = plan.rounded - unfinished
    _check_rounding(plan, state, params is not None, unfinished)

    with jax.numpy_dtype_promotion("standard"):
        # Stages see only what a replica works on: a table's batch of rows, or its share of a leaf.
        grads, own, windows = only(floats, plan.leaves), plan.params, {}
        for path, x in only(sparse, grads).items():
            indices, grads[path] = rows.merged(x.indices, x.values, len(own[path]))
            windows[path] = RowWindow(indices, len(own[path]))
            own[path] = windows[path].take(own[path])
        runner, gate = runner or Runner(windows), Gate(started=plan.started(state))
        sharded = only(plan.sharded, grads.keys() - windows)
        for path in only(grads, sharded.keys() | gate.started):
            arrays, scalars = (grads[path], own[path]), (sharded.get(path), gate.started.get(path))
            grads[path], own[path] = runner.run([path], _enter, arrays, None, scalars)[0]

        scale = LrScale(lr_scale, plan)
        context = Context(None if params is None else own, gate, scale, extras, runner)
        updates, new_state = plan.update(grads, state, context)
        updates = scale.apply(updates, context)
        seed = random.step_seed(stage.calls(state)) if rounded else None

        def result(path: str, param: jax.Array) -> Any:
            dtype = jnp.promote_types(param.dtype, floats.get(path, param).dtype)
            if path not in updates:  # a frozen table gets no rows, since zeros would cost a pass
                is_rows = path in sparse
                zeros = jnp.zeros_like(sparse[path].values[:0] if is_rows else param, dtype)
                return Rows((), zeros) if is_rows else sharded_like(zeros, param)
            seeds = (seed, random.name_seed(path)) if path in rounded else None
            like = own[path] if path in windows else param
            arrays = updates[path], own[path], grads.get(path), like
            scalars = (
                None if path in windows else plan.sharded.get(path),
                gate.started.get(path),
                seeds,
            )
            step = runner.run([path], functools.partial(_leave, dtype), arrays, None, scalars)[0]
            return Rows(windows[path].indices, step) if path in windows else step

        results = {path: result(path, x) for path, x in flat.leaves.items() if not is_hole(x)}
    chex.assert_trees_all_equal_shapes_and_dtypes(_own_types(new_state), _own_types(state))
    return flat.build(results), new_state


def _check_rounding(plan: Plan, state: Any, has_params: bool, unfinished: frozenset[str]) -> None:
    """Refuse a call whose half-precision steps could not be rounded."""
    if not has_params and (paths := sorted(plan.rounded - unfinished)):
        dtype = plan.leaves[paths[0]].dtype
        raise ValueError(f"The gradient of {describe(paths[0])} is {dtype}. {NEEDS_PARAMS}")
    if not has_params and is_for_half(state) and stepped(plan.routes) - unfinished:
        raise ValueError(f"`init` was given half-precision parameters. {NEEDS_PARAMS}")
    for path in sorted(plan.half - plan.rounded - unfinished):
        if count(plan.routes[path], "undeclared"):
            raise ValueError(
                f"A rule of your own makes the result for {describe(path)}. If that is a step, it "
                "must be rounded, or small steps vanish in half precision. Return the direction "
                "and end with `gx.scale_by_learning_rate`, or give the rule a `role`: 'scale' if "
                "it returns a step, 'direction' or 'filter' if an optimizer follows."
            )


def _enter(window: Window | None, arrays: Any, stored: None, scalars: Any) -> tuple[Any, None]:
    """A replica's share of a gradient and its parameter. A leaf yet to start has zero gradient."""
    (grad, param), (storage, started) = arrays, scalars
    grad = grad if started is None else jnp.where(started, grad, 0)
    return jax.tree.map((storage or Storage()).share, (grad, param)), None


def _leave(
    dtype: Any, window: Window | None, arrays: Any, stored: None, scalars: Any
) -> tuple[jax.Array, None]:
    """A leaf's final update, sharded like `whole`. It is rounded if `seeds` are given."""
    (update, param, grad, whole), (storage, started, seeds) = arrays, scalars
    update = update if started is None else jnp.where(started, update, 0)
    if seeds is not None:
        update = representable_update(update, param, grad, *seeds, window)
    update = update.astype(dtype)
    update = sharded_like(update if storage is None else gathered(update, storage.axis), whole)
    chex.assert_equal_shape([update, whole])
    chex.assert_type(update, dtype)
    return update, None


def _own_types(state: Any) -> list[Any]:
    """The type of each array of a state, except optax's, whose dtypes may change in an update."""
    ours = map_nodes(lambda x: x.steps, lambda node: isinstance(node, OptaxState), state)
    return [jax.typeof(x) for x in jax.tree.leaves(ours)]
