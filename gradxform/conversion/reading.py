"""Finding the records of a state, whether it has its types or is only nested dicts."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gradxform.conversion import optax_dialect
from gradxform.conversion.optax_dialect import our_name
from gradxform.conversion.records import AVERAGE, Entry, Key, Meaning, Record, X, Z, children
from gradxform.storage.formats import Stored
from gradxform.trees.paths import FlatTree, PyTree

TOTALS = ("mass", "weight_sum", "max_rate")  # the scalars that belong to averaged weights
# Settings and bookkeeping, which the new optimizer may do without.
DISPOSABLE_ARRAYS = {"records", "figures", *optax_dialect.DISPOSABLE_ARRAYS}
DISPOSABLE = {"count", "last_learning_rate", "skipped_steps", "micro_step", "weight", *TOTALS}
DISPOSABLE |= DISPOSABLE_ARRAYS | optax_dialect.DISPOSABLE_SCALARS


def read(state: PyTree, flat: FlatTree, optimizer: str | None = None) -> list[Record]:
    """The records of a state, outermost first. `flat` holds the parameters."""
    named = jax.tree.leaves_with_path(flat.build({path: path for path in flat.leaves}))
    paths = {key_of(key): path for key, path in named}

    def is_slot(found: dict[Key, Any]) -> bool:
        # A parameter may share its name with a state's field, but only a state has a counter.
        others = {our_name(key[-1]) for key in found.keys() - paths.keys() if key}
        return bool(found.keys() & paths.keys()) and others.isdisjoint({"count", "micro_step"})

    def visit(node: Any, where: Key, parent: Record | None) -> Iterator[Record]:
        place = tuple(name for name in where if our_name(name) != "inner")
        record, inside = Record(node, children(node), where, place, parent), {}
        is_state = not {"count", "inner"}.isdisjoint(map(our_name, record.fields))  # not groups
        for field, child in record.fields.items():
            found, name = _arrays(child), our_name(field, record.fields)
            if not found or _is_format(field, record.fields):
                continue
            if is_slot(found) and name not in DISPOSABLE:
                _add_slot(record, field, paths)
            elif () in found or (is_state and name in DISPOSABLE_ARRAYS):
                record.extras |= {(name, *k): ((*where, field, *k), x) for k, x in found.items()}
                record.first_count += optax_dialect.FIRST_COUNTS.get(field, 0)
            else:
                inside[field] = child
        if parent and where[-1] == "weights":  # Our wrappers keep the totals one level up.
            record.extras |= {(n,): parent.extras.pop((n,)) for n in TOTALS if parent.has(n)}
        interpret(record, flat, optimizer)
        yield record
        for field, child in inside.items():
            yield from visit(child, (*where, field), record)

    return list(visit(state, (), None))


def interpret(record: Record, flat: FlatTree, optimizer: str | None = None) -> None:
    """Give each slot its meaning. A window's mean gradient has it already."""
    for path, entries in () if record.has("micro_step") else record.slots.items():
        for entry in entries:
            entry.meaning = _meaning(entry)
            entry.meaning = optax_dialect.meaning(entry, optimizer)
        shape = getattr(flat.leaves.get(path), "shape", None)
        record.slots[path] = optax_dialect.without_placeholders(entries, shape)


def key_of(path: jax.tree_util.KeyPath) -> Key:
    """A path in a pytree, as strings. Flax's boxes may come and go, so their "value" is dropped."""
    key = [jax.tree_util.keystr((part,), simple=True) for part in path]
    while key[-1:] == ["value"]:
        key.pop()
    return tuple(key)


def _meaning(entry: Entry) -> Meaning:
    """What a slot of this name holds in gradxform. The names beside it tell."""
    record, name = entry.record, entry.name
    names = {other.name for other in record.slots[entry.path]}
    if name in ("z", "average") and any(map(record.has, TOTALS)):
        return Z if name == "z" else X if "z" in names else AVERAGE
    if name not in ("mu", "nu"):
        return Meaning(name)
    if "variance" in names:
        return Meaning(name, optax_dialect.MEAN_SQUARE.owner)
    return Meaning(name, "Adam" if {"mu", "nu"} <= names else "Lion" if name == "mu" else "RMSProp")


def _arrays(node: Any) -> dict[Key, Any]:
    pairs = jax.tree.leaves_with_path(node)
    return {key_of(path): x if hasattr(x, "shape") else np.asarray(x) for path, x in pairs}


def _is_format(name: str, fields: dict[str, Any]) -> bool:
    """Tell the fields that belong to a compressed slot. Release 0.1.0 had one, `scales`."""
    slot, _, suffix = name.rpartition("_")
    is_named = name == "scales" or (slot in fields and suffix in ("16bit", "scale"))
    return is_named and () in _arrays(fields.get("count"))  # Otherwise it names a group.


def _add_slot(record: Record, field: str, paths: dict[Key, str]) -> None:
    scales = _arrays(record.fields.get(f"{field}_scale"))
    first_scales = {"/".join(key): x for key, x in _arrays(record.fields.get("scales")).items()}
    for key, data in _arrays(record.fields[field]).items():
        path, name = paths.get(key, "/".join(key)), re.sub(r"_\d+$", "", field)
        get = functools.partial(Stored, data, scales.get(key, first_scales.get(f"{field}/{path}")))
        record.slots.setdefault(path, []).append(Entry(record, field, path, name, get, key))
