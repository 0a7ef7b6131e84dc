"""`convert`: fill each record of a new state from the saved run."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.conversion import arrays, bases, growth, optax_dialect, pytorch_dialect
from gradxform.conversion.reading import TOTALS
from gradxform.conversion.records import WEIGHTS, Entry, Meaning, Record, learning_rate
from gradxform.conversion.saved import AT_THE_END, Saved, open_window
from gradxform.conversion.target import Target
from gradxform.engine.plan import Plan
from gradxform.engine.rule import Rule
from gradxform.interop.transformation import Transform, as_stage
from gradxform.matrices.choice import Matrices
from gradxform.numerics.arguments import check_count
from gradxform.storage.formats import Stored
from gradxform.trees.arrays import as_arrays
from gradxform.trees.paths import FlatTree, PyTree, describe, find


def convert(
    saved: PyTree,
    tx: Transform,
    params: PyTree,
    *,
    optimizer: str | None = None,
    step: int | None = None,
) -> PyTree:
    """The state with which `tx` continues the run that `saved` comes from.

    `saved` is a state of optax's, of any release of gradxform or of PyTorch's Adam, or the nested
    dicts that Orbax or `flax.serialization` return without a template. Width, wrappers, groups and
    frozen leaves may all differ in `tx`, and a vocabulary may have grown. A slot with no source or
    nowhere to go is an error. The result is laid out on devices as `tx.init(params)` is, and shares
    with `saved` the arrays that need no change.

    Give `step` if `saved` has no count, and `optimizer`, such as "rmsprop" or "sgd", if an error
    asks for it.

    >>> params, old = jnp.ones(1000), optax.adam(0.1)
    >>> _, saved = old.update(params, old.init(params))
    >>> state = gx.convert(saved, gx.compress(gx.adam(0.1), bits=8), params)
    >>> int(state.count), state.mu.nbytes
    (1, 1000)
    """
    if optimizer not in (None, *(known := optax_dialect.OPTIMIZERS)):
        raise ValueError(f"`optimizer` must be one of {known}, but is {optimizer!r}.")
    if step is not None:
        check_count("step", step := np.asarray(step).item(), minimum=0)
    if isinstance(saved, str | bytes) or hasattr(saved, "shape") or hasattr(saved, "parts"):
        raise TypeError(
            f"`saved` must be an optimizer's state, but is a {type(saved).__name__}. Restore a "
            "checkpoint first, with Orbax or `flax.serialization.msgpack_restore`."
        )
    plan = Plan.of(as_stage(tx), FlatTree.of(as_arrays(params)))
    saved = pytorch_dialect.in_our_form(saved, plan.flat, step)
    with jax.numpy_dtype_promotion("standard"):
        new = Target(plan)
        try:
            return _Conversion(Saved(saved, plan.flat, optimizer, step), new, plan).run()
        except ValueError as error:
            ours = [x for x in new.records if x.kind == "State" and "average" not in x.fields]
            if not all(record.plan for record in ours):
                error.add_note(
                    "`convert` cannot see a `freeze` inside optax's wrappers. If `tx` freezes this "
                    "leaf, use `gx.chain`, `gx.accumulate` and `gx.skip_nonfinite` in their place."
                )
            raise


class _Conversion:
    def __init__(self, saved: Saved, new: Target, plan: Plan) -> None:
        self.saved, self.new, self.plan = saved, new, plan
        self.places = {record.place for record in new.records if record.has("count")}
        self.restarted: set[str] = set()  # the leaves that `until` starts afresh
        self.idle: list[str] = []  # the leaves that have had no gradient, perhaps under `until`

    def run(self) -> PyTree:
        new_groups = self.new_groups()
        for record in self.new.records:
            if new_groups.isdisjoint(record.lineage):
                self.fill(record)
        frozen = self.plan.flat.leaves.keys() - self.plan.leaves.keys()
        self.saved.check_nothing_is_lost(frozen, self.restarted)
        if self.idle:  # This is no error, since a leaf that the loss does not use looks the same.
            warnings.warn(
                f"The saved slots of {describe(self.idle[0])} are zero at step {self.saved.step}. "
                "If it was frozen with `until`, keep that in `tx`, or its first steps will be too "
                "large.",
                stacklevel=3,
            )
        return self.new.build()

    def new_groups(self) -> set[Record]:
        """The groups whose leaves the saved run has no slots for. They start at step zero."""
        known = {entry.path for entry in self.saved.entries if entry.is_optimizers}
        known |= {path for path, leaf in self.plan.leaves.items() if leaf.first_step}
        slots = [x for record in self.new.records for x in record.entries if x.is_optimizers]
        around = {record for entry in slots for record in entry.record.lineage}
        around -= {record for x in slots if x.path in known for record in x.record.lineage}
        return {record for record in around if record.parent and type(record.parent.node) is dict}

    def fill(self, record: Record) -> None:
        bases.adapt(saved := self.saved, record)
        sources = {entry: source for entry in record.entries if (source := saved.take(entry))}
        origins = {source.record for source in sources.values()}
        counts = [origin.count(saved.step) for origin in origins]
        if any(entry.meaning in WEIGHTS for entry in record.entries) and not sources:
            return  # A new average starts now, from the parameters.
        count = max(counts) if counts else saved.count_without_slots(record, self.places)
        numbers = {name: max((x.number(name) for x in origins), default=0) for name in TOTALS}
        numbers["count"] = count + record.first_count
        if record.has("micro_step"):
            numbers["micro_step"], numbers["weight"] = self.window(record, sources)
        for entry in sorted(record.entries, key=sources.__contains__):  # Report missing ones first.
            if entry.is_optimizers:
                self.fill_slot(entry, sources.get(entry), count)
            elif entry in sources:  # A leaf that has no average has not moved.
                self.new.slots[entry] = self.made_from(sources[entry], entry, count)
        for name, (key, first) in record.extras.items():
            value = numbers.get(name[0])
            value = saved.take_extra(name, record.place, first.shape) if value is None else value
            if value is None and name == ("last_learning_rate",) and count and record.plan:
                value = learning_rate(find(record.plan.stage, Rule), count - 1)
            if value is not None:
                self.new.extras[key] = arrays.set_to(first, value)

    def window(self, record: Record, sources: dict[Entry, Entry]) -> tuple[int, float]:
        """The number of micro-batches in a window of accumulation so far, and their weight."""
        calls = {entry: source.record.number("micro_step") for entry, source in sources.items()}
        fills = {x: (n, sources[x].record.number("weight", n)) for x, n in calls.items()}
        size, weight = max(fills.values(), default=(0, 0))
        for entry in record.entries:
            leaf = self.plan.leaves.get(entry.path)
            has_started = leaf is not None and leaf.first_step <= self.saved.step
            if has_started and fills.get(entry, (0, 0)) != (size, weight):
                raise ValueError(
                    f"The saved window of accumulation holds {size} gradients, but not those of "
                    f"{describe(entry.path)}. {AT_THE_END}, or start the leaf after it with "
                    f"`freeze(tx, '{entry.path}', until={self.saved.step + 1})`."
                )
        every = record.plan.stage.period if record.plan else np.inf
        if size >= every or (weight != size and not record.has("weight")):
            raise open_window(record.entries[0].path, size)
        return size, weight

    def fill_slot(self, target: Entry, source: Entry | None, count: int) -> None:
        """Fill an optimizer's slot. Its bias correction needs the count that it was saved with."""
        path, delay = target.path, target.unit.leaf.first_call if target.unit else 0
        if delay >= max(count, 1):
            self.restarted.add(path)
            return
        if source is None:
            raise _no_source(target, count, self.saved.entries)
        if (own := source.record.count(self.saved.step)) not in (count, count - delay):
            raise ValueError(
                f"The saved slots of {describe(path)} are at step {own}, but in `tx` they share a "
                f"count with leaves at step {count}. Keep them in separate groups, or keep the "
                f"difference with `freeze(tx, '{path}', until={count - own})`."
            )
        may_have_waited = count and not delay and source.record.has("last_learning_rate")
        if may_have_waited and source.meaning == ("nu", "Adam") and not source.get().data.any():
            self.idle.append(path)
        self.new.slots[target] = self.made_from(source, target, count)

    def made_from(self, source: Entry, target: Entry, count: int) -> Stored:
        like, param = jax.tree.map(arrays.outline, target.get()), self.plan.flat.leaves[target.path]
        old, what = source.get().data, f"The saved `{source.field}` of {describe(source.path)}"
        is_resized = old.shape != like.data.shape
        if is_resized and not growth.has_grown(source, target, like.data.shape, self.plan.flat):
            raise ValueError(
                f"{what} has shape {old.shape}, but `tx` needs {like.data.shape}. Keep the leaf's "
                "shape and the optimizer's settings, or set that slot to `None` in the saved state "
                "and start the leaf afresh with `freeze(tx, pattern, until=step)`."
            )
        if old.dtype.kind == "c" and not jnp.iscomplexobj(param):
            raise TypeError(f"{what} is complex, but the parameter is real. Keep it complex.")

        def load(entry: Entry) -> jax.Array:
            if is_resized:
                return growth.extended(entry, target, like.data.sharding)
            return arrays.load(entry, like.data.sharding)

        if target.record.kind == "State" and source.meaning != target.meaning:
            return arrays.store(optax_dialect.translate(source, target, load, param, count), like)
        return arrays.store(load(source), like) if is_resized else arrays.move(source, like)


