"""One update of a pipeline. Rules queue up, and run leaf by leaf when their result is needed."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.engine.context import Context, both
from gradxform.engine.fields import SlotField
from gradxform.engine.plan import Plan
from gradxform.engine.reach import why_not_sliced
from gradxform.engine.rule import Gradients, Rule, Step
from gradxform.engine.stacks import update_stacked
from gradxform.engine.tasks import Arrays, Job, StoredSlots, Task, update_leaf
from gradxform.engine.units import Unit
from gradxform.numerics import random
from gradxform.numerics.xla import is_tracing
from gradxform.storage.formats import Stored
from gradxform.trees.paths import Leaves, describe, only
from gradxform.trees.settings import holds_functions

_update_leaf = jax.jit(update_leaf)  # traces each shape once, however many leaves have it


class _Queued(NamedTuple):
    """A task that is yet to run on one leaf."""

    task: Task
    unit: Unit
    slots: dict[str, dict[str, Stored]]  # all of its rule's, by name and path; updated in place
    rms: jax.Array | None

    def read(self) -> StoredSlots:
        path = self.unit.leaf.path
        return {n: self.slots[n][path] for n in self.unit.slots if n in self.task.rule.slots}

    def write(self, stored: StoredSlots) -> None:
        for name, value in stored.items():
            self.slots[name][self.unit.leaf.path] = value


class Run:
    def __init__(self, plan: Plan, grads: Leaves, state: Any, count: Any, context: Context) -> None:
        self.plan, self.state, self.context, self.runner = plan, state, context, context.runner
        self.grads = dict(grads)
        self.count: Any = None if count is None else jnp.asarray(count)
        self.queue: dict[str, list[_Queued]] = collections.defaultdict(list)
        self.written: list[tuple[SlotField, dict[str, Stored]]] = []

    def add(self, rule: Rule, units: dict[str, Unit], fields: list[SlotField]) -> Any:
        """Queue a rule, and return what it prepared for the whole tree."""
        if (rule.needs_params or rule.rms_of == "param") and self.context.params is None:
            raise ValueError(
                f"{type(rule).__name__} needs the parameters: call `update(grads, state, params)`."
            )
        units = {p: x for p, x in units.items() if any(q in self.grads for q in _together(x))}
        slots = {field.name: field.read(self.state, units, self.plan.flat) for field in fields}
        self.written += [(field, slots[field.name]) for field in fields]
        if rule.stacked or rule.rms_of == "grad":
            self._flush()

        def incoming() -> Leaves:
            self._flush()
            return only(self.grads, units)

        grads = Gradients(incoming, functools.cache(lambda: self.runner.norm(incoming())))

        @functools.cache
        def prepared(first_call: int, is_rows: bool) -> tuple[Rule, Step]:
            """A leaf that was frozen counts from its own first step. Its schedules do not."""
            own = current.on_rows() if is_rows else current
            is_delayed = first_call and rule.role != "learning_rate"
            count = jnp.maximum(self.count - first_call, 0) if is_delayed else self.count
            return own, Step(count, own.prepare(count, grads), seed)

        with self._explaining():
            current = rule._at(self.count)
            seed = random.step_seed(self.count, vars(rule)["key"]) if "key" in vars(rule) else None
            shared = prepared(0, False)[1].shared
            if rule.role == "record" and not fields:  # it changes nothing, so nothing is queued
                return shared
            # If a kernel or its bias has `Rows`, both get the substitute rule.
            on_rows = {p for p, x in units.items() if self.runner.rows.keys() & _together(x)}
            keys = {p: (x.leaf.first_call, p in on_rows) for p, x in units.items()}
            steps = {path: prepared(*key) for path, key in keys.items()}
        stacked = {}
        for path, (own, step) in steps.items():
            unit = units[path]
            task = Task(own.specialize(unit.leaf).replace(mask=None), unit.storage, step)
            queued = _Queued(task, unit, slots, self._rms(task.rule, unit))
            if self.runner.is_sliced(path):
                is_rows = path in self.runner.rows
                if reason := why_not_sliced(task, unit, queued.read(), is_rows):
                    self.runner.cannot_slice(path, reason)
            if own.stacked:
                stacked[path] = queued
            elif path in self.grads:
                self.queue[path].append(queued)
        self._run_stacked(stacked)
        return shared

    def finish(self) -> tuple[Leaves, dict[str, Any]]:
        """The updates, and the state's new slot fields."""
        self._flush()
        fields: dict[str, Any] = {}
        for field, stored in self.written:
            fields |= field.write(self.state, stored)
        return self.grads, fields

    def _rms(self, rule: Rule, unit: Unit) -> jax.Array | None:
        if rule.rms_of is None:
            return None
        grad, param, _ = self._arrays(unit, [])
        keep = unit.leaf.layers if vars(rule).get("per_layer") else ()
        measured: Any = grad if rule.rms_of == "grad" else param
        return self.runner.rms(unit.leaf.path, measured, keep)

    def _flush(self) -> None:
        # The shared jit's cache would keep a user's code alive and never retrace it, so such code
        # gets a new jit. Outside a trace it runs eagerly, since that jit would compile every step.
        rules = {id(x.slots): x.task.rule for queue in self.queue.values() for x in queue}
        work: Any = _update_leaf
        if holds_functions(list(rules.values())):
            work = jax.jit(functools.partial(update_leaf)) if is_tracing() else update_leaf
        for path, queue in self.queue.items():
            arrays, job = self._arrays(queue[0].unit, queue), self._job(path, queue)
            with self._explaining(path):
                old = [queued.read() for queued in queue]
                self.grads[path], new = self.runner.run([path], work, arrays, old, job)
            for queued, stored in zip(queue, new, strict=True):
                queued.write(stored)
        self.queue.clear()

    def _run_stacked(self, stacked: dict[str, _Queued]) -> None:
        """Run a stacked rule on each batch of matrices that have the same settings and step."""
        batches = collections.defaultdict(list)
        for path, (task, unit, _, _) in stacked.items():
            if unit.matrix is not None:
                alone = path if self.runner.is_deferred(path) else None
                batches[id(task.step), task.rule, alone].append(unit)
        for kernels in batches.values():
            queue = [stacked[path] for kernel in kernels for path in _together(kernel)]
            paths = [queued.unit.leaf.path for queued in queue]
            updates, new = self.runner.run(
                paths,
                functools.partial(update_stacked, [x.matrix for x in kernels if x.matrix]),
                [self._arrays(queued.unit, []) for queued in queue],
                [queued.read() for queued in queue],
                [self._job(path, [queued]) for path, queued in zip(paths, queue, strict=True)],
            )
            self.grads |= only(dict(zip(paths, updates, strict=True)), self.grads)
            for queued, stored in zip(queue, new, strict=True):
                queued.write(stored)

    def _arrays(self, unit: Unit, queue: list[_Queued]) -> Arrays:
        path = unit.leaf.path
        # Of a kernel and its bias, one may have no gradient.
        grad = self.grads[path] if path in self.grads else jnp.zeros(unit.leaf.shape)
        return Arrays(grad, (self.context.params or {}).get(path), [x.rms for x in queue])

    def _job(self, path: str, queue: list[_Queued]) -> Job:
        takes_part = self.context.gate.leaf(path) if path in self.grads else False
        active = both(self.context.gate.call, takes_part)
        return Job([queued.task for queued in queue], random.name_seed(path), active, takes_part)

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


def _together(unit: Unit) -> list[str]:
    """The paths that are updated as one: a leaf's, or a kernel's and then its bias's."""
    kernel = unit.kernel or unit
    bias = kernel.matrix and kernel.matrix.bias
    return [kernel.leaf.path, bias] if bias else [kernel.leaf.path]
