"""Reading a run's progress from an optimizer's state."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradxform.engine.foreign import OptaxState
from gradxform.engine.state import State
from gradxform.wrappers.averaging import AverageState, ScheduleFreeState
from gradxform.wrappers.guard import GuardState
from gradxform.wrappers.monitoring import MonitorState

BUILT_IN_METRICS = {"step", "learning_rate", "skipped_steps", "groups", "leaves"}


def metrics(state: optax.OptState) -> dict[str, Any]:
    """The scalars worth logging, from any state that holds a gradxform transform's.

    - `step`: how many updates the optimizer has applied.
    - `learning_rate`: the one last applied, times `lr_scale`; 0 before the first step.
    - `skipped_steps`: under `skip_nonfinite`.
    - Each norm of `record_norm`, under its name.
    - `leaves`: under `monitor`, its figures for each leaf's path.
    - `groups`: under `groups`, a dict of these for each pattern.

    >>> tx = gx.sgd(0.5)
    >>> gx.metrics(tx.update(1.0, tx.init(0.0))[1])
    {'step': Array(1, dtype=int32), 'learning_rate': Array(0.5, dtype=float32)}
    """
    if report := _report(state):
        return report
    raise TypeError(
        f"Found no gradxform state in this {type(state).__name__}. Pass what `tx.init` or "
        "`tx.update` returned; in Flax, that is the `opt_state` attribute."
    )


def _report(state: Any) -> dict[str, Any]:
    if isinstance(state, State):
        report = {"step": _unbox(state.count)}
        if "last_learning_rate" in state._fields:
            report["learning_rate"] = _unbox(state.last_learning_rate)
        return report | {name: _unbox(x) for name, x in getattr(state, "records", {}).items()}
    if isinstance(state, OptaxState):
        return {"step": _unbox(state.steps)} | _report(state.inner)
    if isinstance(state, GuardState):
        inner = _report(state.inner)
        return inner | {
            "skipped_steps": _unbox(state.skipped_steps) + inner.get("skipped_steps", 0)
        }
    if isinstance(state, MonitorState):
        return _report(state.inner) | {"leaves": state.by_path()}
    if isinstance(state, AverageState | ScheduleFreeState):
        return _report(state.inner)
    if isinstance(state, Mapping):
        groups = {name: report for name, part in state.items() if (report := _report(part))}
        return _summarize(groups) if groups else {}
    if isinstance(state, tuple | list):
        return _merge([_report(part) for part in state])
    return {}


def _summarize(groups: dict[str, dict[str, Any]]) -> dict[str, Any]:
    steps = jnp.stack([report["step"] for report in groups.values()])
    return {"step": steps.max(axis=0), "groups": groups} | _leaves(groups.values())


def _merge(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """Join a chain's reports. `step` is from the part with a learning rate, else the lowest."""
    merged: dict[str, Any] = {}
    for report in sorted(reports, key=_has_rate):
        if twice := merged.keys() & report.keys() - BUILT_IN_METRICS:
            raise ValueError(f"Two norms are recorded as '{min(twice)}'. Give each its own `name`.")
        merged |= report
    if groups := [report["groups"] for report in reports if "groups" in report]:
        names = dict.fromkeys(name for each in groups for name in each)
        merged["groups"] = {name: _merge([each.get(name, {}) for each in groups]) for name in names}
    if merged and not _has_rate(merged):
        merged["step"] = functools.reduce(jnp.minimum, [r["step"] for r in reports if r])
    if skipped := [report["skipped_steps"] for report in reports if "skipped_steps" in report]:
        merged["skipped_steps"] = sum(skipped)
    return merged | _leaves(reports)


def _leaves(reports: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """The figures of all monitors together."""
    leaves = {path: x for report in reports for path, x in report.get("leaves", {}).items()}
    return {"leaves": leaves} if leaves else {}


def _has_rate(report: dict[str, Any]) -> bool:
    return "learning_rate" in report or any(map(_has_rate, report.get("groups", {}).values()))


def _unbox(value: Any) -> jax.Array:
    """Flax NNX wraps each array of the state in a variable."""
    return jax.tree.leaves(value)[0]
