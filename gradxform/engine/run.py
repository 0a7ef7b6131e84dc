"""One update of a pipeline. Rules queue up, and run leaf by leaf when their result is needed."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.engine.columns import Column
from gradxform.engine.leaf import Leaf, StoredSlots, Task, update_leaf
from gradxform.engine.rule import Rule, Step
from gradxform.engine.stacks import matrix_axes, update_stacked
from gradxform.engine.stage import Context, is_tracing, only
from gradxform.numerics import random
from gradxform.storage.formats import Stored
from gradxform.storage.policy import Storage
from gradxform.trees.paths import FlatTree, Leaves, describe
from gradxform.trees.settings import holds_functions

_update_leaf = jax.jit(update_leaf)  # traces each shape once, however many leaves have it


class _Queued(NamedTuple):
    rule: Rule
    storage: Storage
    steps: dict[str, Step]  # for each path that the rule takes
    slots: dict[str, dict[str, Stored]]  # by name, then by path; updated in place

    def task(self, path: str, after: Any = None) -> Task:
        stored = {name: slot[path] for name, slot in self.slots.items() if path in slot}
        rule = self.rule.for_leaf(path).replace(mask=None)
        return Task(rule, self.storage, self.steps[path], self.storage.after(after, stored))

    def keep(self, path: str, stored: StoredSlots) -> None:
        for name, value in stored.items():
            self.slots[name][path] = value


class Run:
    def __init__(self, grads: Leaves, state: Any, count: Any, context: Context) -> None:
        self.state, self.count, self.context = state, count, context
        self.active = {p: context.active_leaves[p] for p in grads if p in context.active_leaves}
        for path in context.delays.keys() & grads.keys():
            self.active[path] = self.active.get(path, True) & (count >= context.delays[path])
        self.grads = dict(grads)
        self.queue: list[_Queued] = []
        self.written: list[tuple[Column, dict[str, Stored]]] = []

    def add(self, rule: Rule, storage: Storage, columns: list[Column]) -> Any:
        """Queue a rule, and return what it prepared for the whole tree."""
        if rule.needs_params and self.context.params is None:
            raise ValueError(
                f"{type(rule).__name__} needs the parameters: call `update(grads, state, params)`."
            )
        flat, leaves = self.context.flat, selected(rule, self.grads, self.context.flat)
        if rule.stacked:
            self.context.require_dense(leaves, type(rule).__name__)
        whole = leaves | {path: flat.leaves[path] for path in only(self.context.rows, leaves)}
        slots = {column.name: column.read(self.state, whole, flat) for column in columns}
        self.written += [(column, slots[column.name]) for column in columns]

        def incoming() -> list[jax.Array]:
            self._flush()
            return [self.grads[path] for path in leaves]

        with self._explaining():
            rule = rule._at(self.count)
            seed = random.step_seed(self.count, vars(rule)["key"]) if "key" in vars(rule) else None
            # A leaf that was frozen counts from its own first step. Its schedules do not.
            delays = {} if rule.role == "learning_rate" else self.context.delays
            counts = {n: jnp.maximum(self.count - n, 0) for n in delays.values()} | {0: self.count}
            steps = {n: Step(x, rule.prepare(x, incoming), seed) for n, x in counts.items()}
        queued = _Queued(rule, storage, {p: steps[delays.get(p, 0)] for p in leaves}, slots)
        if rule.stacked:
            self._flush()
            self._run_stacked(queued)
        else:
            self.queue.append(queued)
        return steps[0].shared

    def finish(self) -> tuple[Leaves, dict[str, Any]]:
        """The updates, and the state's new slot fields."""
        self._flush()
        fields: dict[str, Any] = {}
        for column, stored in self.written:
            fields |= column.write(self.state, stored)
        return self.grads, fields

    def _flush(self) -> None:
        update = self._leaf_function()
        offloaded: list[Any] = [None, None]  # one leaf's slots can arrive while another's leave
        for path in self.grads:
            if mine := [queued for queued in self.queue if path in queued.steps]:
                tasks = [queued.task(path, after=offloaded[-2]) for queued in mine]
                with self._explaining(path):
                    grad, results = update(tasks, self._leaf(path))
                if any(task.storage.on_host and task.stored for task in tasks):
                    offloaded.append(results)
                self._advance(path, grad)
                for queued, stored in zip(mine, results, strict=True):
                    queued.keep(path, stored)
        self.queue.clear()

    def _leaf_function(self) -> Any:
        """The shared jit would keep a user's code alive, and never trace it again."""
        if not holds_functions([queued.rule.replace(mask=None) for queued in self.queue]):
            return _update_leaf
        # Outside a trace, a new jit would compile at each step.
        return jax.jit(functools.partial(update_leaf)) if is_tracing() else update_leaf

    def _run_stacked(self, queued: _Queued) -> None:
        axes = matrix_axes(queued.rule, queued.steps, self.context.flat)
        alike = collections.defaultdict(list)
        for path, step in queued.steps.items():
            alike[id(step), queued.rule.for_leaf(path)].append(path)
        for paths in alike.values():
            work = [(queued.task(path), self._leaf(path), axes[path]) for path in paths]
            for path, (grad, stored) in zip(paths, update_stacked(work), strict=True):
                self._advance(path, grad)
                queued.keep(path, stored)

    def _leaf(self, path: str) -> Leaf:
        param = (self.context.params or {}).get(path)
        active = self.context.active_and(self.active.get(path))
        return Leaf(
            self.grads[path], param, random.name_seed(path), active, self.context.rows.get(path)
        )

    def _advance(self, path: str, grad: jax.Array) -> None:
        """Keep zeros where there is no gradient, or a later norm would count decay or noise."""
        if path in self.active:
            grad = jnp.where(self.active[path], grad, 0)
        if path in self.context.rows:
            is_row = self.context.rows[path] < len(self.context.flat.leaves[path])
            grad = jnp.where(jnp.expand_dims(is_row, range(1, grad.ndim)), grad, 0)
        self.grads[path] = grad

    @contextlib.contextmanager
    def _explaining(self, path: str | None = None) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            if self.count is None:
                error.add_note("This transform counts its steps: pass the state from its `init`.")
            if path is not None:
                error.add_note(f"This happened at {describe(path)}.")
            raise


def selected(rule: Rule, leaves: dict[str, Any], flat: FlatTree) -> Leaves:
    """The leaves that a rule takes."""
    return leaves if rule.mask is None else only(leaves, flat.cached(rule.mask.select))
