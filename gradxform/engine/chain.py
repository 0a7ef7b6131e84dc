"""Stages in sequence."""

from collections.abc import Iterable
from typing import Any

from gradxform.engine.checks import FRESH_STATE
from gradxform.engine.layout import Layout, Leaves
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.rule import Rule
from gradxform.engine.stage import Context, Stage, find


class Chain(Stage):
    """Two or more stages. The state is a tuple with an entry for each."""

    stages: tuple[Stage, ...]

    def init(self, params: Leaves, layout: Layout) -> tuple[Any, ...]:
        return tuple(stage.init(params, layout) for stage in self.stages)

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, tuple[Any, ...]]:
        if type(state) not in (tuple, list) or len(state) != len(self.stages):
            raise TypeError(f"This chain's state is a tuple of {len(self.stages)}. {FRESH_STATE}")
        states = []
        for stage, old in zip(self.stages, state, strict=True):
            grads, new = stage.update(grads, old, context)
            states.append(new)
        return grads, type(state)(states)


def join(stages: Iterable[Stage]) -> Stage:
    """Put stages in sequence, merging neighbouring pipelines into one."""
    joined: list[Stage] = []
    for stage in stages:
        for part in stage.stages if isinstance(stage, Chain) else [stage]:
            _check_order(joined, part)
            if joined and isinstance(joined[-1], Pipeline) and isinstance(part, Pipeline):
                joined[-1] = Pipeline(joined[-1].rules + part.rules)
            else:
                joined.append(part)
    if len(joined) > 1:
        return Chain(tuple(joined))
    return joined[0] if joined else Pipeline(())


def _check_order(earlier: list[Stage], stage: Stage) -> None:
    penalties = [rule for rule in find(stage, Rule) if rule.role == "penalty"]
    if penalties and any(rule.role == "learning_rate" for rule in find(earlier, Rule)):
        raise ValueError(
            f"{penalties[0]} comes after a learning rate, where it would grow the weights. Put it "
            "before the optimizer for a penalty on the loss, `chain(weight_decay(rate), adam(lr))`,"
            " or just before the learning rate to decouple it as AdamW does, "
            "`chain(scale_by_adam(), weight_decay(rate), scale_by_learning_rate(lr))`."
        )
