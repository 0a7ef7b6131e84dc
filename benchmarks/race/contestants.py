"""The optimizers in the race. Only the learning rate differs between workloads.

Our defaults were chosen on three of the workloads, so the rivals' decay coefficients were too:
optax's own defaults need more steps there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

import gradxform as gx


class Contestant(NamedTuple):
    label: str
    make: Callable[[optax.Schedule], Any]
    schedule_free: bool = False  # its rate never decays, and its averaged weights are scored


def optax_muon(rate: optax.Schedule, **settings: float) -> Any:
    """optax's Muon on the leaves and axes that ours takes, with steps of the same size."""

    def dimension_numbers(params: Any) -> Any:
        chosen = gx.muon_matrices(params)

        def of(path: Any, leaf: jax.Array) -> Any:
            *inputs, output = range(leaf.ndim)
            numbers = optax.contrib.MuonDimensionNumbers(tuple(inputs), output)
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            return numbers if name in chosen else None

        return jax.tree.map_with_path(of, params)

    return optax.contrib.muon(
        rate, consistent_rms=0.2, muon_weight_dimension_numbers=dimension_numbers, **settings
    )


CONTESTANTS = {
    "adamw": Contestant("optax AdamW", lambda rate: optax.adamw(rate, b2=0.99)),
    "optax-muon": Contestant("optax Muon", lambda rate: optax_muon(rate, beta=0.9, adam_b2=0.95)),
    "muon": Contestant("gx.muon", lambda rate: gx.muon(rate)),
    "soap": Contestant("gx.soap", lambda rate: gx.soap(rate)),
    "schedule-free": Contestant(
        "gx.schedule_free",
        lambda rate: gx.schedule_free(gx.adamw(rate, b1=0.0, b2=0.99)),
        schedule_free=True,
    ),
}
