"""All that `convert` knows about optax's states: their names, and how their slots map to ours."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.conversion.records import Entry, Meaning, Record, X, Z, children, learning_rate
from gradxform.numerics.dtypes import widen
from gradxform.numerics.elementwise import abs_sq
from gradxform.trees.paths import describe

OPTIMIZERS = (
    *("sgd", "momentum", "nesterov", "adagrad", "adadelta", "rmsprop", "adam", "adamw", "nadam"),
    *("nadamw", "lion", "adafactor", "muon", "soap"),
)
_OUR_NAMES = {
    **dict.fromkeys(("inner_state", "inner_states", "inner_opt_state"), "inner"),
    **dict.fromkeys(("steps", "gradient_step", "step_count"), "count"),
    "mini_step": "micro_step",
    "total_notfinite": "skipped_steps",
    "max_lr": "max_rate",
}
FIRST_COUNTS = {"step_count": 1}  # All other counters start at zero.
# Settings and bookkeeping, which the new optimizer may do without.
DISPOSABLE_SCALARS = {"b1", "last_finite", "notfinite_count"}
DISPOSABLE_ARRAYS = {"hyperparams", "ns_coeffs", "rng_key", "skip_state"}

STEP_TRACE, UNSURE_TRACE = Meaning("trace", "optax.rmsprop"), Meaning("trace", "optax.trace")
MUON_MEAN, ASCENT_EMA = Meaning("mu", "optax.contrib.muon"), Meaning("ema", "optax.adafactor")
MEAN_SQUARE, IMPLIED_X = Meaning("nu", "centered RMSProp"), Meaning("x", "schedule_free")
# Each slot that `translate` takes, and the slot of ours that it makes.
TRANSLATIONS = {
    MUON_MEAN: Meaning("trace"),
    STEP_TRACE: Meaning("trace"),
    ASCENT_EMA: Meaning("ema"),
    MEAN_SQUARE: Meaning("variance"),
    IMPLIED_X: X,
}


def our_name(field: str, fields: Collection[str] = ()) -> str:
    """Our name for one of a state's fields. The `count` of `reduce_on_plateau` is not of steps."""
    is_plateau = field == "count" and "plateau_count" in fields
    return "loss_count" if is_plateau else _OUR_NAMES.get(field, field)


def without_placeholders(entries: list[Entry], shape: Any) -> list[Entry]:
    """One leaf's slots, less the zero that optax's Adafactor keeps in those it does not use."""
    if [entry.field for entry in entries] != ["v", "v_col", "v_row"]:
        return entries
    return entries[:1] if entries[0].get().data.shape == shape else entries[1:]


def implied(entries: list[Entry]) -> list[Entry]:
    """The average of `schedule_free`, which optax derives from `z` and the parameters."""
    sequences = [x for x in entries if x.meaning == Z and "max_lr" in x.record.fields]
    return [dataclasses.replace(x, field="x", meaning=IMPLIED_X) for x in sequences]


def meaning(entry: Entry, optimizer: str | None) -> Meaning:
    """Correct a slot's meaning where optax keeps another quantity than we do under its name."""
    record, (name, owner) = entry.record, entry.meaning
    if "ns_coeffs" in record.fields:
        return MUON_MEAN
    if name == "trace" and not record.has("count"):
        return _trace(record, optimizer)
    if name == "ema" and record.kind != "State" and record.fields.keys() == {"count", "ema"}:
        return ASCENT_EMA if "v_row" in _chain(record)[0] else Meaning(name, "optax.ema")
    if owner != "Adam" or record.kind in ("State", "ScaleByAdamState"):
        return entry.meaning
    if record.kind is not None:
        return Meaning(name, MEAN_SQUARE.owner if "RStdDev" in record.kind else record.kind)
    # With a `count`, a centered RMSProp has the same fields as Adam.
    is_centered = not record.has("count") or (optimizer == "rmsprop" and len(record.fields) == 3)
    return Meaning(name, MEAN_SQUARE.owner) if is_centered else entry.meaning


def _trace(record: Record, optimizer: str | None) -> Meaning:
    """`optax.sgd` starts with its trace. `optax.rmsprop` ends with it, after the rate."""
    # Alone inside `masked` or a chain, it has that wrapper's place in the chain around it.
    record = next((link for link in record.lineage if len(_chain(link)) > 1), record)
    chain = _chain(record)
    if len(chain) == 1 or record.where[-1] == "0":
        return Meaning("trace")
    if optimizer is not None:
        return STEP_TRACE if optimizer == "rmsprop" else Meaning("trace")
    is_rmsprop = len(chain) == 3 and "nu" in chain[0] and record.where[-1] == "2"
    return STEP_TRACE if is_rmsprop else UNSURE_TRACE


def _chain(record: Record) -> list[dict[str, Any]]:
    """The fields of each state in the chain that holds this one."""
    if record.parent is None or not record.where[-1].isdigit():
        return [record.fields]
    return [children(node) for node in record.parent.fields.values()]


def hint(wanted: Meaning, held: list[Entry]) -> str | None:
    """The `optimizer` argument that may turn one of a leaf's saved slots into the wanted one."""
    if any(x.meaning == UNSURE_TRACE for x in held):
        return (
            "That trace may come before or after the learning rate. Pass `optimizer='sgd'` if it "
            "came before, or `optimizer='rmsprop'` if after."
        )
    is_untyped = any(x.name == "nu" and x.record.kind is None for x in held)
    if is_untyped and wanted.owner == MEAN_SQUARE.owner:
        return "If optax's centered RMSProp saved it, pass `optimizer='rmsprop'`."
    return None


def translate(
    source: Entry, target: Entry, load: Callable[[Entry], jax.Array], param: Any, count: int
) -> jax.Array:
    """The values of our slot `target`, from a slot of optax's that holds another quantity."""
    if source.meaning == ASCENT_EMA:
        return -load(source)
    if source.meaning == MEAN_SQUARE:
        mean = next(x for x in source.record.slots[source.path] if x.name == "mu")
        return jnp.maximum(jnp.real(load(source)) - abs_sq(load(mean)), 0)
    if source.meaning == IMPLIED_X:  # Solve `param = b1 x + (1 - b1) z` for `x`.
        _check_weighting(source.record, count)
        b1 = source.record.number("b1")
        return (widen(param) - (1 - b1) * load(source)) / b1
    if source.meaning == MUON_MEAN and target.unit:
        return load(source) / (1 - vars(target.unit.rule._at(jnp.asarray(count)))["momentum"])
    if source.meaning == STEP_TRACE and (rate := learning_rate(target.later_rules, count)):
        return load(source) / -rate
    raise ValueError(
        f"To rescale {source.meaning} for {describe(source.path)}, `convert` needs a gradxform "
        f"optimizer outside optax's wrappers, whose learning rate is not zero at step {count}."
    )


def _check_weighting(record: Record, count: int) -> None:
    """Our `schedule_free` adds the square of the largest rate so far to its sum at each step."""
    total, square = record.number("weight_sum"), record.number("max_rate") ** 2
    eps = float(jnp.finfo(jnp.result_type(record.extras["weight_sum",][1], 1.0)).eps)
    rounding = 1 + 4 * eps + min(count * eps, 1)
    if not square / rounding <= total <= count * square * rounding:
        raise ValueError(
            "This run of optax's `schedule_free` had a `weight_lr_power` other than 2: its "
            f"`weight_sum` of {total:.3g} is no sum of {count} squared rates. `gx.schedule_free` "
            "always uses 2. Keep optax's, or change over by setting the saved `weight_sum` to "
            f"{count * square:.3g}, which gives the steps so far equal weights."
        )
