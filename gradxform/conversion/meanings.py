"""What a saved slot means, and how those of optax's that differ from ours translate."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.conversion.reading import Entry, Record, children
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.rule import Rule
from gradxform.numerics.dtypes import widen
from gradxform.numerics.elementwise import abs_sq
from gradxform.trees.paths import describe

OPTIMIZERS = (
    *("sgd", "momentum", "nesterov", "adagrad", "adadelta", "rmsprop", "adam", "adamw", "nadam"),
    *("nadamw", "lion", "adafactor", "muon", "soap"),
)

WINDOW = "a window's mean gradient"
AVERAGE = "the weights of `average`"
Z, X = "the `z` of `schedule_free`", "the weights of `schedule_free`"
WEIGHTS = (AVERAGE, Z, X)
TRACE, EMA, VARIANCE = "`trace`", "`ema`", "`variance`"
MUON_MEAN = "the `mu` of optax's Muon"
STEP_TRACE = "a `trace` that follows the learning rate"
UNSURE_TRACE = "a `trace` that may come before or after the learning rate"
ASCENT_EMA, OPTAX_EMA = "the `ema` of optax's Adafactor", "the `ema` of `optax.ema`"
MEAN_SQUARE = "centered RMSProp's `nu`"

# For each of our slots, the others that it can be computed from.
TRANSLATIONS = {
    TRACE: (MUON_MEAN, STEP_TRACE),
    EMA: (ASCENT_EMA,),
    VARIANCE: (MEAN_SQUARE,),
}


def meaning(entry: Entry, optimizer: str | None = None) -> str:
    """A slot's meaning, as a message would name it. Its name and its neighbours tell."""
    record, name = entry.record, entry.name
    if record.is_window:
        return WINDOW
    if name in ("mu", "nu"):
        return _moment(entry, optimizer)
    if name in ("z", "average") and ("weights" in record.where[-1:] or "max_lr" in record.fields):
        return Z if name == "z" else X if "z" in record.fields else AVERAGE
    if name == "trace" and record.counter is None:
        return _optax_trace(record, optimizer)
    if name == "ema" and record.kind != "State" and record.fields.keys() == {"count", "ema"}:
        return ASCENT_EMA if "v_row" in _chain(record)[0] else OPTAX_EMA
    return f"`{name}`"


def _moment(entry: Entry, optimizer: str | None) -> str:
    record = entry.record
    names = {other.name for other in record.slots[entry.path]}
    if "ns_coeffs" in record.fields:
        return MUON_MEAN
    if "variance" in names:
        owner = "centered RMSProp"
    elif not {"mu", "nu"} <= names:
        owner = "Lion" if entry.name == "mu" else "RMSProp"
    elif record.kind is None:  # with a `count`, optax's centered RMSProp has Adam's fields
        is_named = optimizer == "rmsprop" and len(record.fields) == 3
        owner = "centered RMSProp" if is_named or record.counter is None else "Adam"
    elif record.kind.startswith("ScaleByRStdDev"):
        owner = "centered RMSProp"
    else:
        owner = "Adam" if record.kind in ("State", "ScaleByAdamState") else record.kind
    return f"{owner}'s `{entry.name}`"


def _optax_trace(record: Record, optimizer: str | None) -> str:
    """`optax.sgd` starts with its trace. `optax.rmsprop` ends with it, after the rate."""
    # Alone inside `masked` or a chain, it has that wrapper's place in the chain around it.
    record = next((link for link in record.lineage if len(_chain(link)) > 1), record)
    chain = _chain(record)
    if len(chain) == 1 or record.where[-1] == "0":
        return TRACE
    if optimizer is not None:
        return STEP_TRACE if optimizer == "rmsprop" else TRACE
    is_rmsprop = len(chain) == 3 and "nu" in chain[0] and record.where[-1] == "2"
    return STEP_TRACE if is_rmsprop else UNSURE_TRACE


def _chain(record: Record) -> list[dict[str, Any]]:
    """The fields of each state in the chain that holds this one."""
    if record.parent is None or not record.where[-1].isdigit():
        return [record.fields]
    return [children(node) for node in record.parent.fields.values()]


def translate(
    source: Entry, was: str, target: Entry, stage: Any, count: int, load: Callable[[Entry], Any]
) -> jax.Array:
    """Our slot `target` of the pipeline `stage`, from a slot whose meaning `was` another."""
    if was == ASCENT_EMA:
        return -load(source)
    if was == MEAN_SQUARE:
        mean = next(entry for entry in source.record.slots[source.path] if entry.name == "mu")
        return jnp.maximum(jnp.real(load(source)) - abs_sq(load(mean)), 0)
    rules = _rules_from(target, stage)
    if was == MUON_MEAN and rules:
        return load(source) / (1 - vars(rules[0]._at(jnp.asarray(count)))["momentum"])
    if was == STEP_TRACE and (rate := learning_rate(rules, count)):
        return load(source) / -rate
    raise ValueError(
        f"For {describe(source.path)}, the saved state has {was}. To rescale it, `convert` needs a "
        f"gradxform optimizer outside optax's wrappers, whose rate is not zero at step {count}."
    )


def schedule_free_weights(z: jax.Array, param: Any, record: Record) -> jax.Array:
    """optax keeps no `x`, but solves `param = b1 x + (1 - b1) z` for it."""
    b1 = record.number("b1")
    return (widen(param) - (1 - b1) * z) / b1


def learning_rate(rules: tuple[Rule, ...], count: int) -> float | None:
    """The rate of the step that follows `count` others, if these rules have one."""
    step = jnp.asarray(count)
    rates = [rule._rate(step) for rule in rules if rule.role == "learning_rate"]
    return float(math.prod(rates)) if rates else None


def _rules_from(entry: Entry, stage: Any) -> tuple[Rule, ...]:
    """The rule that keeps a slot, and those after it."""
    columns = stage.slot_fields() if isinstance(stage, Pipeline) else []
    owners = [i for i, own in enumerate(columns) if any(c.field == entry.field for c in own)]
    return stage.rules[owners[0] :] if owners else ()
