"""Refusing the places among optax's wrappers where a transform would give a wrong result."""

from typing import Any

from gradxform.engine import boundary, order
from gradxform.engine.foreign import OptaxState
from gradxform.engine.order import Route, count
from gradxform.engine.plan import Plan
from gradxform.engine.stage import Stage
from gradxform.engine.state import State, is_for_half, is_optimizer_state
from gradxform.interop.call_stack import Neighbour, Surroundings
from gradxform.trees.arrays import all_jax_arrays, as_arrays
from gradxform.trees.checks import float_leaves
from gradxform.trees.paths import FlatTree, PyTree, describe, enclosing, find

_JOIN = "Join the transforms with `gx.chain`, or put `gx.chain(...)` around the whole."
_OPAQUE: Route = (("unknown", order.OPTAX),)


def check_place(
    stage: Stage, around: Surroundings, grads: PyTree, state: Any, params: PyTree, is_scaled: bool
) -> frozenset[str]:
    """Check one call. Return the leaves whose step a later gradxform transform makes and rounds."""
    if not (around.before or around.after or around.altering or around.hides_half):
        return frozenset()
    plan = _plan(stage, grads if params is None else params)
    own = plan.routes
    (before, _), (after, rounded_later) = _follow(around.before, plan), _follow(around.after, plan)
    order.check_order((before[p] + own[p] + after[p] for p in own), is_complete=False)
    without_rate = {path for path in own if not count(own[path], "learning_rate")}
    if is_scaled:
        _check_lr_scale(plan, around, is_early=any(after[path] for path in without_rate))

    changed = {path for path in own if around.altering or after[path]}
    wrapper = f"`optax.{[*around.altering, 'chain'][0]}`"
    if around.is_readable and any(count(own[path], "weights") for path in changed):
        raise ValueError(
            f"{wrapper} may change the step that an average of the weights has followed. Put "
            "`average` or `schedule_free` around the whole optimizer."
        )
    # A direction, such as `scale_by_adam`, becomes a step in a later stage, which must round it.
    unfinished = without_rate & rounded_later
    steps = {p for p in own if count(own[p], *order.MAY_STEP, *order.DIRECTIONS)} - unfinished
    if steps and around.hides_half:
        raise ValueError(
            "`optax.flatten` hides which leaves are in half precision, where small steps vanish "
            "unless gradxform rounds them. Put `gx.chain(...)` around the whole."
        )
    if lost := sorted(steps & changed & plan.half):
        raise ValueError(
            f"The dtype of {describe(lost[0])} is {plan.leaves[lost[0]].dtype}, where small steps "
            f"vanish unless gradxform rounds them last, but {wrapper} may change them afterwards. "
            f"{_JOIN} For `optax.lookahead`, keep the parameters in float32."
        )
    if steps & changed and params is None and is_for_half(state):
        raise ValueError(f"`init` was given half-precision parameters. {boundary.NEEDS_PARAMS}")
    return frozenset(unfinished)


def _plan(stage: Stage, tree: PyTree) -> Plan:
    return Plan.of(stage, FlatTree.of(tree if all_jax_arrays(tree) else as_arrays(tree)))


def _follow(neighbours: tuple[Neighbour, ...], plan: Plan) -> tuple[dict[str, Route], set[str]]:
    """How some neighbours change each leaf of a plan, and the leaves that one of ours rounds."""
    routes, rounded = dict.fromkeys(plan.leaves, Route()), set[str]()
    for neighbour in neighbours:
        if neighbour.maker == "set_to_zero" or not (paths := _reached(neighbour, plan)):
            continue
        found, flat = dict.fromkeys(paths, _OPAQUE), neighbour.flat
        if isinstance(stage := getattr(neighbour.update, "stage", None), Stage):
            known = _plan(stage, flat.build(flat.leaves)).routes  # it omits frozen leaves
            found |= {path: known.get(path, ()) for path in paths if path in flat.leaves}
            rounded |= order.stepped(known)
        elif any(map(is_optimizer_state, find(neighbour.state, State))):
            rounded.update(paths)
        for path, route in found.items():
            routes[path] += tuple(each for each in route if each[0] != "record")
    return routes, rounded


def _reached(neighbour: Neighbour, plan: Plan) -> list[str]:
    return [path for path in plan.leaves if enclosing(path, neighbour.flat.masked) is None]


def _check_lr_scale(plan: Plan, around: Surroundings, is_early: bool) -> None:
    """Each leaf must be scaled once. All gradxform transforms scale, and none of optax's do."""
    neighbours = around.before + around.after
    ours = [x for x in neighbours if any(find(x.state, (State, OptaxState)))]
    if is_early or any(_reached(x, plan) for x in ours):
        raise ValueError(f"In `optax.chain`, `lr_scale` might not apply exactly once. {_JOIN}")
    safe = ours + [x for x in neighbours if x.maker == "set_to_zero"]
    missed = {path for x in neighbours for path in float_leaves(x.flat)}
    missed -= {path for x in safe for path in float_leaves(x.flat)}
    if any(enclosing(path, plan.flat.masked) is not None for path in missed):
        raise ValueError(f"`lr_scale` would miss the leaves of an optax optimizer. {_JOIN}")
