"""Running rules on one leaf, or on a window of it."""

from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.engine.rule import Rule, Step
from gradxform.numerics import random, xla
from gradxform.numerics.dtypes import is_float, working_dtype
from gradxform.numerics.elementwise import keep_squarable
from gradxform.numerics.sharding import explicit_sharding, sharded_like, with_spec, without_repeats
from gradxform.numerics.windows import RowWindow, Window
from gradxform.storage.codes import block_bound
from gradxform.storage.formats import Codes, Stored
from gradxform.storage.policy import Storage
from gradxform.trees.checks import check_rule_output

StoredSlots = dict[str, Stored]


class Task(NamedTuple):
    """One rule's work on one leaf. The rule's schedules have been replaced by their values."""

    rule: Rule
    storage: Storage
    step: Step

    def specialized(self, seed: random.Seed, dtype: Any, **facts: Any) -> "Task":
        """The task with its scalars in one leaf's precision, and that leaf's facts in its step."""

        def cast(x: Any) -> Any:
            if isinstance(x, float) or (is_float(x) and not jnp.iscomplexobj(x)):
                return jnp.asarray(x, jnp.finfo(dtype).dtype)
            return x

        rule, step = jax.tree.map(cast, (self.rule, self.step._replace(**facts)))
        step = step if step.seed is None else step._replace(seed=step.seed + seed)
        return self._replace(rule=rule, step=step)

    def apply(self, grad: jax.Array, slots: Any, param: Any) -> jax.Array:
        """`rule.update`, with its input and its result checked."""
        has_squares = any(slot.nonnegative for slot in self.rule.slots.values())
        safe = keep_squarable(grad) if has_squares else grad
        result = self.rule.update(safe, slots, param, self.step)
        check_rule_output(self.rule, "return", result, grad)
        return result.astype(grad.dtype)


class Arrays(NamedTuple):
    """One leaf's gradient so far, its parameter, and the `step.rms` of each task."""

    grad: jax.Array
    param: jax.Array | None
    rms: list[jax.Array | None]

    def widened(self) -> tuple[jax.Array, Any]:
        """The gradient and the parameter in one dtype of at least float32."""
        dtype = working_dtype(*(x for x in (self.grad, self.param) if x is not None))
        return jax.tree.map(lambda x: x.astype(dtype), (self.grad, self.param))


class Job(NamedTuple):
    """The tasks for one leaf, and the scalars that they share."""

    tasks: list[Task]
    seed: random.Seed
    active: Any  # if false, no slot changes
    takes_part: Any  # if false, the result is zero

    def result(self, grad: jax.Array, window: Window | None) -> jax.Array:
        """Zero the result where there is no gradient, so that later norms ignore decay or noise."""
        grad = grad if self.takes_part is None else jnp.where(self.takes_part, grad, 0)
        return grad if window is None else window.zero_padding(grad)


def update_leaf(
    window: Window | None, arrays: Arrays, stored: list[StoredSlots], job: Job
) -> tuple[jax.Array, list[StoredSlots]]:
    """Pass a gradient through some rules, and return it with their new slots."""
    grad, param = arrays.widened()
    source = grad  # Applying the monotone rules in `rescalings` to `source` gives `grad`.
    rescalings: list[Task] = []
    new_slots = []
    for task, old, rms in zip(job.tasks, stored, arrays.rms, strict=True):
        task = task.specialized(job.seed, grad.dtype, window=window, rms=rms)
        slots = LiveSlots(task, old, job.active, window)
        grad, param = (slots.beside(x) for x in (grad, param))
        slots.align(grad)
        if task.rule.monotone:
            slots.bounds = _new_bounds(task, slots.stored, source, rescalings)
        grad = task.apply(grad, slots, param)
        if task.rule.monotone and not slots:
            rescalings.append(task)
        else:
            source, rescalings = grad, []
        new_slots.append(slots.finish())
    return job.result(grad, window), new_slots


class LiveSlots(MutableMapping[str, jax.Array]):
    """A rule's view of its slots. Assigning stores a value, and reading gives what is stored.

    An update made from the stored value does not need the old one, so the compiler can write each
    slot into its donated buffer.
    """

    def __init__(self, task: Task, stored: StoredSlots, active: Any, window: Window | None) -> None:
        self.task, self.active, self.window = task, active, window
        self.stored: StoredSlots = jax.tree.map(task.storage.fetch, stored)
        self.arrays = {name: x.format.decode(x) for name, x in self.stored.items()}
        self.bounds: dict[str, jax.Array] = {}

    def __getitem__(self, name: str) -> jax.Array:
        if name not in self.stored:
            raise KeyError(
                f"{type(self.task.rule).__name__} has no slot '{name}', only {list(self)}. "
                f"Declare it in the class: slots = {{'{name}': gx.Slot()}}."
            )
        return self.arrays[name]

    def __setitem__(self, name: str, value: jax.Array) -> None:
        before, old, count = self[name], self.stored[name], self.task.step.count
        check_rule_output(self.task.rule, f"set slot '{name}' to", value, before)
        value = sharded_like(value.astype(working_dtype(value)), old.data)
        dither = None
        if old.format.rounds:
            squares = before if self.task.rule.slots[name].nonnegative else None
            dither = random.slot_dither(count, name, value, squares, self.window)
        new = old.format.encode(value, old, dither, self.bounds.get(name))
        active = xla.opaque_true(count) if self.active is None else self.active
        self.stored[name] = xla.overwrite(active, new, old)
        self.arrays[name] = sharded_like(old.format.decode(self.stored[name]), before)

    def __delitem__(self, name: str) -> None:
        raise TypeError("A rule cannot delete a slot.")

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def beside(self, x: Any) -> Any:
        """A gradient or parameter sharded like the slots, if an explicit mesh splits those."""
        for data, _ in self.stored.values():
            if x is not None and data.shape == x.shape and explicit_sharding(data):
                return sharded_like(x, data)
        return x

    def align(self, grad: jax.Array) -> None:
        """Shard slots of other shapes as the gradient's axes are, so that the two can broadcast."""
        for name, x in self.arrays.items():
            if (slot := self.task.rule.slots[name]).axes is not None and self.task.storage.axis:
                spec = slot.select(tuple(jax.typeof(grad).sharding.spec))
                self.arrays[name] = with_spec(x, without_repeats(spec))

    def finish(self) -> StoredSlots:
        if isinstance(self.window, RowWindow):  # the rows take their table's placement
            return self.stored
        return {name: self.task.storage.put_back(x) for name, x in self.stored.items()}


def _new_bounds(
    task: Task, stored: StoredSlots, source: jax.Array, rescalings: list[Task]
) -> dict[str, jax.Array]:
    """Bound each block of a rule's new 8-bit slots, by running the rule on its inputs' bounds.

    The gradient's bound is taken before any clip, so that it shares the norm's pass.
    """
    formats = [x.format for x in stored.values()]
    if not formats or not all(isinstance(x, Codes) and x.keeps_bounds for x in formats):
        return {}
    bounds = {name: scale for name, (_, scale) in stored.items()}
    bound = block_bound(source, next(iter(bounds.values())))
    for rescaling in rescalings:
        bound = rescaling.apply(bound, {}, None)
    task.apply(bound, bounds, None)
    return {name: bound.astype(jnp.float32) for name, bound in bounds.items()}
