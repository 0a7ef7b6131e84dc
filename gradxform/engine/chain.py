"""Stages in sequence."""

from collections.abc import Iterable
from typing import Any

from gradxform.engine.foreign import Foreign
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.rule import Rule
from gradxform.engine.stage import Context, Stage, find
from gradxform.engine.state import make_state, optimizer_states
from gradxform.trees.checks import FRESH_STATE
from gradxform.trees.paths import FlatTree, Leaves


class Chain(Stage):
    """Two or more stages. The state is a tuple of theirs, or that of the only one that has any.

    A pipeline that would keep only a count borrows it from a neighbour. A checkpoint then still
    loads after clipping or noise is put before a wrapper.
    """

    stages: tuple[Stage, ...]

    def init(self, params: Leaves, flat: FlatTree) -> Any:
        states = {index: self.stages[index].init(params, flat) for index in self._owners()}
        self._check_hidden_order(states)
        return _pack(tuple(states.values()))

    def calls(self, state: Any) -> Any:
        index, first = next(iter(self._unpack(state).items()))
        return self.stages[index].calls(first)

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, Any]:
        states = self._unpack(state)
        for index, stage in enumerate(self.stages):
            if index in states:
                grads, states[index] = stage.update(grads, states[index], context)
            else:
                grads, _ = stage.update(grads, make_state({"count": self.calls(state)}), context)
        return grads, _pack((list if type(state) is list else tuple)(states.values()))

    def _owners(self) -> list[int]:
        return [
            index
            for index, stage in enumerate(self.stages)
            if not (isinstance(stage, Pipeline) and stage.state_fields() == ("count",))
        ]

    def _unpack(self, state: Any) -> dict[int, Any]:
        owners = self._owners()
        if len(owners) > 1 and (type(state) not in (tuple, list) or len(state) != len(owners)):
            raise TypeError(f"This chain's state is a tuple of {len(owners)}. {FRESH_STATE}")
        return dict(zip(owners, state if len(owners) > 1 else [state], strict=True))

    def _check_hidden_order(self, states: dict[int, Any]) -> None:
        """Refuse a penalty after the last optimizer, where that is inside an optax transform."""

        def steps(index: int) -> bool:
            foreign = find(self.stages[index], Foreign)
            return bool(optimizer_states(states.get(index))) or any(f.descends() for f in foreign)

        for index, stage in enumerate(self.stages):
            penalties = _with_role(stage, "penalty")
            before, after = range(index), range(index, len(self.stages))
            if penalties and not any(map(steps, after)) and any(map(steps, before)):
                raise _misplaced(penalties[0])


def _pack(states: Any) -> Any:
    return states if len(states) > 1 else states[0]


def join(stages: Iterable[Stage]) -> Stage:
    """Put stages in sequence, merging neighbouring pipelines into one."""
    joined: list[Stage] = []
    for stage in stages:
        for part in stage.stages if isinstance(stage, Chain) else [stage]:
            penalties = _with_role(part, "penalty")
            if penalties and _with_role(joined, "learning_rate"):
                raise _misplaced(penalties[0])
            if joined and isinstance(joined[-1], Pipeline) and isinstance(part, Pipeline):
                joined[-1] = Pipeline(joined[-1].rules + part.rules)
            else:
                joined.append(part)
    if len(joined) > 1:
        return Chain(tuple(joined))
    return joined[0] if joined else Pipeline(())


def _with_role(stages: Any, role: str) -> list[Rule]:
    return [rule for rule in find(stages, Rule) if rule.role == role]


def _misplaced(penalty: Rule) -> ValueError:
    return ValueError(
        f"{penalty} comes after a learning rate, where it would grow the weights. Put it before "
        "the optimizer for a penalty on the loss, `chain(weight_decay(rate), adam(lr))`, or just "
        "before the learning rate to decouple it as AdamW does, "
        "`chain(scale_by_adam(), weight_decay(rate), scale_by_learning_rate(lr))`."
    )
