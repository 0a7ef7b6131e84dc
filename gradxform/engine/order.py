"""What the order of stages means for each leaf: whether it gets a step, and whether it is sound."""

from collections.abc import Iterable

from gradxform.engine.rule import Role

Route = tuple[tuple[Role, str], ...]  # the roles that a leaf's gradient meets, with their names

OPTAX = "An optax transformation"  # its name in a route

_FLIPS = {"learning_rate", "negation"}
_MAY_FLIP = {*_FLIPS, "unknown"}
MAY_STEP = {*_MAY_FLIP, "scale", "leaf_rate"}
DIRECTIONS = {"direction", "normalizer", "undeclared"}


def stepped(routes: dict[str, Route]) -> set[str]:
    """The leaves whose result is a step, or may be one, and no longer a gradient."""
    return {path for path, route in routes.items() if count(route, *MAY_STEP)}


def is_step_at(route: Route, index: int) -> bool:
    """Whether a learning rate comes before a place in a route, or else all that may act as one."""
    before, after = route[:index], route[index:]
    is_last = count(before, *MAY_STEP) and not count(after, *MAY_STEP)
    return bool(count(before, "learning_rate") or is_last)


def count(route: Route, *roles: str) -> int:
    return sum(role in roles for role, _ in route)


def check_order(routes: Iterable[Route], *, is_complete: bool = True) -> None:
    """Refuse an order that would climb the loss, grow the weights or have no effect.

    Routes are incomplete if optax's stages have not been tried. Any of those may restore the sign.
    """
    for route in map(_with_ascent, set(routes)):
        is_sure = is_complete or not count(route, "unknown")
        for index, (role, name) in enumerate(route):
            before, after = route[:index], route[index + 1 :]
            is_step = (is_sure and count(before, "learning_rate")) or not count(after, *_MAY_FLIP)
            if role == "penalty" and count(before, *_FLIPS) % 2 and is_step:
                raise ValueError(
                    f"{name} comes after a learning rate, where it would grow the weights. Put it "
                    "before the optimizer for a penalty on the loss, `chain(weight_decay(rate), "
                    "adam(lr))`, or just before the learning rate to decouple it as AdamW does, "
                    "`chain(scale_by_adam(), weight_decay(rate), scale_by_learning_rate(lr))`."
                )
            if role == "leaf_rate" and (normalizer := _next_normalizer(after)):
                raise ValueError(
                    f"The factors of `scale_by_path` would do nothing. {normalizer} follows, and "
                    "its result does not depend on the scale of the gradient. Put them after the "
                    "optimizer: `chain(adam(lr), scale_by_path(...))`."
                )
        rates = [name for role, name in route if role == "learning_rate"]
        if len(rates) > 1 and count(route, *_FLIPS) % 2 == 0 and is_sure:
            raise ValueError(
                f"{rates[-1]} comes after another learning rate. Each flips the sign, so the run "
                "would climb the loss. To scale a step, use `optax.scale` with a positive "
                "factor, or `flip_sign=False`. To climb on purpose, use `optax.scale(-1)`."
            )


def _with_ascent(route: Route) -> Route:
    """Read a negative optax factor before the first direction as ascent, not a learning rate."""
    first = next((i for i, (role, _) in enumerate(route) if role in DIRECTIONS), 0)
    ascent: tuple[Role, str] = "negation", OPTAX
    early = (ascent if each == ("learning_rate", OPTAX) else each for each in route[:first])
    return (*early, *route[first:])


def _next_normalizer(route: Route) -> str | None:
    """The name of a normalizer that a route reaches by way of linear stages alone."""
    others = (each for each in route if each[0] not in ("record", "leaf_rate", "direction"))
    role, name = next(others, (None, None))
    return name if role == "normalizer" else None
