"""`convert`: read the saved state and a new one alike, and fill the new one from the saved."""

import collections
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.conversion import arrays, errors, meanings
from gradxform.conversion.meanings import TRANSLATIONS, WEIGHTS, WINDOW, meaning
from gradxform.conversion.reading import TOTALS, Cell, Entry, Record, in_cells, is_disposable, read
from gradxform.engine.plan import Plan
from gradxform.interop.optax_stage import OptaxStage
from gradxform.interop.transformation import as_stage
from gradxform.numerics.arguments import check_count
from gradxform.trees.arrays import as_arrays
from gradxform.trees.paths import FlatTree, PyTree


def convert(
    saved: Any, tx: Any, params: PyTree, *, optimizer: str | None = None, step: int | None = None
) -> Any:
    """The state with which `tx` continues the run that `saved` comes from.

    `saved` is a state of optax's or of any release of gradxform, or the nested dicts that Orbax or
    `flax.serialization` return without a template. Width, wrappers, groups and frozen leaves may
    all differ in `tx`. A slot with no source or nowhere to go is an error. The result is laid out
    on devices as `tx.init(params)` is, and shares with `saved` the arrays that need no change.

    Give `step` if `saved` has no count, and `optimizer`, such as "rmsprop" or "sgd", if an error
    asks for it.

    >>> params, old = jnp.ones(1000), optax.adam(0.1)
    >>> _, saved = old.update(params, old.init(params))
    >>> state = gx.convert(saved, gx.compress(gx.adam(0.1), bits=8), params)
    >>> int(state.count), state.mu.nbytes
    (1, 1000)
    """
    if optimizer not in (None, *meanings.OPTIMIZERS):
        raise ValueError(f"`optimizer` must be one of {meanings.OPTIMIZERS}, but is {optimizer!r}.")
    if step is not None:
        check_count("step", step := np.asarray(step).item(), minimum=0)
    with jax.numpy_dtype_promotion("standard"):
        conversion = _Conversion(saved, tx, as_arrays(params), optimizer, step)
        try:
            return conversion.run()
        except ValueError as error:
            if any(
                r.kind == "State" and id(r.node) not in conversion.stages for r in conversion.new
            ):
                error.add_note(errors.FREEZE_IS_HIDDEN)
            raise


