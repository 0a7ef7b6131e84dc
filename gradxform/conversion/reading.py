"""Any optimizer state as a list of records, whether it has its types or is only nested dicts."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gradxform.trees.paths import FlatTree, PyTree

Key = tuple[str, ...]

_COUNTERS = {"count": 0, "steps": 0, "gradient_step": 0, "step_count": 1}  # with their first values
_POSITIONS = ("micro_step", "mini_step")  # within a window of accumulation
_INSIDES = ("inner", "inner_state", "inner_states", "inner_opt_state")
_SYNONYMS = {
    "mini_step": "micro_step",
    "total_notfinite": "skipped_steps",
    "max_lr": "max_rate",
}
_VECTORS = {"hyperparams", "ns_coeffs", "rng_key", "skip_state"}
TOTALS = {("mass",), ("weight_sum",), ("max_rate",)}  # the scalars that belong to averaged weights
# Settings, which the new optimizer has its own of, and the bookkeeping of wrappers.
_DISPOSABLE = {
    *_SYNONYMS,
    *_SYNONYMS.values(),
    *_VECTORS,
    *("b1", "last_learning_rate", "records", "weight", "weight_sum", "mass"),
    *("last_finite", "notfinite_count"),
}


@dataclasses.dataclass(eq=False)
class Cell:
    """One array of a state, which can be replaced in place."""

    value: Any


@dataclasses.dataclass(eq=False)
class Entry:
    """One slot of one leaf."""

    record: "Record"
    field: str
    path: str
    data: Cell
    scale: Cell | None  # of 8-bit codes

    @property
    def name(self) -> str:
        """The slot's name in its rule: `trace` for the field `trace_2`."""
        return re.sub(r"_\d+$", "", self.field)


@dataclasses.dataclass(eq=False)
class Record:
    """One node of a state: a named tuple, a chain's tuple or a dict of groups."""

    node: Any
    where: Key
    parent: "Record | None"
    fields: dict[str, Any]
    counter: str | None = None  # the field that counts steps
    slots: dict[str, list[Entry]] = dataclasses.field(default_factory=dict)  # by path
    extras: dict[Key, Cell] = dataclasses.field(default_factory=dict)  # all other arrays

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

    @property
    def place(self) -> Key:
        """Where it is, whichever wrappers are around it."""
        return tuple(key for key in self.where if key not in _INSIDES)

    @property
    def totals(self) -> dict[Key, Cell]:
        """The scalars of the averaged weights in its slots. Our wrappers keep them one level up."""
        around = self.parent.extras if self.parent else {}
        return {key: cell for key, cell in (around | self.extras).items() if key in TOTALS}

    @property
    def has_rate(self) -> bool:
        """Whether its count may drive a learning rate: ours, or `optax.scale_by_schedule`."""
        return "last_learning_rate" in self.fields or self.fields.keys() == {"count"}

    @property
    def is_window(self) -> bool:
        return any(name in self.fields for name in _POSITIONS)

    @property
    def depth(self) -> int:
        """The number of accumulation windows that its count runs inside."""
        return sum(record.is_window for record in self.lineage)

    @property
    def count(self) -> int | None:
        """The steps taken, by its own counter or else the nearest one around it."""
        if self.counter is None:
            return self.parent.count if self.parent else None
        return int(cells(self.fields[self.counter])[()].value) - _COUNTERS[self.counter]

    def counter_at(self, count: int) -> tuple[Cell, int]:
        """The counter, and what it holds after `count` steps."""
        assert self.counter is not None
        return cells(self.fields[self.counter])[()], count + _COUNTERS[self.counter]

    def number(self, name: str) -> Any:
        return np.asarray(self.extras[name,].value).item()


def is_disposable(key: Key, cell: Cell) -> bool:
    """Whether a saved array may go. The slot of a leaf named "weight" is no wrapper's scalar."""
    return key[0] in (_VECTORS if cell.value.ndim else _DISPOSABLE)


def in_cells(state: PyTree) -> PyTree:
    return jax.tree.map(lambda x: Cell(x if hasattr(x, "shape") else np.asarray(x)), state)


def read(tree: PyTree, flat: FlatTree) -> list[Record]:
    """The records in a tree of cells, outermost first. `flat` holds the parameters."""
    names = flat.build({path: Cell(path) for path in flat.leaves})
    paths = {key: cell.value for key, cell in cells(names).items()}

    def is_slot(found: dict[Key, Cell]) -> bool:
        # A parameter may share its name with a state's field, such as "weight". A state counts.
        others = {name for key in found.keys() - paths.keys() for name in key[-1:]}
        return bool(found.keys() & paths.keys()) and others.isdisjoint({*_COUNTERS, *_POSITIONS})

    def visit(node: Any, where: Key, parent: Record | None) -> Iterator[Record]:
        record, inside = Record(node, where, parent, children(node)), {}
        for name, child in record.fields.items():
            found = cells(child)
            if _is_format(name, record.fields):
                continue
            # `reduce_on_plateau` has a `count` of losses, not of steps.
            if name in _COUNTERS and () in found and "plateau_count" not in record.fields:
                record.counter = name
            elif is_slot(found) and name not in _DISPOSABLE:
                _add_slot(record, name, paths)
            elif () in found or name in ("hyperparams", "records", "skip_state"):
                record.extras |= {(_SYNONYMS.get(name, name), *k): x for k, x in found.items()}
            else:
                inside[name] = child
        _drop_placeholders(record, flat)
        yield record
        for name, child in inside.items():
            yield from visit(child, (*where, name), record)

    return list(visit(tree, (), None))


def children(node: Any) -> dict[str, Any]:
    """A node's children by name, in one order whichever library restored it."""
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    named = {jax.tree_util.keystr(key, simple=True): child for key, child in pairs if key}
    return dict(sorted(named.items(), key=lambda item: item[0].zfill(9 * item[0].isdigit())))


def cells(node: Any) -> dict[Key, Cell]:
    """All cells within a node. Flax's boxes may come and go, so their "value" is left out."""
    found = {}
    for path, cell in jax.tree.leaves_with_path(node):
        key = [jax.tree_util.keystr((part,), simple=True) for part in path]
        while key[-1:] == ["value"]:
            key.pop()
        found[tuple(key)] = cell
    return found


def _is_format(name: str, fields: dict[str, Any]) -> bool:
    """Tell the fields that belong to a compressed slot. Release 0.1.0 had one, `scales`."""
    slot, _, suffix = name.rpartition("_")
    is_named = name == "scales" or (slot in fields and suffix in ("16bit", "scale"))
    return is_named and () in cells(fields.get("count"))  # or it is the name of a group


def _add_slot(record: Record, field: str, paths: dict[Key, str]) -> None:
    scales = cells(record.fields.get(f"{field}_scale"))
    first_scales = {"/".join(key): x for key, x in cells(record.fields.get("scales")).items()}
    for key, data in cells(record.fields[field]).items():
        path = paths.get(key, "/".join(key))
        scale = scales.get(key) or first_scales.get(f"{field}/{path}")
        record.slots.setdefault(path, []).append(Entry(record, field, path, data, scale))


def _drop_placeholders(record: Record, flat: FlatTree) -> None:
    """optax's Adafactor keeps one zero in each slot that a leaf does not use."""
    for path, entries in record.slots.items():
        if [entry.field for entry in entries] == ["v", "v_col", "v_row"]:
            is_whole = entries[0].data.value.shape == getattr(flat.leaves.get(path), "shape", None)
            record.slots[path] = entries[:1] if is_whole else entries[1:]
