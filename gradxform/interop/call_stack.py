"""The optax wrappers around a call, and the uses inside them that would silently go wrong.

Nothing in optax's interface tells a transformation what happens to its result. `surroundings` is
the one place that looks at optax's internals, and `tests/test_orders.py` fails if they change.
"""

import inspect
import re
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from gradxform.engine.order import Route, check_order, count, stepped
from gradxform.engine.pipeline import Pipeline, only_records
from gradxform.engine.plan import Plan
from gradxform.engine.stage import Stage
from gradxform.engine.state import State, is_optimizer_state
from gradxform.interop.optax_stage import OptaxStage, OptaxState
from gradxform.numerics.dtypes import is_half
from gradxform.trees.arrays import as_arrays
from gradxform.trees.checks import float_leaves
from gradxform.trees.paths import FlatTree, Leaves, PyTree, describe, find

# The wrappers that return what they hold gives them, or zeros.
_TRANSPARENT = {
    *("chain", "named_chain", "with_extra_args_support", "masked", "partition", "MultiSteps"),
    *("apply_if_finite", "conditionally_mask", "conditionally_transform", "inject_hyperparams"),
    "flatten",
}
_WRAPPER_METHOD = re.compile(r"(\w+)\.(?:.*[._])?(init|update)(?:_fn)?\b")
_JOIN = "Join the transforms with `gx.chain`, or put `gx.chain(...)` around the whole."


def routes(stage: Stage, flat: FlatTree) -> dict[str, Route]:
    flat = FlatTree.of(flat.build({p: getattr(x, "values", x) for p, x in flat.leaves.items()}))
    return {path: route for path, route in Plan.of(stage, flat).routes.items() if route}


class Neighbour(NamedTuple):
    """Another member of an optax chain, and the tree that passes along that chain."""

    update: Any
    state: Any
    tree: PyTree

    def routes(self) -> dict[str, Route]:
        return routes(self._stage(), FlatTree.of(as_arrays(self.tree)))

    def untouched(self) -> set[str]:
        flat = FlatTree.of(as_arrays(self.tree))
        if only_records(self._stage()):
            return set(flat.leaves)
        return self._foreign().probe.untouched(flat)

    def _stage(self) -> Stage:
        stage = getattr(self.update, "stage", None)
        return stage if isinstance(stage, Stage) else self._foreign()

    def _foreign(self) -> OptaxStage:
        """The stack does not show the neighbour's `init`, so a tiny state stands in."""

        def tiny(path: Any, x: Any) -> Any:
            # An injected rate of zero would hide what it scales.
            is_setting = jax.tree_util.GetAttrKey("hyperparams") in path and not np.ndim(x)
            value = 0 if not is_setting else 0.5 if isinstance(x, jax.core.Tracer) else x
            return np.full((1,) * np.ndim(x), value, x.dtype)

        def init(_: Any) -> Any:
            return jax.tree.map_with_path(tiny, self.state)

        return OptaxStage.of(optax.GradientTransformationExtraArgs(init, self.update))


class Surroundings(NamedTuple):
    wrappers: tuple[str, ...] = ()  # their names, from the inside out
    before: tuple[Neighbour, ...] = ()
    after: tuple[Neighbour, ...] = ()
    injections: Any = None  # the step count of the `inject_hyperparams` that rebuilt the caller
    widens: bool = False  # `optax.flatten` has joined half-precision leaves to wider ones
    scheduled: tuple[Any, ...] = ()  # what `inject_hyperparams` got from functions that it called
    beside: tuple[Any, ...] = ()  # the groups of `optax.partition` that hold none of ours

    @property
    def matters(self) -> bool:
        """Whether there is anything here for `check_place` to check."""
        return bool(self.before or self.after or self.altering or self.widens or self.beside)

    @property
    def altering(self) -> list[str]:
        """The wrappers that may change an update after gradxform returns it."""
        return [name for name in self.wrappers if name not in _TRANSPARENT]


