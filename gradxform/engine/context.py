"""What a stage knows about one call of `update`, besides its gradients and its state."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.engine import order
from gradxform.engine.plan import Plan
from gradxform.engine.runner import Runner
from gradxform.numerics.dtypes import widen
from gradxform.trees.paths import Leaves


@dataclasses.dataclass(frozen=True)
class Gate:
    """Traced flags that keep the state, or one leaf's part of it, as it is in this call.

    A flag that is `None` or missing counts as true.

    Attributes:
        call: False if the whole call is skipped, as the NaN guard may decide.
        started: Per-leaf flags. False means that the leaf is still frozen.
        present: Per-leaf flags. False means that the leaf has no gradient in this step.
    """

    call: jax.Array | None = None
    started: Leaves = dataclasses.field(default_factory=dict)
    present: Leaves = dataclasses.field(default_factory=dict)

    def leaf(self, path: str) -> jax.Array | None:
        """Whether a leaf takes part. If not, its gradient and its update are zero."""
        return both(self.started.get(path), self.present.get(path))

    def only_if(self, condition: jax.Array) -> "Gate":
        return dataclasses.replace(self, call=both(self.call, condition))

    def or_held(self, held: Leaves, grads: Leaves) -> "Gate":
        """Count a leaf with no gradient as present if its accumulated gradient is nonzero."""
        doubtful = [path for path in held if path in self.present or path not in grads]
        flags = {p: self.present.get(p, False) | jnp.any(held[p] != 0) for p in doubtful}
        return dataclasses.replace(self, present=self.present | flags)

    def commit(self, new: Any, old: jax.Array) -> jax.Array:
        """The scalar to store: `new`, unless this call is skipped."""
        new = jnp.astype(new, jnp.result_type(old))
        return new if self.call is None else jnp.where(self.call, new, old)


class LrScale:
    """The `lr_scale` of one call, which multiplies each leaf's final step exactly once."""

    def __init__(self, factor: Any, plan: Plan) -> None:
        self.is_given, self.factor = factor is not None, 1 if factor is None else factor
        self._plan, self._scaled = plan, set[str]()
        if self.is_given and plan.leaves and not order.stepped(plan.routes):
            raise ValueError(
                "`lr_scale` reached a transform with no learning rate, which cannot tell whether "
                "another will apply it. Join the transforms with `gx.chain`, not `optax.chain`."
            )

    def apply(self, steps: Leaves, context: "Context") -> Leaves:
        """Scale the steps that are not scaled yet. An average of the weights needs them early."""
        todo = {p: x for p, x in steps.items() if self.is_given and p not in self._scaled}
        self._scaled.update(todo)
        return steps | context.map(lambda x, factor: widen(x) * factor, todo, self.factor)

    def yet_to_apply(self, record: str, paths: Collection[str]) -> Any:
        """The factor for the size of a step that is recorded before `apply`."""
        unscaled = [path for path in paths if self.is_given and path not in self._scaled]
        routes = (self._plan.routes[path] for path in unscaled)
        is_step = any(order.is_step_at(route, route.index(("record", record))) for route in routes)
        return self.factor if is_step else 1


@dataclasses.dataclass(frozen=True)
class Context:
    params: Leaves | None  # of all trained leaves. For a table with `Rows`, only those rows
    gate: Gate
    lr_scale: LrScale
    extras: Mapping[str, Any]  # the other keywords of `update`
    runner: Runner

    def replace(self, **changes: Any) -> "Context":
        return dataclasses.replace(self, **changes)

    def map(self, function: Callable[..., jax.Array], leaves: Leaves, *scalars: Any) -> Leaves:
        """Apply `function(leaf, *scalars)`, which must be elementwise and close over no array."""

        def work(window: Any, x: jax.Array, stored: None, scalars: Any) -> tuple[jax.Array, None]:
            return function(x, *scalars), None

        return {p: self.runner.run([p], work, x, None, scalars)[0] for p, x in leaves.items()}

    def zero_unless(self, condition: jax.Array, leaves: Leaves) -> Leaves:
        return self.map(lambda x, condition: jnp.where(condition, x, 0), leaves, condition)


def both(*flags: Any) -> Any:
    """The conjunction of those flags that are not `None`, or `None` if all are."""
    given = [flag for flag in flags if flag is not None]
    return functools.reduce(jnp.logical_and, given) if given else None
