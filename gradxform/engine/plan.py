"""The plan: what an optimizer will do to each leaf of a tree, worked out from shapes alone.

`init`, `update`, `convert`, `describe` and `fused_step` all read it.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.engine import order
from gradxform.engine.rule import Leaf
from gradxform.engine.units import Unit, units_of
from gradxform.numerics.dtypes import is_float, is_half, working_dtype
from gradxform.numerics.sharding import zero_beside
from gradxform.storage.policy import Storage
from gradxform.trees.checks import float_leaves
from gradxform.trees.paths import FlatTree, Leaves, only

if TYPE_CHECKING:
    from gradxform.engine.context import Context
    from gradxform.engine.stage import Stage


class Part(NamedTuple):
    """The plan of one stage, and that stage's state if there is one."""

    plan: "Plan"
    state: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """One stage, and the leaves that it is in charge of. `inside` has the stages within it."""

    stage: "Stage"
    flat: FlatTree  # the whole tree, which patterns and masks refer to
    leaves: dict[str, Leaf]

    @classmethod
    def of(cls, stage: "Stage", flat: FlatTree) -> "Plan":
        """The plan of a whole optimizer. A frozen leaf is left out of every stage."""
        leaves = {
            path: Leaf(path, x.shape, x.dtype, flat) for path, x in float_leaves(flat).items()
        }
        unfrozen, until = cls(stage, flat, leaves), collections.defaultdict[str, Any](int)
        plans = [plan for plan, _ in unfrozen.walk()]
        for plan in plans:
            for path, steps in plan.stage.frozen(plan).items():
                until[path] = max(until[path], steps)
        if not until:
            return unfrozen

        def delayed(leaf: Leaf, steps: int) -> Leaf:
            period = math.prod(plan.stage.period for plan in plans if leaf.path in plan.leaves)
            return dataclasses.replace(leaf, first_step=steps, first_call=steps * period)

        trained = {p: delayed(x, until[p]) for p, x in leaves.items() if until[p] < math.inf}
        return cls(stage, flat, trained)

    @classmethod
    def for_any_tree(cls, stage: "Stage") -> "Plan":
        """What is known before there is a tree: the plan of a leaf that no mask selects."""
        flat = FlatTree.of({})
        return cls(stage, flat, {"": Leaf("", (), jnp.float32, flat)})

    @functools.cached_property
    def inside(self) -> list["Plan"]:
        return [Plan(stage, self.flat, leaves) for stage, leaves in self.stage.divide(self)]

    @property
    def inner(self) -> "Plan":
        """The plan of the stage that a wrapper holds."""
        return self.inside[0]

    @functools.cached_property
    def units(self) -> list[dict[str, Unit]]:
        """For each of this stage's own rules, what it does to each leaf that it takes."""
        return [units_of(*each, self.leaves, self.flat) for each in self.stage.own_rules()]

    def walk(self, state: Any = None) -> Iterator[Part]:
        """Every stage within this one, itself included, in the order in which they finish."""
        for plan, (_, part) in zip(self.inside, self.stage.children(state), strict=True):
            yield from plan.walk(part)
        yield Part(self, state)

    @functools.cached_property
    def routes(self) -> dict[str, order.Route]:
        """The roles that each leaf's gradient meets, in order."""
        found: dict[str, order.Route] = dict.fromkeys(self.leaves, ())
        for plan, _ in self.walk():
            for role, name, paths in plan.stage.roles(plan):
                for path in paths:
                    found[path] += ((role, name),)
        return found

    @functools.cached_property
    def half(self) -> set[str]:
        return {path for path, leaf in self.leaves.items() if is_half(leaf)}

    @functools.cached_property
    def rounded(self) -> set[str]:
        """The half-precision leaves whose result is a step, which is rounded stochastically."""
        return self.half and self.half & order.stepped(self.routes)

    @functools.cached_property
    def sharded(self) -> dict[str, Storage]:
        """The storage policy of each leaf that is under `shard_state`."""
        return {
            path: leaf.placed(storage)
            for plan, _ in self.walk()
            for storage in plan.stage.own_storages()
            if storage.axis
            for path, leaf in plan.leaves.items()
        }

    def steps(self, state: Any, paths: Collection[str]) -> Leaves:
        """The number of real steps that each of some leaves has been through."""
        parts = self.walk(state) if paths else []
        innermost = [(plan, own) for plan, own in parts if not plan.inside and own is not None]
        counts = [(plan.leaves, plan.stage.steps(own)) for plan, own in innermost]
        return {
            path: functools.reduce(jnp.minimum, (n for leaves, n in counts if path in leaves))
            for path in paths
        }

    def started(self, state: Any) -> Leaves:
        """For each leaf that is frozen at first, whether it has reached its first step."""
        waits = {path: leaf.first_step for path, leaf in self.leaves.items() if leaf.first_step}
        return {path: steps >= waits[path] for path, steps in self.steps(state, waits).items()}

    @property
    def params(self) -> Leaves:
        return only(self.flat.leaves, self.leaves)

    def zero(self, dtype: Any = jnp.int32) -> jax.Array:
        """A new scalar for the state, on the devices of the parameters."""
        leaves = self.params.values() or filter(is_float, self.flat.leaves.values())
        return zero_beside(next(iter(leaves), 0.0), dtype)

    def wide_zero(self) -> jax.Array:
        """The same as a real float that is as precise as the arithmetic on any leaf."""
        return self.zero(jnp.finfo(working_dtype(*self.leaves.values())).dtype)

    def init(self) -> Any:
        return self.stage.init(self)

    def update(self, grads: Leaves, state: Any, context: "Context") -> tuple[Leaves, Any]:
        return self.stage.update(self, only(grads, self.leaves), state, context)
