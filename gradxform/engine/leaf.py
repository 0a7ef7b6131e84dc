"""Running rules on one leaf."""

from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.engine.rowwise import check_rowwise, check_storage
from gradxform.engine.rule import Rule, Step
from gradxform.numerics import random, rows, xla
from gradxform.numerics.dtypes import is_float, working_dtype
from gradxform.numerics.elementwise import keep_squarable
from gradxform.numerics.sharding import explicit_sharding, sharded_like, with_spec, without_repeats
from gradxform.storage import formats
from gradxform.storage.formats import Stored
from gradxform.storage.policy import Storage
from gradxform.trees.checks import check_rule_output

StoredSlots = dict[str, Stored]


class Task(NamedTuple):
    """One rule's work on one leaf. The rule's schedules have been replaced by their values."""

    rule: Rule
    storage: Storage
    step: Step
    stored: StoredSlots


class Leaf(NamedTuple):
    """One leaf's gradient so far, and all else that its rules need."""

    grad: jax.Array
    param: jax.Array | None
    seed: random.Seed
    active: jax.Array | None  # where false, no slot changes
    rows: jax.Array | None  # the indices of a table's rows, if `grad` and `param` hold only those


def update_leaf(tasks: list[Task], leaf: Leaf) -> tuple[jax.Array, list[StoredSlots]]:
    """Pass a gradient through some rules, and return it with their new slots."""
    grad, param = widened(leaf)
    source = grad  # `grad` is always this, after the monotone rules in `rescalings`
    rescalings: list[Task] = []
    new_slots = []
    for task in tasks:
        task = specialized(task, leaf.seed, grad.dtype)
        slots = LiveSlots(task, leaf)
        grad, param = (slots.beside(x) for x in (grad, param))
        slots.align(grad)
        if leaf.rows is not None:
            check_rowwise(task.rule, task.step, grad, slots, param)
        if task.rule.monotone:
            slots.bounds = _new_bounds(task, slots.stored, source, rescalings)
        grad = apply(task.rule, grad, slots, param, task.step)
        if task.rule.monotone and not slots:
            rescalings.append(task)
        else:
            source, rescalings = grad, []
        new_slots.append(slots.finish())
    return grad, new_slots


def apply(rule: Rule, grad: jax.Array, slots: Any, param: Any, step: Step) -> jax.Array:
    """`rule.update`, with its input and its result checked."""
    has_squares = any(slot.nonnegative for slot in rule.slots.values())
    result = rule.update(keep_squarable(grad) if has_squares else grad, slots, param, step)
    check_rule_output(rule, "return", result, grad)
    return result.astype(grad.dtype)


def widened(leaf: Leaf) -> tuple[jax.Array, Any]:
    """The gradient and the parameter in one dtype of at least float32."""
    dtype = working_dtype(*(x for x in (leaf.grad, leaf.param) if x is not None))
    return jax.tree.map(lambda x: x.astype(dtype), (leaf.grad, leaf.param))


def specialized(task: Task, seed: random.Seed, dtype: Any) -> Task:
    """A task with its scalars in one leaf's precision, and with that leaf's seed."""

    def cast(x: Any) -> Any:
        if isinstance(x, float) or (is_float(x) and not jnp.iscomplexobj(x)):
            return jnp.asarray(x, jnp.finfo(dtype).dtype)
        return x

    rule, step = jax.tree.map(cast, (task.rule, task.step))
    step = step if step.seed is None else step._replace(seed=step.seed + seed)
    return task._replace(rule=rule, step=step)


class LiveSlots(MutableMapping[str, jax.Array]):
    """A rule's view of its slots. Assigning stores a value, and reading gives what is stored.

    An update made from the stored value does not need the old one, so the compiler can write each
    slot into its donated buffer.
    """

    def __init__(self, task: Task, leaf: Leaf) -> None:
        self.task, self.active, self.rows = task, leaf.active, leaf.rows
        self.stored: StoredSlots = jax.tree.map(task.storage.fetch, task.stored)
        if leaf.rows is not None:
            check_storage(task.rule, task.storage, task.stored)
            self.stored = jax.tree.map(lambda x: rows.take(x, leaf.rows), self.stored)
        self.arrays = {name: formats.decode(stored) for name, stored in self.stored.items()}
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
        if old.data.dtype.itemsize < 4:
            squares = before if self.task.rule.slots[name].nonnegative else None
            dither = random.slot_dither(count, name, value, squares, self.rows)
        new = formats.encode(value, old, dither, self.bounds.get(name))
        active = xla.opaque_true(count) if self.active is None else self.active
        self.stored[name] = xla.overwrite(active, new, old)
        self.arrays[name] = sharded_like(formats.decode(self.stored[name]), before)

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
        new = self.stored
        if self.rows is not None:
            new = jax.tree.map(lambda x, part: rows.put(x, self.rows, part), self.task.stored, new)
        return {name: self.task.storage.put_back(stored) for name, stored in new.items()}


def _new_bounds(
    task: Task, stored: StoredSlots, source: jax.Array, rescalings: list[Task]
) -> dict[str, jax.Array]:
    """Bound each row of a rule's new 8-bit slots, by running the rule on its inputs' bounds.

    The gradient's bound is taken before any clip, so that it shares the norm's pass.
    """
    bounds = {name: scale for name, (_, scale) in stored.items()}
    if not bounds or not all(is_float(bound) for bound in bounds.values()):
        return {}
    bound = formats.row_bound(source, next(iter(bounds.values())))
    for rule, _, step, _ in rescalings:
        bound = apply(rule, bound, {}, None, step)
    apply(task.rule, bound, bounds, None, task.step)
    return {name: bound.astype(jnp.float32) for name, bound in bounds.items()}
