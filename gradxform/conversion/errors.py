"""What `convert` refuses, and how to fix each."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from gradxform.conversion import meanings
from gradxform.conversion.reading import Cell, Entry, Key, Record
from gradxform.engine.rule import Rule
from gradxform.matrices.choice import Matrices
from gradxform.trees.masks import near_paths
from gradxform.trees.paths import FlatTree, describe, find

NO_STEP = (
    "The saved state does not count its steps, which schedules, noise and rounding depend on. Pass "
    "the number of updates so far as `step=`."
)
WEIGHTS_ARE_DROPPED = (
    "The saved state holds averaged weights that the new optimizer does not keep. To use them, "
    "call `eval_params` on the saved state."
)
FREEZE_IS_HIDDEN = (
    "If `tx` freezes this leaf: `convert` cannot see a `freeze` inside optax's wrappers. Use "
    "`gx.chain`, `gx.accumulate` and `gx.skip_nonfinite` in their place."
)
_AT_THE_END = "Run the old optimizer to the end of the window, and convert there"


def check_is_state(saved: Any, records: list[Record]) -> None:
    if isinstance(saved, str | bytes) or hasattr(saved, "shape") or hasattr(saved, "parts"):
        raise TypeError(
            f"`saved` must be an optimizer's state, but is a {type(saved).__name__}. Restore a "
            "checkpoint first, with Orbax or `flax.serialization.msgpack_restore`."
        )
    if "params" in records[0].fields and records[0].kind != "State" and records[0].slots:
        raise TypeError("`saved` holds the parameters too. Pass only the optimizer's state.")


def check_fits(source: Entry, target: Entry, flat: FlatTree) -> None:
    old, new = source.data.value, target.data.value
    what = f"The saved `{source.field}` of {describe(source.path)}"
    if old.shape != new.shape:
        raise ValueError(
            f"{what} has shape {old.shape}, but the new one {new.shape}. Keep the leaf's shape and "
            "the optimizer's settings, or set that slot to `None` in the saved state and start the "
            "leaf afresh with `freeze(tx, pattern, until=step)`."
        )
    if old.dtype.kind == "c" and not jnp.iscomplexobj(flat.leaves[source.path]):
        raise TypeError(f"{what} is complex, but the parameter is real. Keep it complex.")


def check_extra_fits(record: Record, key: Key, old: Cell, new: Cell) -> None:
    if old.value.shape != new.value.shape:
        raise ValueError(
            f"The saved '{'/'.join(record.where + key)}' has shape {old.value.shape}, but the new "
            f"one {new.value.shape}. Keep the settings of the transform that it belongs to."
        )


def no_source(target: Entry, count: int, saved: Mapping[Entry, str], stage: Any) -> ValueError:
    path, wanted = target.path, meanings.meaning(target)
    held = {was for entry, was in saved.items() if entry.path == path}
    held -= {meanings.WINDOW, *meanings.WEIGHTS}
    afresh = f"`freeze(tx, '{path}', until={count})`"
    if not held:
        return ValueError(
            f"The saved state has no slots for {describe(path)}, and zeros under a count of "
            f"{count} would make its steps the wrong size. Start it afresh with {afresh} or a "
            "later `until`, or put the new leaves in a group of their own with `groups`."
        )
    problem = f"For {describe(path)}, `tx` needs {wanted}, but the saved state has "
    problem += f"{' and '.join(sorted(held))}."
    if (matrices := _other_matrices(target, saved, stage)) is not None:
        return ValueError(
            f"{problem} It was saved under another choice of matrices. To continue it, pass "
            f"`matrices={matrices}`."
        )
    if meanings.UNSURE_TRACE in held:
        fix = "Pass `optimizer='sgd'` if it came before, or `optimizer='rmsprop'` if after."
    elif "centered" in wanted and any(e.record.kind is None and e.name == "nu" for e in saved):
        fix = "If optax's centered RMSProp saved it, pass `optimizer='rmsprop'`."
    else:
        fix = f"Keep the optimizer that saved it, or start the leaf afresh with {afresh}."
    return ValueError(f"{problem} {fix}")


def _other_matrices(target: Entry, saved: Mapping[Entry, str], stage: Any) -> list[str] | None:
    """The saved matrices of Muon or SOAP, if the target's leaf has changed sides."""
    if not any(isinstance(rule.mask, Matrices) for rule in find(stage, Rule)):
        return None
    mine = {e: was for e, was in saved.items() if e.path in target.record.slots}
    mine = {e: was for e, was in mine.items() if "mu" in e.record.fields}
    matrices = {e.path for e in mine} - {e.path for e, was in mine.items() if "Adam" in was}
    own = {"trace", "rotated_mu"} & target.record.fields.keys()
    is_alike = all(
        own & e.record.fields.keys() or was == meanings.MUON_MEAN
        for e, was in mine.items()
        if e.path in matrices
    )
    has_moved = (target.path in matrices) == (target.name in ("mu", "nu"))
    return sorted(matrices) if mine and is_alike and has_moved else None


def counts_differ(path: str, own: int, count: int) -> ValueError:
    return ValueError(
        f"The saved slots of {describe(path)} are at step {own}, but `tx` gives them one count "
        f"with leaves at step {count}. Keep them in separate groups, or keep the difference with "
        f"`freeze(tx, '{path}', until={count - own})`."
    )


def count_is_unclear(record: Record, counts: set[int]) -> ValueError:
    return ValueError(
        f"The saved groups are at the steps {sorted(counts)}, and '{'/'.join(record.place)}' of "
        "`tx` has no slots to tell which it continues. Keep its group's pattern, or pass `step=`."
    )


def never_stepped(path: str, step: int) -> str:
    """Only a warning, since a leaf that the loss does not use has the same state."""
    return (
        f"The saved slots of {describe(path)} are zero at step {step}. If it was frozen with "
        "`until`, keep that in `tx`, or its first steps will be too large."
    )


def window_is_open(path: str, calls: int) -> ValueError:
    return ValueError(
        f"The saved state has accumulated {calls} gradients of {describe(path)}, and `tx` has no "
        f"window to go on with. {_AT_THE_END}, or keep `accumulate` with `every` above {calls}."
    )


def window_lacks(path: str, calls: int, step: int) -> ValueError:
    return ValueError(
        f"The saved window has accumulated {calls} gradients, but not those of {describe(path)}. "
        f"{_AT_THE_END}, or start the leaf with `freeze(tx, '{path}', until={step + 1})`."
    )


def nowhere_to_go(path: str, was: str, flat: FlatTree) -> ValueError:
    if path not in flat.leaves:
        return ValueError(
            f"The saved state has {was} for {describe(path)}, which `params` lacks. "
            f"{near_paths(path, flat.leaves)} Rename it in the saved state, or remove it there."
        )
    return ValueError(
        f"The saved state has {was} for {describe(path)}, and `tx` has no slot for it. Keep the "
        "optimizer that saved it, freeze the leaf, or set that slot to `None` in the saved state."
    )


def extra_is_left(record: Record, key: Key) -> ValueError:
    return ValueError(
        f"`tx` has no place for the saved '{'/'.join(record.where + key)}'. If it is a leaf's "
        "slot, give `params` the paths that they were saved with. Otherwise keep the transform "
        "that it belongs to, as in `gx.chain(tx, that)`, or remove it from the saved state."
    )
