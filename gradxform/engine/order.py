"""What the order of stages means for each leaf: whether it gets a step, and whether it is sound."""

import collections
from collections.abc import Iterable

from gradxform.engine.stage import Role, Stage, walk
from gradxform.trees.paths import FlatTree

Route = tuple[tuple[Role, str], ...]  # the roles that a leaf's gradient meets, with their names

_FLIPS = ("learning_rate", "negation")


def routes(stages: Iterable[Stage], flat: FlatTree | None) -> dict[str, Route]:
    """The route of each leaf that meets any role."""
    found: dict[str, Route] = collections.defaultdict(tuple)
    for part in (part for stage in stages for part in walk(stage, flat)):
        for role, name, chosen in part.stage.roles(part.paths, flat):
            for path in chosen:
                found[path] += ((role, name),)
    return dict(found)


def stepped(found: dict[str, Route]) -> set[str]:
    """The leaves whose result is a step, or may be one, and no longer a gradient."""
    return {
        path
        for path, route in found.items()
        if any(role in (*_FLIPS, "unknown") for role, _ in route)
    }


def check_order(found: dict[str, Route]) -> None:
    """Refuse an order that would climb the loss or grow the weights."""
    for route in set(found.values()):
        roles = [role for role, _ in route]
        for index, (role, name) in enumerate(route):
            before, after = set(roles[:index]), set(roles[index + 1 :])
            is_final = "negation" in before and after.isdisjoint({*_FLIPS, "unknown"})
            if role == "penalty" and ("learning_rate" in before or is_final):
                raise ValueError(
                    f"{name} comes after a learning rate, where it would grow the weights. Put it "
                    "before the optimizer for a penalty on the loss, `chain(weight_decay(rate), "
                    "adam(lr))`, or just before the learning rate to decouple it as AdamW does, "
                    "`chain(scale_by_adam(), weight_decay(rate), scale_by_learning_rate(lr))`."
                )
            if role == "learning_rate" and role in before:
                raise ValueError(
                    f"{name} comes after another learning rate. Each flips the sign, so the run "
                    "would climb the loss. To scale a step, use `optax.scale` with a positive "
                    "factor, or `flip_sign=False`. To climb on purpose, use `optax.scale(-1)`."
                )
