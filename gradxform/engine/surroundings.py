"""The optax wrappers around a call, and the uses inside them that would silently go wrong.

Nothing in optax's interface tells a transformation what happens to its result. `surroundings` is
the one place that looks at optax's internals, and `tests/test_orders.py` fails if they change.
"""

import inspect
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from gradxform.engine.foreign import Foreign
from gradxform.engine.order import check_order, routes, stepped
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.stage import Stage, find
from gradxform.engine.state import State, is_optimizer_state
from gradxform.numerics.dtypes import is_float, is_half
from gradxform.trees.paths import FlatTree, describe

# The wrappers that return what they hold gives them, or zeros.
_TRANSPARENT = {
    *("chain", "named_chain", "with_extra_args_support", "masked", "partition", "MultiSteps"),
    *("apply_if_finite", "conditionally_mask", "conditionally_transform", "inject_hyperparams"),
    "flatten",
}

Neighbour = tuple[Any, Any]  # an update function in an optax chain, and its state


class Surroundings(NamedTuple):
    wrappers: tuple[str, ...] = ()  # their names, from the inside out
    before: tuple[Neighbour, ...] = ()
    after: tuple[Neighbour, ...] = ()

    @property
    def altering(self) -> list[str]:
        """The wrappers that may change an update after gradxform returns it."""
        return ["chain"] * bool(self.after) + [w for w in self.wrappers if w not in _TRANSPARENT]


def surroundings() -> Surroundings:
    """Read the call stack, as far up as any gradxform transform that holds these wrappers."""
    wrappers, before, after = [], [], []  # type: list[str], list[Any], list[Any]
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module in ("gradxform.engine.foreign", "gradxform.engine.probe"):
            break
        owner, _, function = frame.f_code.co_qualname.partition(".")
        if not module.startswith("optax.") or not function or module.endswith("_test"):
            continue
        wrappers.append(owner)
        if owner in ("chain", "named_chain") and function.endswith("update_fn"):
            names = frame.f_locals
            if owner == "chain":
                members = list(zip(names["update_fns"], names["state"], strict=True))
            else:
                members = [(tx.update, names["state"][key]) for key, tx in names["transforms"]]
            position = len(names["new_state"])
            before, after = members[:position] + before, after + members[position + 1 :]
    return Surroundings(tuple(wrappers), tuple(before), tuple(after))


def check_place(stage: Stage, around: Surroundings, flat: FlatTree, has_lr_scale: bool) -> None:
    """Refuse a place among optax's wrappers where `stage` would give a wrong result."""
    own = routes([stage], flat)
    if own and (around.before or around.after):
        before, after = ([_as_stage(*member) for member in side] for side in around[1:])
        check_order({p: r for p, r in routes([*before, stage, *after], flat).items() if p in own})
    if not around.altering:
        return
    wrapper, roles = f"`optax.{around.altering[0]}`", {role for r in own.values() for role, _ in r}
    fix = "Join the transforms with `gx.chain`, or put `gx.chain(...)` around the whole."
    if has_lr_scale and around.after and stepped(own) and "learning_rate" not in roles:
        raise ValueError(f"In {wrapper}, `lr_scale` might apply more than once. {fix}")
    if "weights" in roles:
        raise ValueError(
            f"{wrapper} may change the step that an average of the weights has followed. Put "
            "`average` or `schedule_free` around the whole optimizer."
        )
    # A direction such as `scale_by_adam` is safe if a gradxform learning rate follows and rounds.
    is_direction = any(any(pipeline.columns()) for pipeline in find(stage, Pipeline))
    later = find([state for _, state in around.after], State)
    is_unrounded = is_direction and not any(map(is_optimizer_state, later))
    for path, leaf in flat.leaves.items():
        if (
            is_float(leaf)
            and is_half(leaf)
            and (is_unrounded or stepped({path: own.get(path, ())}))
        ):
            raise ValueError(
                f"{describe(path).capitalize()} is {leaf.dtype}, where small steps vanish unless "
                f"gradxform rounds them last, but {wrapper} changes them afterwards. {fix} For "
                "`optax.lookahead`, keep the parameters in float32."
            )


def _as_stage(update: Any, state: Any) -> Stage:
    """A neighbour's stage. The stack does not show its `init`, so a tiny state stands in."""
    if isinstance(stage := getattr(update, "stage", None), Stage):
        return stage

    def tiny(x: Any) -> Any:
        return np.zeros((1,) * np.ndim(x), x.dtype)

    def init(_: Any) -> Any:
        return jax.tree.map(tiny, state)

    return Foreign.of(optax.GradientTransformationExtraArgs(init, update))
