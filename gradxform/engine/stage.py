"""The interface that pipelines, wrappers and optax transforms share inside the engine."""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.engine.context import Context
from gradxform.engine.plan import Plan
from gradxform.engine.rule import Leaf, Role, Rule
from gradxform.storage.formats import Stored
from gradxform.storage.policy import Storage
from gradxform.trees.checks import check_state_type
from gradxform.trees.paths import Leaves
from gradxform.trees.settings import Settings, is_users


class Held(NamedTuple):
    """An array of state that belongs to one leaf."""

    path: str
    name: str
    stored: Stored
    axes: Sequence[int | None]  # for each axis, the leaf's axis whose sharding it has, if any
    storage: Storage


class Stage(Settings):
    """A transform over flat dicts of floating-point leaves.

    `init` and `update` do its work. The other methods declare facts, from which the plan is made.
    """

    # Whether it may give an update to a leaf with no gradient, from one that it kept earlier.
    holds_gradients: ClassVar[bool] = False
    period = 1  # the number of its calls for each call of the stages inside it

    def init(self, plan: Plan) -> Any:
        raise NotImplementedError

    def update(self, plan: Plan, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, Any]:
        """Return the updates and the new state. In a skipped call, the updates may be anything."""
        raise NotImplementedError

    def children(self, state: Any) -> list[tuple["Stage", Any]]:
        """The stages directly inside this one, with their states or with `None` if given `None`."""
        return []

    def divide(self, plan: Plan) -> list[tuple["Stage", dict[str, Leaf]]]:
        """The same stages, with the leaves that each is in charge of."""
        return [(stage, plan.leaves) for stage, _ in self.children(None)]

    def own_rules(self) -> Iterable[tuple[Rule, Storage]]:
        """The rules that this stage itself runs, and how it stores their slots."""
        return ()

    def own_storages(self) -> list[Storage]:
        """The policies for the arrays that this stage itself stores."""
        own = [value for value in vars(self).values() if isinstance(value, Storage)]
        return own + [storage for _, storage in self.own_rules()]

    def held(self, plan: Plan, state: Any) -> Iterable[Held]:
        """The arrays that this stage itself keeps for single leaves, which `describe` shows."""
        return ()

    def roles(self, plan: Plan) -> Iterable[tuple[Role, str, Collection[str]]]:
        """What this stage itself does, in order: each role, its name, and its leaves."""
        for (rule, _), units in zip(self.own_rules(), plan.units, strict=True):
            usual: Role = "direction" if rule.slots else "filter"
            role = rule.role or ("undeclared" if is_users(rule) else usual)
            yield role, vars(rule)["name"] if role == "record" else type(rule).__name__, units
        if self.holds_gradients:
            yield "filter", type(self).__name__, plan.leaves

    def frozen(self, plan: Plan) -> dict[str, float]:
        """The leaves that this stage freezes, each with its number of real steps, or infinity."""
        return {}

    def calls(self, state: Any) -> jax.Array:
        """The number of earlier updates, which a neighbour with no state of its own counts by."""
        return next(stage.calls(part) for stage, part in self.children(state) if part is not None)

    def steps(self, state: Any) -> jax.Array:
        """The number of earlier real steps: the calls that neither accumulated nor were skipped."""
        return self.overall(x.steps(part) for x, part in self.children(state) if part is not None)

    def has_stepped(self, old: Any, new: Any) -> jax.Array:
        """Whether the call between two states was a real step for any leaf."""
        pairs = zip(self.children(old), self.children(new), strict=True)
        inside = [stage.has_stepped(a, b) for (stage, a), (_, b) in pairs if a is not None]
        return self.overall(inside or [self.steps(new) != self.steps(old)])

    def overall(self, progress: Iterable[jax.Array]) -> jax.Array:
        """Combine the children's counts or flags. A sequence is as far as its slowest stage."""
        return functools.reduce(jnp.minimum, progress)


class Wrapper(Stage):
    """A stage around one other. Its state has an `inner` field, or is the inner stage's own."""

    inner: Stage
    fields: ClassVar[tuple[str, ...]] = ()

    def children(self, state: Any) -> list[tuple[Stage, Any]]:
        if state is None or not self.fields:
            return [(self.inner, state)]
        check_state_type(state, self.fields)
        return [(self.inner, state.inner)]
