"""Lifting a sequence of rules from one array to a tree."""

import collections
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradxform.engine.leaf import StoredSlots, init_leaf, update_leaf
from gradxform.engine.rule import Rule, Step
from gradxform.engine.stage import Context, Stage, new_counter, only
from gradxform.engine.state import State, make_state
from gradxform.numerics import random
from gradxform.numerics.formats import Stored, stored_dtypes
from gradxform.trees.checks import FRESH_STATE, check_slot, check_state_type
from gradxform.trees.paths import FlatTree, Leaves, describe


class Pipeline(Stage):
    """Rules that run one after another on each leaf, and share one state."""

    rules: tuple[Rule, ...]

    def slot_fields(self) -> list[dict[str, str]]:
        """For each rule, its slots' fields in the state. A second `mu` becomes `mu_2`."""
        uses = collections.Counter(["count", "last_learning_rate", "scales"])
        fields = []
        for rule in self.rules:
            uses.update(list(rule.slots))
            fields.append({n: n if uses[n] == 1 else f"{n}_{uses[n]}" for n in rule.slots})
        return fields

    def state_fields(self) -> tuple[str, ...]:
        has_rate = any(rule.role == "learning_rate" for rule in self.rules)
        has_scales = any(rule.slots and rule.storage_bits == 8 for rule in self.rules)
        slots = [field for fields in self.slot_fields() for field in fields.values()]
        return ("count", *["last_learning_rate"] * has_rate, *slots, *["scales"] * has_scales)

    def calls(self, state: Any) -> jax.Array:
        check_state_type(state, self.state_fields())
        return state.count

    def init(self, params: Leaves, flat: FlatTree) -> State:
        values: dict[str, Any] = {"count": new_counter(params, flat), "scales": {}}
        values["last_learning_rate"] = new_counter(params, flat, jnp.float32)
        for rule, fields in zip(self.rules, self.slot_fields(), strict=True):
            leaves = _leaves_of(rule, params, flat)
            stored = {path: init_leaf(rule, leaf) for path, leaf in leaves.items() if fields}
            for name, field in fields.items():
                values[field] = flat.build({p: s[name].data for p, s in stored.items()})
                values["scales"] |= _scales(field, {p: s[name] for p, s in stored.items()})
        if not flat.leaves:  # `optax.tree_map_params` takes a leaf here to mean "not parameters"
            values["scales"] = new_counter(params, flat, jnp.float32)
        return make_state({field: values[field] for field in self.state_fields()})

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, State]:
        check_state_type(state, self.state_fields())
        run = _Run(grads, state, context)
        rates = []
        for rule, fields in zip(self.rules, self.slot_fields(), strict=True):
            shared = run.add(rule, fields)
            if rule.role == "learning_rate":
                rates.append(shared)
        run.flush()

        values = state._asdict() | run.new_slots()
        values["count"] = context.commit(optax.safe_increment(state.count), state.count)
        if rates:
            rate = math.prod(rates) * (1 if context.lr_scale is None else context.lr_scale)
            rate = jnp.asarray(rate).astype(jnp.float32)
            values["last_learning_rate"] = context.commit(rate, state.last_learning_rate)
        return run.grads, make_state(values)


class _Run:
    """One update in progress. Rules queue up, and run leaf by leaf when their result is needed."""

    def __init__(self, grads: Leaves, state: Any, context: Context) -> None:
        self.grads, self.state, self.context = dict(grads), state, context
        self.queue: list[tuple[Rule, Step, dict[str, str], Leaves]] = []
        self.old: dict[str, FlatTree] = {}
        self.new: dict[str, dict[str, Stored]] = collections.defaultdict(dict)

    def add(self, rule: Rule, fields: dict[str, str]) -> Any:
        """Queue a rule, and return what it prepared for the whole tree."""
        if rule.needs_params and self.context.params is None:
            raise ValueError(
                f"{type(rule).__name__} needs the parameters: call `update(grads, state, params)`."
            )
        leaves = _leaves_of(rule, self.grads, self.context.flat)
        for field in fields.values():
            self.old[field] = FlatTree.of(getattr(self.state, field))
            dtypes = functools.partial(stored_dtypes, bits=rule.storage_bits)
            check_slot(field, self.old[field], leaves, self.context.flat, dtypes)
        count = jnp.asarray(self.state.count)

        def incoming() -> list[jax.Array]:
            self.flush()
            return [self.grads[path] for path in leaves]

        shared = rule.prepare(count, incoming)
        seed = random.step_seed(count, vars(rule)["key"]) if "key" in vars(rule) else None
        self.queue.append((rule, Step(count, shared, seed), fields, leaves))
        return shared

    def flush(self) -> None:
        """Run the queued rules."""
        for path in self.grads:
            try:
                self._advance(path)
            except (TypeError, ValueError) as error:
                error.add_note(f"This happened at {describe(path)}.")
                raise
        self.queue.clear()

    def new_slots(self) -> dict[str, Any]:
        """The state's slot fields after this update. A leaf without a gradient keeps its slots."""
        values = {}
        for field, old in self.old.items():
            values[field] = old.build(old.leaves | {p: s.data for p, s in self.new[field].items()})
            if scales := _scales(field, self.new[field]):
                values["scales"] = values.get("scales", self.state.scales) | scales
        return values

    def _advance(self, path: str) -> None:
        queue = [(rule, step, fields) for rule, step, fields, mine in self.queue if path in mine]
        if not queue:
            return
        self.grads[path], results = update_leaf(
            [(rule.for_leaf(path), step, self._read(path, fields)) for rule, step, fields in queue],
            self.grads[path],
            (self.context.params or {}).get(path),
            random.name_seed(path),
            self.context.active_and(self.context.active_leaves.get(path)),
        )
        for (_, _, fields), stored in zip(queue, results, strict=True):
            for name, field in fields.items():
                self.new[field][path] = stored[name]

    def _read(self, path: str, fields: dict[str, str]) -> StoredSlots:
        slots = {}
        for name, field in fields.items():
            data = self.old[field].leaves[path]
            scale = getattr(self.state, "scales", {}).get(f"{field}/{path}")
            if scale is None and data.dtype.itemsize == 1:
                raise ValueError(f"The state has no scale for its 8-bit `{field}`. {FRESH_STATE}")
            slots[name] = Stored(data, scale)
        return slots


def _leaves_of(rule: Rule, leaves: Leaves, flat: FlatTree) -> Leaves:
    return leaves if rule.mask is None else only(leaves, rule.mask.select(flat))


def _scales(field: str, stored: dict[str, Stored]) -> Leaves:
    return {f"{field}/{path}": s.scale for path, s in stored.items() if s.scale is not None}
