"""What the order of stages means for each leaf: whether it gets a step, and whether it is sound."""

from collections.abc import Iterable

from gradxform.engine.rule import Role

Route = tuple[tuple[Role, str], ...]  # the roles that a leaf's gradient meets, with their names

_FLIPS = {"learning_rate", "negation"}
_MAY_FLIP = {*_FLIPS, "unknown"}


def stepped(found: dict[str, Route]) -> set[str]:
    """The leaves whose result is a step, or may be one, and no longer a gradient."""
    return {path for path, route in found.items() if count(route, *_MAY_FLIP) or _ascends(route)}


def _ascends(route: Route) -> bool:
    """A direction times a positive rate is a step uphill, as reinforcement learning takes."""
    roles = [role for role, _ in route]
    return "direction" in roles and "scale" in roles[roles.index("direction") :]


def count(route: Route, *roles: str) -> int:
    return sum(role in roles for role, _ in route)


def check_order(found: Iterable[Route], *, is_probed: bool = True) -> None:
    """Refuse an order that would climb the loss or grow the weights.

    Until optax's stages have been probed, any of them may turn out to restore the sign.
    """
    for route in set(found):
        for index, (role, name) in enumerate(route):
            before, after = route[:index], route[index + 1 :]
            is_step = count(before, "learning_rate") or not count(after, *_MAY_FLIP)
            if role == "penalty" and count(before, *_FLIPS) % 2 and is_step:
                raise ValueError(
                    f"{name} comes after a learning rate, where it would grow the weights. Put it "
                    "before the optimizer for a penalty on the loss, `chain(weight_decay(rate), "
                    "adam(lr))`, or just before the learning rate to decouple it as AdamW does, "
                    "`chain(scale_by_adam(), weight_decay(rate), scale_by_learning_rate(lr))`."
                )
        rates = [name for role, name in route if role == "learning_rate"]
        is_known = is_probed or not count(route, "unknown")
        if len(rates) > 1 and count(route, *_FLIPS) % 2 == 0 and is_known:
            raise ValueError(
                f"{rates[-1]} comes after another learning rate. Each flips the sign, so the run "
                "would climb the loss. To scale a step, use `optax.scale` with a positive "
                "factor, or `flip_sign=False`. To climb on purpose, use `optax.scale(-1)`."
            )