class _Conversion:
    def __init__(
        self, saved: Any, tx: Any, params: PyTree, optimizer: str | None, step: int | None
    ) -> None:
        stage, self.flat = as_stage(tx), FlatTree.of(params)
        self.plan = Plan.of(stage, self.flat)
        self.waiting = {path: x for path, x in self.plan.leaves.items() if x.first_step}
        self.saved = read(in_cells(saved), self.flat)
        errors.check_is_state(saved, self.saved)
        self.step, self.is_step_given = _step(self.saved, step), step is not None
        self.meanings = {e: meaning(e, optimizer) for record in self.saved for e in record.entries}
        self.unused: dict[str, list[Entry]] = collections.defaultdict(list)
        for entry in self.meanings:
            self.unused[entry.path].append(entry)
        self.extras = [(r, key, cell) for r in self.saved for key, cell in r.extras.items()]
        # The leaves that the saved optimizer has slots for.
        self.known = {e.path for e, was in self.meanings.items() if was not in (WINDOW, *WEIGHTS)}
        self.restarted: set[str] = set()
        self.idle: list[str] = []  # leaves that have had no gradient, perhaps under `until`
        self.stages: dict[int, Any] = {}  # by the id of their states, outside optax's wrappers
        if isinstance(stage, OptaxStage):
            self.state = in_cells(tx.init(params))
        else:
            omitted = frozenset(self.known - self.waiting.keys())
            self.state = in_cells(arrays.outline(stage, params, omitted))
            # `freeze` shares the state of the stage inside it, which the walk yields first.
            parts = list(self.plan.walk(self.state))[::-1]
            self.stages = {id(part.state): part.plan.stage for part in parts}
        self.new = read(self.state, self.flat)

    def run(self) -> Any:
        new_groups = list(filter(self.is_new_group, self.new))
        for record in self.new:
            if not any(group in record.lineage for group in new_groups):
                self.fill(record)
        self.check_nothing_is_left()
        if self.idle:
            warnings.warn(errors.never_stepped(self.idle[0], self.step), stacklevel=3)
        return jax.tree.map(lambda cell: cell.value, self.state)

    def is_new_group(self, group: Record) -> bool:
        """Tell a group of leaves that the saved state lacks. It stays as `init` made it."""
        if group.parent is None or type(group.parent.node) is not dict:
            return False
        entries = [e for record in self.new if group in record.lineage for e in record.entries]
        paths = {e.path for e in entries if meaning(e) not in (WINDOW, *WEIGHTS)}
        return bool(paths) and paths.isdisjoint(self.known | self.waiting.keys())

    def fill(self, record: Record) -> None:
        sources = {entry: source for entry in record.entries if (source := self.take(entry))}
        wanted = set(map(meaning, record.entries))
        if wanted and wanted <= set(WEIGHTS) and not sources:
            return  # a new average starts now, from the parameters
        counts = [self.count(source.record) for source in sources.values()]
        count = max(counts) if counts else self.count_without_slots(record)
        if record.counter:
            _set(*record.counter_at(count))
        if record.is_window:
            self.fill_window(record, sources)
        elif wanted <= set(WEIGHTS):
            self.fill_weights(record, sources)
        else:
            for entry in record.entries:
                self.fill_slot(entry, sources.get(entry), count)
        self.fill_extras(record, count)

    def take(self, target: Entry) -> Entry | None:
        """The first saved slot of this leaf that can fill `target`, and has filled no other."""
        wanted, record = meaning(target), target.record
        is_ours = record.kind == "State"
        accepted = (wanted, *TRANSLATIONS.get(wanted, ())) if is_ours else (wanted,)
        for source in self.unused[target.path]:
            is_same = source.record.kind in (None, record.kind) and source.field == target.field
            is_same &= not is_ours and source.record.fields.keys() == record.fields.keys()
            if is_same or self.meanings[source] in accepted:
                errors.check_fits(source, target, self.flat)
                self.unused[target.path].remove(source)
                return source
        return None

    def count_without_slots(self, record: Record) -> int:
        """With no slot to follow, go by the record's place, or else by the other learning rates."""
        if twin := self.twin(record):
            return self.count(twin)
        if self.is_step_given or not record.has_rate:
            return self.step
        rates, taken = [r for r in self.saved if r.has_rate], list(map(self.twin, self.new))
        spare = [r for r in rates if not r.slots and r not in taken]
        if len(counts := set(map(self.count, spare or rates))) > 1:
            raise errors.count_is_unclear(record, counts)
        return min(counts, default=self.step)

    def twin(self, record: Record) -> Record | None:
        """The saved record in the same place."""
        alike = (r for r in self.saved if r.fields.keys() == record.fields.keys())
        return next((r for r in alike if r.place == record.place), None)

    def count(self, saved: Record) -> int:
        return self.step if (count := saved.count) is None else count

    def fill_slot(self, target: Entry, source: Entry | None, count: int) -> None:
        path, record = target.path, target.record
        leaf = self.waiting.get(path)
        wait = None if leaf is None else leaf.first_step if record.depth else leaf.first_call
        if wait is not None and wait >= count:  # the leaf has yet to start, and does so afresh
            self.restarted.add(path)
            return
        if source is None:
            raise errors.no_source(target, count, self.meanings, self.stages.get(id(record.node)))
        # `until` delays a leaf's own count, so it can make up for a group that started later.
        if self.count(source.record) not in (count, count - (wait or 0)):
            raise errors.counts_differ(path, self.count(source.record), count)
        was, wanted = self.meanings[source], meaning(target)
        may_have_waited = count and not wait and "last_learning_rate" in source.record.fields
        if may_have_waited and was == "Adam's `nu`" and not source.data.value.any():
            self.idle.append(path)
        if record.kind == "State" and was in TRANSLATIONS.get(wanted, ()):
            load = functools.partial(arrays.load, target=target)
            stage = self.stages.get(id(record.node))
            arrays.store(meanings.translate(source, was, target, stage, count, load), target)
        else:
            arrays.move(source, target)

    def fill_weights(self, record: Record, sources: dict[Entry, Entry]) -> None:
        """A leaf with no average has not moved, so `init` was right to copy the parameter."""
        saved = [source.record.totals for source in sources.values()]
        for key, cell in record.totals.items() if saved else ():
            _set(cell, max((float(each[key].value) for each in saved if key in each), default=0))
        for target, source in sources.items():
            arrays.move(source, target)
            if "step_count" in source.record.fields and record.kind == "State":
                z, param = arrays.load(source, target), self.flat.leaves[target.path]
                x = next(entry for entry in record.slots[target.path] if entry is not target)
                arrays.store(meanings.schedule_free_weights(z, param, source.record), x)

    def fill_window(self, record: Record, sources: dict[Entry, Entry]) -> None:
        fills = {entry: _filling(source.record) for entry, source in sources.items()}
        calls, weight = filling = max(fills.values(), default=(0, 0))
        for entry in record.entries:
            is_waiting = (
                entry.path in self.waiting and self.waiting[entry.path].first_step > self.step
            )
            if fills.get(entry, (0, 0)) != filling and not is_waiting:
                raise errors.window_lacks(entry.path, calls, self.step)
        for target, source in sources.items():
            arrays.move(source, target)
        if every := getattr(self.stages.get(id(record.node)), "every", None):
            fits = calls < every
        else:
            fits = weight == calls or "weight" in record.fields  # `MultiSteps` has no weights
        if not fits:
            raise errors.window_is_open(record.entries[0].path, calls)
        for key in record.extras.keys() & {("micro_step",), ("weight",)}:
            _set(record.extras.pop(key), weight if key == ("weight",) else calls)

    def fill_extras(self, record: Record, count: int) -> None:
        """Carry over all other arrays by name. Those of a new wrapper keep their first values."""
        for key, cell in record.extras.items():
            if key in TOTALS:  # these follow the weights, into every group
                continue
            named = [extra for extra in self.extras if extra[1] == key]
            found = [extra for extra in named if extra[0].place == record.place]
            if key != ("last_learning_rate",):  # another group's would be wrong
                found = found or named
            if found:
                self.extras.remove(found[0])
                errors.check_extra_fits(*found[0], cell)
                _set(cell, found[0][2].value)
            elif key == ("last_learning_rate",) and count and id(record.node) in self.stages:
                _set(cell, meanings.learning_rate(self.stages[id(record.node)].rules, count - 1))

    def check_nothing_is_left(self) -> None:
        frozen = self.flat.leaves.keys() - self.plan.leaves.keys()
        left = [e for path, entries in self.unused.items() if path not in frozen for e in entries]
        for entry in left:
            was = self.meanings[entry]
            if was == WINDOW and (calls := _filling(entry.record)[0]):
                raise errors.window_is_open(entry.path, calls)
            if was not in (WINDOW, *WEIGHTS) and entry.path not in self.restarted:
                raise errors.nowhere_to_go(entry.path, was, self.flat)
        for record, key, cell in self.extras:
            if not is_disposable(key, cell):
                raise errors.extra_is_left(record, key)
        if any(self.meanings[entry] in WEIGHTS for entry in left):
            warnings.warn(errors.WEIGHTS_ARE_DROPPED, stacklevel=4)


def _step(saved: list[Record], given: int | None) -> int:
    """The run's real steps. Outside a window of accumulation, a counter counts calls instead."""
    counts = [(r.depth, count) for r in saved if r.counter and (count := r.count) is not None]
    if given is None and not counts:
        raise ValueError(errors.NO_STEP)
    if given is not None and counts and given not in (count for _, count in counts):
        raise ValueError(f"`step` is {given}, but the saved state is at step {max(counts)[1]}.")
    return max(counts)[1] if given is None else given


def _filling(window: Record) -> tuple[int, float]:
    """A window's number of micro-batches so far, and their weight."""
    calls = window.number("micro_step")
    return calls, window.number("weight") if "weight" in window.fields else calls


def _set(cell: Cell, value: Any) -> None:
    is_key = jnp.issubdtype(cell.value.dtype, jax.dtypes.prng_key)
    arrays.put(cell, value if is_key else np.array(value, cell.value.dtype))
