"""How `convert` sees any state, saved or new: as records, each with some slots and some scalars."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.engine.plan import Plan
from gradxform.engine.rule import Rule
from gradxform.engine.units import Unit
from gradxform.storage.formats import Stored

Key = tuple[str, ...]


class Meaning(NamedTuple):
    """What a slot holds. Its name alone may not tell, since Adam and Lion both keep a `mu`."""

    name: str
    owner: str = ""

    def __str__(self) -> str:
        return f"{self.owner}'s `{self.name}`" if self.owner else f"`{self.name}`"


WINDOW, AVERAGE = Meaning("mean", "accumulate"), Meaning("average", "average")
X, Z = Meaning("average", "schedule_free"), Meaning("z", "schedule_free")
WEIGHTS = {AVERAGE, X, Z}


@dataclasses.dataclass(eq=False)
class Entry:
    """One slot of one leaf. In a new state, `get` gives what `init` would put there."""

    record: "Record"
    field: str
    path: str
    name: str  # in its rule, such as `trace` for the field `trace_2`
    get: Callable[[], Stored]
    key: Key = ()  # where it lies within its field, if it was read
    unit: Unit | None = None  # if it comes from a plan
    later_rules: tuple[Rule, ...] = ()  # the rules after the unit's in its pipeline
    meaning: Meaning = WINDOW

    @property
    def is_optimizers(self) -> bool:
        """Whether it belongs to an optimizer, and not to a wrapper around one."""
        return self.meaning.owner not in ("accumulate", "average", "schedule_free")


@dataclasses.dataclass(eq=False)
class Record:
    """One node of a state: a named tuple, a chain's tuple or a dict of groups."""

    node: Any
    fields: dict[str, Any]
    where: Key
    place: Key  # `where` without the `inner` keys, so that adding a wrapper does not change it
    parent: "Record | None"
    plan: Plan | None = None  # of the stage that keeps it, in a new state
    slots: dict[str, list[Entry]] = dataclasses.field(default_factory=dict)  # by path
    # All other arrays by our names for them, each with its key in the whole state.
    extras: dict[Key, tuple[Key, Any]] = dataclasses.field(default_factory=dict)
    first_count: int = 0

    @property
    def kind(self) -> str | None:
        """The name of its type, unless a checkpoint library has forgotten it."""
        return type(self.node).__name__ if hasattr(self.node, "_fields") else None

    @property
    def entries(self) -> list[Entry]:
        return [entry for entries in self.slots.values() for entry in entries]

    @property
    def lineage(self) -> list["Record"]:
        """This record, and each one around it."""
        return [self, *(self.parent.lineage if self.parent else [])]

    def has(self, name: str) -> bool:
        return (name,) in self.extras

    def number(self, name: str, default: float = 0) -> Any:
        return np.asarray(self.extras[name,][1]).item() if self.has(name) else default

    def count(self, default: int) -> int:
        """The steps taken, by its own counter or else the nearest one around it."""
        counters = (record for record in self.lineage if record.has("count"))
        return next((int(x.number("count")) - x.first_count for x in counters), default)


def children(node: Any) -> dict[str, Any]:
    """A node's children by name, in the same order whichever library restored it."""
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    named = {jax.tree_util.keystr(key, simple=True): child for key, child in pairs if key}
    return dict(sorted(named.items(), key=lambda item: item[0].zfill(9 * item[0].isdigit())))


def learning_rate(rules: Iterable[Rule], count: int) -> float:
    """The rate of the step that follows `count` others, or zero if these rules have none."""
    rates = [rule._rate(jnp.asarray(count)) for rule in rules if rule.role == "learning_rate"]
    return float(math.prod(rates)) if rates else 0.0
