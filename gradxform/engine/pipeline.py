"""A sequence of rules as a stage: lifting them from one array to a tree."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradxform.engine.context import Context
from gradxform.engine.fields import SlotField
from gradxform.engine.plan import Plan
from gradxform.engine.rule import Rule
from gradxform.engine.run import Run
from gradxform.engine.stage import Held, Stage
from gradxform.engine.state import State, make_state
from gradxform.engine.units import Unit
from gradxform.storage.formats import Stored
from gradxform.storage.policy import Storage
from gradxform.trees.checks import check_state_type
from gradxform.trees.paths import Leaves, only


class Pipeline(Stage):
    """Rules that run one after another on each leaf, and share one state."""

    rules: tuple[Rule, ...]
    storages: tuple[Storage, ...]  # one for each rule

    def __post_init__(self) -> None:
        self.slot_fields()  # Making each `Slot` checks its settings, before there is a tree.

    @classmethod
    def of(cls, *rules: Rule) -> "Pipeline":
        return cls(rules, (Storage(),) * len(rules))

    def own_rules(self) -> Iterable[tuple[Rule, Storage]]:
        return zip(self.rules, self.storages, strict=True)

    def slot_fields(self) -> list[list[SlotField]]:
        """Each rule's slots. A second `mu` gets the field `mu_2`."""
        uses = collections.Counter(["count", "last_learning_rate", "records", "scales"])

        def field(name: str, slot: Any, storage: Storage) -> SlotField:
            uses[name] += 1
            unique = name if uses[name] == 1 else f"{name}_{uses[name]}"
            return SlotField(name, unique, storage.bits_of(slot), slot.axes is None)

        return [
            [field(*x, storage) for x in rule.slots.items()] for rule, storage in self.own_rules()
        ]

    def state_fields(self) -> tuple[str, ...]:
        slots = [name for own in self.slot_fields() for field in own for name in field.fields]
        rate, records = (bool(self._with_role(role)) for role in ("learning_rate", "record"))
        return ("count", *["last_learning_rate"] * rate, *slots, *["records"] * records)

    def held(self, plan: Plan, state: Any) -> Iterator[Held]:
        for units, fields in zip(plan.units, self.slot_fields(), strict=True):
            for field in fields:
                for path, stored in field.read(state, units, plan.flat).items():
                    unit = units[path]
                    is_whole = unit.matrix and not field.is_leaf_shaped  # such as SOAP's factors
                    axes = [None if is_whole else axis for axis in unit.slot_axes(field.name)]
                    yield Held(path, field.field, stored, axes, unit.storage)

    def calls(self, state: Any) -> jax.Array:
        check_state_type(state, self.state_fields())
        return state.count

    steps = calls

    def init(self, plan: Plan, fill: Callable[[Unit, str], Stored] = Unit.initial) -> State:
        """The state at step zero, in which `fill(unit, name)` gives each slot."""
        values: dict[str, Any] = {
            "count": plan.zero(),
            "last_learning_rate": plan.zero(jnp.float32),
        }
        values["records"] = {
            vars(r)["name"]: plan.zero(jnp.float32) for r in self._with_role("record")
        }
        for units, fields in zip(plan.units, self.slot_fields(), strict=True):
            for field in fields:
                stored = {p: fill(x, field.name) for p, x in units.items() if field.name in x.slots}
                values |= field.build(stored, units, plan)
        return make_state({name: values[name] for name in self.state_fields()}, bool(plan.half))

    def update(self, plan: Plan, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, Any]:
        # optax's stateless transforms accept any state, and programs rely on that.
        is_empty = state is None or type(state) is optax.EmptyState
        is_stateless = is_empty and not any(self.slot_fields())
        run = Run(plan, grads, state, None if is_stateless else self.calls(state), context)
        rates, records = [], {}
        for rule, units, fields in zip(self.rules, plan.units, self.slot_fields(), strict=True):
            shared = run.add(rule, units, fields)
            if rule.role == "learning_rate":
                rates.append(shared)
            elif rule.role == "record":
                name = vars(rule)["name"]
                records[name] = shared * context.lr_scale.yet_to_apply(name, units)
        updates, slots = run.finish()
        if is_stateless:
            return updates, state

        scalars = {"count": optax.safe_increment(state.count), "records": records}
        scalars["last_learning_rate"] = math.prod(rates) * context.lr_scale.factor
        old = only(state._asdict(), scalars)
        new = jax.tree.map(context.gate.commit, only(scalars, old), old)
        return updates, state._replace(**slots, **new)

    def _with_role(self, role: str) -> list[Rule]:
        return [rule for rule in self.rules if rule.role == role]
