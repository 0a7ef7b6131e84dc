"""Running rules on one leaf. Both entry points are jitted, so each shape is traced only once."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.engine.rule import Rule, Step
from gradxform.numerics import random
from gradxform.numerics.dtypes import is_float, widen, working_dtype
from gradxform.numerics.elementwise import keep_squarable
from gradxform.numerics.formats import Full, Stored, format_for, format_of
from gradxform.numerics.sharding import full_like, sharded_like, zero_beside
from gradxform.trees.checks import check_rule_output

StoredSlots = dict[str, Stored]


@jax.jit
def init_leaf(rule: Rule, param: jax.Array) -> StoredSlots:
    """The slots of one rule for one parameter, on the parameter's devices."""
    storage, stored = format_for(param, rule.storage_bits), {}
    for name, slot in rule.slots.items():
        initial = jnp.asarray(slot.initial, jnp.finfo(working_dtype(param)).dtype)
        dtype, to_nearest = storage.dtype(param, slot.nonnegative), jnp.uint32(2**31)
        data, scale = storage.pack(initial, initial, dtype, to_nearest)
        scale = None if scale is None else zero_beside(param, scale.dtype) + scale
        stored[name] = Stored(full_like(param, data), scale)
    return stored


@jax.jit
def update_leaf(
    program: list[tuple[Rule, Step, StoredSlots]],
    grad: jax.Array,
    param: jax.Array | None,
    leaf_seed: random.Seed,
    active: jax.Array | None,
) -> tuple[jax.Array, list[StoredSlots]]:
    """Pass a gradient through some rules. Where `active` is false, their slots do not change."""
    dtype = working_dtype(grad) if param is None else working_dtype(grad, param)
    grad, param = grad.astype(dtype), None if param is None else param.astype(dtype)
    new_slots = []
    for rule, step, stored in program:
        rule, step = _cast_floats((rule, step), jnp.finfo(dtype).dtype)
        step = step._replace(seed=None if step.seed is None else step.seed + leaf_seed)
        gate = step.count >= 0 if active is None else active
        slots = LiveSlots(rule, dict(stored), grad, step.count, gate)
        if any(slot.nonnegative for slot in rule.slots.values()):
            grad = keep_squarable(grad)
        result = rule.update(grad, slots, param, step)
        check_rule_output(rule, "return", result, grad)
        grad = result.astype(dtype)
        new_slots.append(slots.stored)
    return grad, new_slots


class LiveSlots(MutableMapping[str, jax.Array]):
    """A rule's view of its slots. Assigning stores a value, and reading gives what is stored.

    An update made from the stored value has no use for the old one, so the compiler overwrites
    each slot in place. XLA:CPU would rather recompute the stored value from a copy of the old one,
    unless it comes from a choice between two arrays. So every store is gated, if only by a
    condition that always holds.
    """

    def __init__(
        self, rule: Rule, stored: StoredSlots, grad: jax.Array, count: Any, active: jax.Array
    ) -> None:
        self.rule, self.stored, self.grad = rule, stored, grad
        self.count, self.active = count, active

    def __getitem__(self, name: str) -> jax.Array:
        stored = self._find(name)
        return format_of(stored).unpack(stored)

    def __setitem__(self, name: str, value: jax.Array) -> None:
        old, dither = self._find(name), None
        check_rule_output(self.rule, f"set slot '{name}' to", value, self.grad)
        if self.rule.slots[name].nonnegative:  # an infinite gradient must not pass for a large one
            value = jnp.where(jnp.isfinite(sharded_like(self.grad, value)), value, jnp.nan)
        value = sharded_like(widen(value), old.data)
        if not isinstance(format_of(old), Full):
            dither = random.even_bits(self.count, name, value)
        new = format_of(old).pack(value, self[name], old.data.dtype, dither)
        self.stored[name] = jax.tree.map(lambda a, b: jnp.where(self.active, a, b), new, old)

    def __delitem__(self, name: str) -> None:
        raise TypeError("A rule cannot delete a slot.")

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def _find(self, name: str) -> Stored:
        if name not in self.stored:
            raise KeyError(
                f"{type(self.rule).__name__} has no slot '{name}', only {list(self)}. "
                f"Declare it in the class: slots = {{'{name}': gx.Slot()}}."
            )
        return self.stored[name]


def _cast_floats(tree: Any, dtype: Any) -> Any:
    def cast(x: Any) -> Any:
        return x.astype(dtype) if is_float(x) and not jnp.iscomplexobj(x) else x

    return jax.tree.map(cast, tree)
