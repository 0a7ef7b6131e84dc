"""Which leaves are frozen, and for how long. `freeze` acts on the stages around it too."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.engine.foreign import CANNOT_DELAY, OptaxState
from gradxform.engine.stage import Stage, only, walk
from gradxform.trees.checks import float_leaves
from gradxform.trees.paths import FlatTree, Leaves


class Trained(NamedTuple):
    """The leaves that the stages see, and when those start that are frozen at first."""

    leaves: Leaves
    first_step: dict[str, int]
    first_call: dict[str, int]  # later than the step, under `accumulate`

    @classmethod
    def of(cls, stage: Stage, flat: FlatTree) -> "Trained":
        parts = walk(stage, flat)
        until: dict[str, Any] = {}
        for part in parts:
            for path, steps in part.stage.frozen(part.paths, flat).items():
                until[path] = max(until.get(path, 0), math.inf if steps is None else steps)
        leaves = {p: x for p, x in float_leaves(flat).items() if until.get(p) != math.inf}
        first, slow = only(until, leaves), [part for part in parts if part.stage.period > 1]
        calls = {
            path: step * math.prod(part.stage.period for part in slow if path in part.paths)
            for path, step in first.items()
        }
        return cls(leaves, first, calls)

    def thawed(self, leaves: Leaves, stage: Stage, state: Any) -> Leaves:
        """Gradients or updates of trained leaves, with zeros for those that have yet to start."""
        leaves, waits = only(leaves, self.leaves), only(self.first_step, leaves)
        step = stage.steps(state) if waits else 0
        return leaves | {p: jnp.where(step >= wait, leaves[p], 0) for p, wait in waits.items()}

    def check_state(self, stage: Stage, flat: FlatTree, state: Any) -> None:
        """Refuse a late start under an optax transformation that has state."""
        for part in walk(stage, flat, state) if self.first_step else ():
            is_shared = isinstance(part.state, OptaxState) and jax.tree.leaves(part.state.inner)
            if is_shared and part.paths & self.first_step.keys():
                raise TypeError(CANNOT_DELAY)
