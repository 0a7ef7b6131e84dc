"""The optimizers in the race. Only the learning rate differs between workloads.

Our defaults were chosen on three of the workloads, so the rivals' decay coefficients were too:
optax's own defaults need more steps there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax

import gradxform as gx
from benchmarks.recipes import optax_muon


class Contestant(NamedTuple):
    label: str
    make: Callable[[optax.Schedule], Any]
    schedule_free: bool = False  # its rate never decays, and its averaged weights are scored


CONTESTANTS = {
    "adamw": Contestant("optax AdamW", lambda rate: optax.adamw(rate, b2=0.99)),
    "optax-muon": Contestant("optax Muon", lambda rate: optax_muon(rate, beta=0.9, adam_b2=0.95)),
    "muon": Contestant("gx.muon", gx.muon),
    "soap": Contestant("gx.soap", gx.soap),
    "schedule-free": Contestant(
        "gx.schedule_free",
        lambda rate: gx.schedule_free(gx.adamw(rate, b1=0.0, b2=0.99)),
        schedule_free=True,
    ),
}
