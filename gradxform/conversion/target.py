"""The new state. The slots of our pipelines come from their plans, and only the rest is read."""

import functools

import jax

from gradxform.conversion.reading import interpret, key_of, read
from gradxform.conversion.records import Entry, Key, Record
from gradxform.engine.order import check_order
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.plan import Plan
from gradxform.engine.state import State
from gradxform.interop.optax_stage import OptaxStage
from gradxform.storage.formats import Stored
from gradxform.trees.paths import PyTree


class _Hollow(Plan):
    """A plan whose pipelines allocate no slots, since the saved ones are still in memory."""

    @functools.cached_property
    def inside(self) -> list[Plan]:
        return [_Hollow(stage, self.flat, leaves) for stage, leaves in self.stage.divide(self)]

    def init(self) -> PyTree:
        is_pipeline = isinstance(self.stage, Pipeline)
        return self.stage.init(Plan(self.stage, self.flat, {}) if is_pipeline else self)


class Target:
    """The records of a new state, and the arrays that will replace those of `init`."""

    def __init__(self, plan: Plan) -> None:
        self.slots: dict[Entry, Stored] = {}
        self.extras: dict[Key, jax.Array] = {}
        self.plans: dict[int, Plan] = {}  # by the id of each stage's state
        if isinstance(plan.stage, OptaxStage):
            self.state = plan.stage.tx.init(plan.flat.build(plan.flat.leaves))
        else:
            check_order(plan.routes.values())
            self.state = _Hollow(plan.stage, plan.flat, plan.leaves).init()
            # `freeze` shares the state of the stage inside it, which the walk yields first.
            self.plans = {id(state): part for part, state in list(plan.walk(self.state))[::-1]}
        self.records = read(self.state, plan.flat)
        for record in self.records:
            record.plan = self.plans.get(id(record.node))
            if record.plan and isinstance(record.plan.stage, Pipeline):
                _add_slots(record, record.plan, record.plan.stage)

    def build(self) -> PyTree:
        values = dict(self.extras)
        planned = {(entry.unit, entry.name): stored for entry, stored in self.slots.items()}
        for entry in (entry for entry in self.slots if entry.unit is None):
            fields = entry.field, f"{entry.field}_scale"
            for field, x in zip(fields, self.slots[entry], strict=True):
                values[*entry.record.where, field, *entry.key] = x

        def with_slots(node: PyTree) -> PyTree:
            plan = self.plans.get(id(node))
            if plan is None or not isinstance(plan.stage, Pipeline):
                return node
            return plan.stage.init(plan, lambda x, name: planned.get((x, name)) or x.initial(name))

        state = jax.tree.map(with_slots, self.state, is_leaf=lambda x: isinstance(x, State))
        return jax.tree.map_with_path(lambda path, x: values.get(key_of(path), x), state)


def _add_slots(record: Record, plan: Plan, stage: Pipeline) -> None:
    for index, fields in enumerate(stage.slot_fields()):
        for path, unit in plan.units[index].items():
            for slot in (field for field in fields if field.name in unit.slots):
                get, later = functools.partial(unit.initial, slot.name), stage.rules[index + 1 :]
                entry = Entry(record, slot.field, path, slot.name, get, (), unit, later)
                record.slots.setdefault(path, []).append(entry)
    interpret(record, plan.flat)
