"""Stages in sequence."""

from typing import Any

from gradxform.engine.context import Context
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.plan import Plan
from gradxform.engine.stage import Stage
from gradxform.engine.state import make_state
from gradxform.trees.checks import FRESH_STATE
from gradxform.trees.paths import Leaves


class Chain(Stage):
    """Two or more stages. The state is a tuple of theirs, or that of the only one that has any.

    A pipeline that would keep only a count borrows it from a neighbour. A checkpoint then still
    loads after clipping or noise is put before a wrapper.
    """

    stages: tuple[Stage, ...]

    def init(self, plan: Plan) -> Any:
        return _pack(tuple(part.init() for part in plan.inside if _has_state(part.stage)))

    def children(self, state: Any) -> list[tuple[Stage, Any]]:
        size = sum(map(_has_state, self.stages))
        states = [state] * size if size == 1 or state is None else state
        if type(states) not in (tuple, list) or len(states) != size:
            raise TypeError(f"This chain's state is a tuple of {size}. {FRESH_STATE}")
        remaining = iter(states)
        return [(stage, next(remaining) if _has_state(stage) else None) for stage in self.stages]

    def update(self, plan: Plan, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, Any]:
        states = []
        for part, (stage, old) in zip(plan.inside, self.children(state), strict=True):
            if not _has_state(stage):
                grads, _ = part.update(grads, make_state({"count": self.calls(state)}), context)
                continue
            updates, new = part.update(grads, old, context)
            if any(inside.stage.holds_gradients for inside, _ in part.walk()):
                context = context.replace(gate=context.gate.or_held(updates, grads))
            grads = updates
            states.append(new)
        return grads, _pack(states if type(state) is list else tuple(states))


def _has_state(stage: Stage) -> bool:
    return not (isinstance(stage, Pipeline) and stage.state_fields() == ("count",))


def _pack(states: Any) -> Any:
    return states if len(states) > 1 else states[0]
