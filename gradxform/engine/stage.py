"""The interface that pipelines, wrappers and optax transforms share inside the engine."""

import dataclasses
from collections.abc import Container, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from gradxform.engine.settings import Settings
from gradxform.numerics.dtypes import is_float
from gradxform.numerics.sharding import zero_beside
from gradxform.trees.paths import FlatTree, Leaves

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Context:
    """All that a stage may know about one call of `update`, besides its gradients and state."""

    flat: FlatTree  # the whole tree, which patterns and masks refer to
    params: Leaves | None  # the parameters that this stage is in charge of
    lr_scale: Any = None
    extras: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    active: jax.Array | None = None  # if false, the stage must leave its state as it is
    active_leaves: Leaves = dataclasses.field(default_factory=dict)  # the same for single leaves

    def replace(self, **changes: Any) -> "Context":
        return dataclasses.replace(self, **changes)

    def within(self, paths: Container[str]) -> "Context":
        """The context of a stage that is in charge of only these leaves."""
        return self if self.params is None else self.replace(params=only(self.params, paths))

    def active_and(self, condition: Any) -> Any:
        """Join a condition, or `None` for no condition, to `active`."""
        if self.active is None or condition is None:
            return condition if self.active is None else self.active
        return self.active & condition

    def commit(self, new: jax.Array, old: jax.Array) -> jax.Array:
        """The value to store: `new`, unless this step is skipped."""
        return new if self.active is None else jnp.where(self.active, new, old)


class Stage(Settings):
    """A transform over flat dicts of floating-point leaves."""

    def init(self, params: Leaves, flat: FlatTree) -> Any:
        raise NotImplementedError

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, Any]:
        """Return updates, which may be junk where the context is not active, and the new state."""
        raise NotImplementedError

    def calls(self, state: Any) -> jax.Array:
        """The number of earlier updates, which a neighbour with no state of its own counts by."""
        raise NotImplementedError

    def frozen(self, flat: FlatTree) -> set[str]:
        """The paths that this stage, or one inside it, gives no update. No stage sees those."""
        inside = find(list(vars(self).values()), Stage)
        return {path for stage in inside for path in stage.frozen(flat)}


def only(leaves: Leaves, paths: Container[str]) -> Leaves:
    """The leaves at some paths."""
    return {path: leaf for path, leaf in leaves.items() if path in paths}


def find(tree: Any, kind: type[T]) -> Iterator[T]:
    """The outermost nodes of one type within a stage, a state or any other pytree."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return (node for node in nodes if isinstance(node, kind))


def zero_unless(condition: jax.Array, updates: Leaves) -> Leaves:
    """The updates if `condition` holds, and otherwise zeros."""
    return {path: jnp.where(condition, update, 0) for path, update in updates.items()}


def new_counter(params: Leaves, flat: FlatTree, dtype: Any = jnp.int32) -> jax.Array:
    """A zero that lives where the parameters do, or if there are none, the rest of the tree."""
    leaves = params.values() or filter(is_float, flat.leaves.values())
    return zero_beside(next(iter(leaves), 0.0), dtype)