def _no_source(target: Entry, count: int, saved: list[Entry]) -> ValueError:
    path, afresh = target.path, f"`freeze(tx, '{target.path}', until={count})`"
    if not (held := [entry for entry in saved if entry.path == path and entry.is_optimizers]):
        return ValueError(
            f"The saved state has no slots for {describe(path)}. Slots of zeros at step {count} "
            f"would make its steps the wrong size. Start it afresh with {afresh} or a later "
            "`until`, or put the new leaves in a group of their own with `groups`."
        )
    fix = _other_matrices(target, held, saved) or optax_dialect.hint(target.meaning, held)
    return ValueError(
        f"For {describe(path)}, `tx` needs {target.meaning}, but the saved state has "
        f"{' and '.join(sorted({str(entry.meaning) for entry in held}))}. "
        + (fix or f"Keep the optimizer that saved it, or start the leaf afresh with {afresh}.")
    )


def _other_matrices(target: Entry, held: list[Entry], saved: list[Entry]) -> str | None:
    """The `matrices` argument that continues a run, if a leaf has moved to or from AdamW."""
    if not target.unit or type(mask := target.unit.rule.mask) is not Matrices:
        return None
    momenta = {Meaning(name) for name in {"trace", "rotated_mu"} & target.record.fields.keys()}
    momenta.add(optax_dialect.MUON_MEAN)
    matrices = {x.path for x in saved if x.meaning in momenta and "mu" in x.record.fields}
    if not (target.path in matrices if mask.inverted else held[0].meaning.owner == "Adam"):
        return None
    return (
        "It was saved under another choice of matrices. To continue it, pass "
        f"`matrices={sorted(matrices & target.record.slots.keys())}`."
    )
