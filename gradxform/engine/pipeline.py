"""Lifting a sequence of rules from one array to a tree."""

import collections
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradxform.engine.columns import Column
from gradxform.engine.rule import Rule
from gradxform.engine.run import Run, selected
from gradxform.engine.stage import Context, Role, Stage, new_counter
from gradxform.engine.state import State, make_state
from gradxform.storage.formats import Stored
from gradxform.storage.policy import Storage
from gradxform.trees.checks import check_state_type
from gradxform.trees.paths import FlatTree, Leaves


class Pipeline(Stage):
    """Rules that run one after another on each leaf, and share one state."""

    rules: tuple[Rule, ...]
    storages: tuple[Storage, ...]  # one for each rule

    @classmethod
    def of(cls, *rules: Rule) -> "Pipeline":
        return cls(rules, (Storage(),) * len(rules))

    def columns(self) -> list[list[Column]]:
        """Each rule's slots. A second `mu` gets the field `mu_2`."""
        uses, columns = collections.Counter(["count", "last_learning_rate", "scales"]), []
        for rule, storage in zip(self.rules, self.storages, strict=True):
            uses.update(list(rule.slots))
            fields = {
                name: name if uses[name] == 1 else f"{name}_{uses[name]}" for name in rule.slots
            }
            columns.append([Column(rule, storage, *item) for item in fields.items()])
        return columns

    def state_fields(self) -> tuple[str, ...]:
        slots = [field for rule in self.columns() for column in rule for field in column.fields]
        rate, records = (bool(self._with_role(role)) for role in ("learning_rate", "record"))
        return ("count", *["last_learning_rate"] * rate, *slots, *["records"] * records)

    def roles(self, paths: set[str], flat: FlatTree | None) -> Iterator[tuple[Role, str, set[str]]]:
        for rule in self.rules:
            role = rule.role or ("direction" if rule.slots else None)
            if role is not None and role != "record":
                chosen = paths if flat is None else selected(rule, dict.fromkeys(paths), flat)
                yield role, type(rule).__name__, set(chosen)

    def calls(self, state: Any) -> jax.Array:
        check_state_type(state, self.state_fields())
        return state.count

    steps = calls

    def init(self, params: Leaves, flat: FlatTree) -> State:
        return self.build(params, flat, lambda column, leaves: column.initial(leaves, flat))

    def build(self, params: Leaves, flat: FlatTree, fill: Any) -> State:
        """A state at step zero, in which `fill(column, its parameters)` gives each column."""
        zero = functools.partial(new_counter, params, flat)
        values: dict[str, Any] = {"count": zero(), "last_learning_rate": zero(jnp.float32)}
        values["records"] = {vars(r)["name"]: zero(jnp.float32) for r in self._with_role("record")}
        for rule, columns in zip(self.rules, self.columns(), strict=True):
            leaves = selected(rule, params, flat)
            for column in columns:
                stored: dict[str, Stored] = fill(column, leaves)
                values |= column.build(stored, flat, zero)
        return make_state({field: values[field] for field in self.state_fields()})

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, Any]:
        # optax's stateless transforms accept any state, and programs rely on that.
        is_stateless = (state is None or type(state) is optax.EmptyState) and not any(
            self.columns()
        )
        count = None if is_stateless else jnp.asarray(self.calls(state))
        run = Run(grads, state, count, context)
        rates, records = [], {}
        for rule, storage, columns in zip(self.rules, self.storages, self.columns(), strict=True):
            shared = run.add(rule, storage, columns)
            if rule.role == "learning_rate":
                rates.append(shared)
            elif rule.role == "record":  # after the learning rate, the norm is that of the step
                factor = context.rate_factor if rates or context.is_step else 1
                records[vars(rule)["name"]] = shared * factor
        updates, slots = run.finish()
        if is_stateless:
            return context.scaled(updates), state

        scalars = {"count": optax.safe_increment(state.count), "records": records}
        scalars["last_learning_rate"] = math.prod(rates) * context.rate_factor
        values = state._asdict() | slots
        for field in values.keys() & scalars.keys():
            values[field] = jax.tree.map(context.commit, scalars[field], values[field])
        return context.scaled(updates), make_state(values)

    def _with_role(self, role: str) -> list[Rule]:
        return [rule for rule in self.rules if rule.role == role]


def only_records(stage: Stage) -> bool:
    """Whether a stage passes on every update as it is."""
    return isinstance(stage, Pipeline) and all(rule.role == "record" for rule in stage.rules)
