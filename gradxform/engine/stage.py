"""The interface that pipelines, wrappers and optax transforms share inside the engine."""

import dataclasses
import functools
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from gradxform.numerics.dtypes import is_float, widen
from gradxform.numerics.sharding import zero_beside
from gradxform.trees.checks import check_state_type
from gradxform.trees.paths import FlatTree, Leaves, describe
from gradxform.trees.settings import Settings

T = TypeVar("T")

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()

# What a stage does to a leaf's gradient. A negation is a bare change of sign, as for ascent.
# "weights" marks a stage that follows the parameters, and so must make the final step.
# A "direction" has slots, and a "scale" multiplies by a positive factor.
Role = Literal["learning_rate", "negation", "penalty", "weights", "direction", "scale", "unknown"]


@dataclasses.dataclass(frozen=True)
class Context:
    """All that a stage may know about one call of `update`, besides its gradients and state."""

    flat: FlatTree  # the whole tree, which patterns and masks refer to
    params: Leaves | None  # the parameters that this stage is in charge of
    lr_scale: Any = None
    is_last: bool = True  # whether the stage's result is the final step
    is_step: bool = False  # whether a norm recorded here is of a step, which `lr_scale` scales
    extras: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    active: jax.Array | None = None  # if false, the stage must leave its state as it is
    # Leaves whose gradient, if this is false, is zero and stands for `None`.
    active_leaves: Leaves = dataclasses.field(default_factory=dict)
    delays: Mapping[str, int] = dataclasses.field(default_factory=dict)  # calls to sit out at first
    # For each table whose gradient is `Rows`, distinct indices. Its arrays here are those rows.
    rows: Leaves = dataclasses.field(default_factory=dict)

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

    def commit(self, new: Any, old: jax.Array) -> jax.Array:
        """The scalar to store: `new`, unless this step is skipped."""
        new = jnp.astype(new, jnp.result_type(old))
        return new if self.active is None else jnp.where(self.active, new, old)

    def require_dense(self, grads: Leaves, what: str) -> None:
        if sparse := sorted(self.rows.keys() & grads.keys()):
            raise TypeError(
                f"{what} cannot take the `Rows` of {describe(sparse[0])}. Give that table a dense "
                "gradient, or its own transform with `groups`."
            )

    @property
    def rate_factor(self) -> Any:
        return 1 if self.lr_scale is None else self.lr_scale

    def scaled(self, updates: Leaves) -> Leaves:
        """A stage's result, times `lr_scale` if it is the final step."""
        if self.lr_scale is None or not self.is_last:
            return updates
        return {path: widen(update) * self.lr_scale for path, update in updates.items()}


class Part(NamedTuple):
    """A stage, the leaves that reach it, and its state if one was given."""

    stage: "Stage"
    paths: set[str]
    state: Any = None


class Stage(Settings):
    """A transform over flat dicts of floating-point leaves."""

    def init(self, params: Leaves, flat: FlatTree) -> Any:
        raise NotImplementedError

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, Any]:
        """Return updates, which may be junk where the context is not active, and the new state."""
        raise NotImplementedError

    def children(self, state: Any) -> list[tuple["Stage", Any]]:
        """The stages directly inside this one, with their states or with `None` if given `None`."""
        return []

    def parts(self, paths: set[str], flat: FlatTree | None, state: Any) -> list[Part]:
        """The same, with the leaves that reach each."""
        return [Part(stage, paths, part) for stage, part in self.children(state)]

    def roles(self, paths: set[str], flat: FlatTree | None) -> Iterable[tuple[Role, str, set[str]]]:
        """What this stage itself does, in order: each role, its name in a message, and its leaves.

        Without a tree, it tells only what holds for any tree.
        """
        return ()

    def frozen(self, paths: set[str], flat: FlatTree) -> dict[str, int | None]:
        """The leaves that this stage itself gives no update, each with its number of real steps."""
        return {}

    @property
    def period(self) -> int:
        """The number of this stage's calls for each call of the stages inside it."""
        return 1

    def calls(self, state: Any) -> jax.Array:
        """The number of earlier updates, which a neighbour with no state of its own counts by."""
        return next(stage.calls(part) for stage, part in self.children(state) if part is not None)

    def steps(self, state: Any) -> jax.Array:
        """The number of earlier real steps: the calls that neither accumulated nor were skipped."""
        counts = [stage.steps(part) for stage, part in self.children(state) if part is not None]
        return functools.reduce(jnp.minimum, counts)

    def has_stepped(self, old: Any, new: Any) -> jax.Array:
        """Whether the call between two states was a real step for any leaf."""
        inside = self.children_stepped(old, new)
        return functools.reduce(jnp.logical_and, inside or [self.steps(new) != self.steps(old)])

    def children_stepped(self, old: Any, new: Any) -> list[jax.Array]:
        pairs = zip(self.children(old), self.children(new), strict=True)
        return [stage.has_stepped(a, b) for (stage, a), (_, b) in pairs if a is not None]


class Wrapper(Stage):
    """A stage around one other. Its state has an `inner` field, or is the inner stage's own."""

    inner: Stage
    fields: ClassVar[tuple[str, ...]] = ()

    def children(self, state: Any) -> list[tuple[Stage, Any]]:
        if state is None or not self.fields:
            return [(self.inner, state)]
        check_state_type(state, self.fields)
        return [(self.inner, state.inner)]


def walk(stage: Stage, flat: FlatTree | None, state: Any = None) -> list[Part]:
    """Every stage within `stage`, itself included, in the order in which they finish."""

    def visit(part: Part) -> Iterator[Part]:
        for inside in part.stage.parts(part.paths, flat, part.state):
            yield from visit(inside)
        yield part

    return list(visit(Part(stage, {""} if flat is None else set(flat.leaves), state)))


def find(tree: Any, kind: type | tuple[type, ...]) -> Iterator[Any]:
    """The outermost nodes of one type within a stage, a state or any other pytree."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return (node for node in nodes if isinstance(node, kind))


def only(leaves: dict[str, T], paths: Container[str]) -> dict[str, T]:
    """The leaves at some paths."""
    return {path: leaf for path, leaf in leaves.items() if path in paths}


def zero_unless(condition: jax.Array, updates: Leaves) -> Leaves:
    """The updates if `condition` holds, and otherwise zeros."""
    return {path: jnp.where(condition, update, 0) for path, update in updates.items()}


def new_counter(params: Leaves, flat: FlatTree, dtype: Any = jnp.int32) -> jax.Array:
    """A zero that lives where the parameters do, or if there are none, the rest of the tree."""
    leaves = params.values() or filter(is_float, flat.leaves.values())
    return zero_beside(next(iter(leaves), 0.0), dtype)


def is_tracing() -> bool:
    return get_opaque_trace_state() != _EAGER
