"""Stages in sequence."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from gradxform.engine.order import check_order, count, routes
from gradxform.engine.pipeline import Pipeline, only_records
from gradxform.engine.rule import Rule
from gradxform.engine.stage import Context, Stage, find
from gradxform.engine.state import make_state
from gradxform.trees.checks import FRESH_STATE
from gradxform.trees.paths import FlatTree, Leaves


class Chain(Stage):
    """Two or more stages. The state is a tuple of theirs, or that of the only one that has any.

    A pipeline that would keep only a count borrows it from a neighbour. A checkpoint then still
    loads after clipping or noise is put before a wrapper.
    """

    stages: tuple[Stage, ...]

    def init(self, params: Leaves, flat: FlatTree) -> Any:
        return _pack(tuple(stage.init(params, flat) for stage in self.stages if _has_state(stage)))

    def children(self, state: Any) -> list[tuple[Stage, Any]]:
        size = sum(map(_has_state, self.stages))
        states = [state] * size if size == 1 or state is None else state
        if type(states) not in (tuple, list) or len(states) != size:
            raise TypeError(f"This chain's state is a tuple of {size}. {FRESH_STATE}")
        remaining = iter(states)
        return [(stage, next(remaining) if _has_state(stage) else None) for stage in self.stages]

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, Any]:
        states, active = [], context.active_leaves
        last = max(n for n, stage in enumerate(self.stages, 1) if n == 1 or not only_records(stage))
        for index, (stage, part) in enumerate(self.children(state), 1):
            is_last = context.is_last and index == last
            is_step = context.is_step or _records_a_step(stage, self.stages[: index - 1], context)
            inside = context.replace(is_last=is_last, is_step=is_step, active_leaves=active)
            if context.is_last and index > last:  # `lr_scale` has reached the step already
                inside = inside.replace(lr_scale=None)
            if _has_state(stage):
                given = grads.keys() - active.keys()
                grads, part = stage.update(grads, part, inside)
                states.append(part)
                # A stage such as `accumulate` may give an update to a leaf that had no gradient.
                active = {
                    p: active.get(p, False) | jnp.any(x != 0)
                    for p, x in grads.items()
                    if p not in given
                }
            else:
                grads, _ = stage.update(grads, make_state({"count": self.calls(state)}), inside)
        return grads, _pack(states if type(state) is list else tuple(states))


def join(stages: Iterable[Stage]) -> Stage:
    """Put stages in sequence, merging neighbouring pipelines into one."""
    joined: list[Stage] = []
    for stage in stages:
        for part in stage.stages if isinstance(stage, Chain) else [stage]:
            if joined and isinstance(last := joined[-1], Pipeline) and isinstance(part, Pipeline):
                joined[-1] = Pipeline(last.rules + part.rules, last.storages + part.storages)
            else:
                joined.append(part)
    whole = Chain(tuple(joined)) if len(joined) > 1 else joined[0] if joined else Pipeline.of()
    check_order(routes(whole, None).values(), is_probed=False)
    return whole


def _records_a_step(stage: Stage, earlier: tuple[Stage, ...], context: Context) -> bool:
    """Whether `stage` records a norm after a learning rate, which `lr_scale` has yet to reach."""
    if context.lr_scale is None or all(rule.role != "record" for rule in find(stage, Rule)):
        return False
    return any(
        count(route, "learning_rate") for route in routes(Chain(earlier), context.flat).values()
    )


def _has_state(stage: Stage) -> bool:
    return not (isinstance(stage, Pipeline) and stage.state_fields() == ("count",))


def _pack(states: Any) -> Any:
    return states if len(states) > 1 else states[0]
