"""A saved run. Each of its arrays is used at most once, and only some may be left unused."""

import collections
import warnings
from collections.abc import Container
from typing import Any

from gradxform.conversion import optax_dialect
from gradxform.conversion.reading import DISPOSABLE, DISPOSABLE_ARRAYS, read
from gradxform.conversion.records import WEIGHTS, WINDOW, Entry, Key, Record
from gradxform.trees.masks import near_paths
from gradxform.trees.paths import FlatTree, describe

AT_THE_END = "Run the old optimizer to the end of the window, and convert its state then"


class Saved:
    def __init__(self, state: Any, flat: FlatTree, optimizer: str | None, step: int | None) -> None:
        self.flat, self.records = flat, read(state, flat, optimizer)
        if "params" in (root := self.records[0]).fields and root.kind != "State" and root.slots:
            raise TypeError("`saved` holds the parameters too. Pass only the optimizer's state.")
        self.step, self.is_step_given = self._real_steps(step), step is not None
        self.entries = [entry for record in self.records for entry in record.entries]
        self.unused: dict[str, list[Entry]] = collections.defaultdict(list)
        for entry in self.entries + optax_dialect.implied(self.entries):
            self.unused[entry.path].append(entry)
        self._extras: dict[Key, list[Record]] = collections.defaultdict(list)
        for record in self.records:
            for name in record.extras:
                self._extras[name].append(record)

    def _real_steps(self, given: int | None) -> int:
        """The run's step. Counters outside `accumulate` count micro-batches, so use the deepest."""
        counters = [record for record in self.records if record.has("count")]
        counts = [(sum(x.has("micro_step") for x in r.lineage), r.count(0)) for r in counters]
        if given is None and not counts:
            raise ValueError(
                "The saved state does not count its steps, but schedules, noise and rounding "
                "depend on that count. Pass the number of updates so far as `step=`."
            )
        if given is not None and counts and given not in (count for _, count in counts):
            raise ValueError(f"`step` is {given}, but the saved state is at step {max(counts)[1]}.")
        return max(counts)[1] if given is None else given

    def take(self, target: Entry) -> Entry | None:
        """The first saved slot of this leaf that can fill `target`, and has filled no other."""
        new = target.record
        for source in self.unused[target.path]:
            if new.kind == "State":
                fits = optax_dialect.TRANSLATIONS.get(source.meaning) == target.meaning
            else:  # A state of optax's needs no interpreting if the saved one has the same form.
                fits = source.record.kind in (None, new.kind) and source.field == target.field
                fits &= source.record.fields.keys() == new.fields.keys()
            if fits or source.meaning == target.meaning:
                self.unused[target.path].remove(source)
                return source
        return None

    def take_extra(self, name: Key, place: Key, shape: tuple[int, ...]) -> Any:
        """The saved array of this name that is no slot, if there is one."""
        found = [record for record in self._extras[name] if record.place == place]
        if name != ("last_learning_rate",):  # Another group's rate would be wrong.
            found = found or self._extras[name]
        if not found:
            return None
        key, value = found[0].extras[name]
        self._extras[name].remove(found[0])
        if value.shape != shape:
            raise ValueError(
                f"The saved '{'/'.join(key)}' has shape {value.shape}, but `tx` needs {shape}. "
                "Keep the settings of the transform that saved it."
            )
        return value

    def count_without_slots(self, new: Record, places: Container[Key]) -> int:
        """The count for a record with no slots: that of the saved record in the same place.

        If there is none, it is that of the saved learning rates that no new record continues.
        """
        for old in self.records:
            if old.place == new.place and old.fields.keys() == new.fields.keys():
                return old.count(self.step)
        if self.is_step_given or not _has_rate(new):
            return self.step
        rates = list(filter(_has_rate, self.records))
        spare = [old for old in rates if not old.slots and old.place not in places]
        if len(counts := {old.count(self.step) for old in spare or rates}) > 1:
            raise ValueError(
                f"The saved groups are at the steps {sorted(counts)}, and '{'/'.join(new.place)}' "
                "in `tx` has no slots that tell which one it continues. Keep its group's pattern, "
                "or pass `step=`."
            )
        return min(counts, default=self.step)

    def check_nothing_is_lost(self, frozen: Container[str], restarted: Container[str]) -> None:
        left = [x for path, entries in self.unused.items() if path not in frozen for x in entries]
        for entry in left:
            what = f"The saved state has {entry.meaning} for {describe(entry.path)}"
            if entry.meaning == WINDOW and (calls := entry.record.number("micro_step")):
                raise open_window(entry.path, calls)
            if not entry.is_optimizers or entry.path in restarted:
                continue
            if entry.path not in self.flat.leaves:
                raise ValueError(
                    f"{what}, which `params` lacks. {near_paths(entry.path, self.flat.leaves)} "
                    "Rename that leaf in the saved state, or remove it there."
                )
            raise ValueError(
                f"{what}, and `tx` has no slot for it. Keep the optimizer that saved it, freeze "
                "the leaf, or set that slot to `None` in the saved state."
            )
        for name, records in ((name, x) for name, x in self._extras.items() if x):
            key, value = records[0].extras[name]
            # The slot of a leaf named "weight" must not pass for a wrapper's scalar.
            if name[0] not in (DISPOSABLE_ARRAYS if value.ndim else DISPOSABLE):
                raise ValueError(
                    f"`tx` has no place for the saved '{'/'.join(key)}'. If it is a leaf's slot, "
                    "give `params` the paths that they were saved with. Otherwise keep the "
                    "transform that saved it, or remove it from the saved state."
                )
        if any(entry.meaning in WEIGHTS for entry in left):
            warnings.warn(
                "The saved state holds averaged weights that the new optimizer does not keep. To "
                "use them, call `eval_params` on the saved state.",
                stacklevel=4,
            )


def open_window(path: str, calls: int) -> ValueError:
    return ValueError(
        f"This checkpoint was saved partway through a step: it has accumulated {calls} gradients "
        f"of {describe(path)}. {AT_THE_END}, or keep `accumulate` with `every` above {calls}."
    )


def _has_rate(record: Record) -> bool:
    """Whether its count may drive a learning rate: ours, or `optax.scale_by_schedule`."""
    return record.has("last_learning_rate") or record.fields.keys() == {"count"}