def surroundings() -> Surroundings:
    """Read the call stack, as far up as any gradxform transform that holds these wrappers."""
    wrappers: list[str] = []
    before: list[Neighbour] = []
    after: list[Neighbour] = []
    scheduled: list[Any] = []
    beside: list[Any] = []
    frame, injections, widens = inspect.currentframe(), None, False
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module in ("gradxform.interop.optax_stage", "gradxform.interop.trial"):
            break
        match = module.startswith("optax.") and _WRAPPER_METHOD.match(frame.f_code.co_qualname)
        if not match:
            continue
        wrappers.append(owner := match[1])
        names = frame.f_locals if match[2] == "update" else {}
        if owner == "inject_hyperparams":
            values = frame.f_locals.get("hparams", {})
            scheduled += [values.get(name) for name in frame.f_locals["sched_hps"]]
        if names and owner == "inject_hyperparams":
            injections = names["state"].count
        elif names and owner == "partition":
            states, groups = names["state"].inner_states, names["transforms"].items()
            beside += [tx for key, tx in groups if not _holds_ours(states[key])]
        elif names and owner == "flatten":
            leaves = float_leaves(FlatTree.of(names["updates"])).values()
            widens |= len({x.dtype for x in leaves}) > 1 and any(map(is_half, leaves))
        elif names and owner in ("chain", "named_chain"):
            if owner == "chain":
                pairs = list(zip(names["update_fns"], names["state"], strict=True))
            else:
                pairs = [(tx.update, names["state"][key]) for key, tx in names["transforms"]]
            members = [Neighbour(*pair, names["updates"]) for pair in pairs]
            position = len(names["new_state"])
            before, after = members[:position] + before, after + members[position + 1 :]
    return Surroundings(
        tuple(wrappers),
        tuple(before),
        tuple(after),
        injections,
        widens,
        tuple(scheduled),
        tuple(beside),
    )


def check_place(stage: Stage, around: Surroundings, flat: FlatTree, has_lr_scale: bool) -> None:
    """Refuse a place among optax's wrappers where `stage` would give a wrong result."""
    own, floats = routes(stage, flat), float_leaves(flat)
    before, after = ([n.routes() for n in side if own] for side in (around.before, around.after))
    whole = {p: sum((found.get(p, ()) for found in (*before, own, *after)), ()) for p in floats}
    check_order(whole[path] for path in own if path in whole)
    if has_lr_scale:
        _check_lr_scale(own, whole, around, flat)
    _check_result_is_final(stage, own, floats, around)


def _check_lr_scale(
    own: dict[str, Route], whole: dict[str, Route], around: Surroundings, flat: FlatTree
) -> None:
    """Each gradxform transform in a chain gets the keyword, and scales all of its leaves."""
    others = [n for n in around.before + around.after if not _holds_ours(n.state)]
    is_shared = len(others) < len(around.before + around.after)
    for path, route in whole.items():
        ours, rates = (count(r, "learning_rate") for r in (own.get(path, ()), route))
        if (rates and not ours) or (is_shared and rates != 1):
            raise ValueError(f"In `optax.chain`, `lr_scale` might not apply exactly once. {_JOIN}")
    # Under a mask, the leaves of optax's own optimizers are out of our reach.
    unreached = [r for n in others for path, r in n.routes().items() if path not in whole]
    unreached += [r for tx in around.beside for r in routes(OptaxStage.of(tx), flat).values()]
    if any(count(route, "learning_rate") for route in unreached):
        raise ValueError(f"`lr_scale` would miss the leaves of an optax optimizer. {_JOIN}")


def _holds_ours(state: Any) -> bool:
    return any(True for _ in find(state, (State, OptaxState)))


def _check_result_is_final(
    stage: Stage, own: dict[str, Route], floats: Leaves, around: Surroundings
) -> None:
    """Nothing may change a step that has been rounded, or that an average has followed."""
    # A direction such as `scale_by_adam` is safe if a gradxform learning rate follows and rounds.
    is_direction = any(any(pipeline.slot_fields()) for pipeline in find(stage, Pipeline))
    later = find([neighbour.state for neighbour in around.after], State)
    steps = floats if is_direction and not any(map(is_optimizer_state, later)) else stepped(own)
    if steps and around.widens:
        raise ValueError(
            "`optax.flatten` hides which leaves are in half precision, where small steps vanish "
            "unless gradxform rounds them. Put `gx.chain(...)` around the whole."
        )
    followed = {path for path in floats if count(own.get(path, ()), "weights")}
    changed = followed | {path for path, x in floats.items() if path in steps and is_half(x)}
    if changed and not around.altering:
        changed -= changed.intersection(*(neighbour.untouched() for neighbour in around.after))
    wrapper = f"`optax.{[*around.altering, 'chain'][0]}`"
    if changed & followed:
        raise ValueError(
            f"{wrapper} may change the step that an average of the weights has followed. Put "
            "`average` or `schedule_free` around the whole optimizer."
        )
    if changed:
        raise ValueError(
            f"The dtype of {describe(min(changed))} is {floats[min(changed)].dtype}, where small "
            f"steps vanish unless gradxform rounds them last, but {wrapper} changes them "
            f"afterwards. {_JOIN} For `optax.lookahead`, keep the parameters in float32."
        )
