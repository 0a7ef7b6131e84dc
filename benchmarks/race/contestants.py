"""The optimizers in the race. A tuned one gets its own learning rate for each workload.

The tuned rivals' decay coefficients were chosen on the first three workloads, where optax's own
defaults need more steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

import gradxform as gx
from benchmarks.recipes import optax_muon

WARM_UP = 0.1  # the share of a rival's run over which its rate rises


class Contestant(NamedTuple):
    label: str
    make: Callable[[float, int], Any]  # from a rate and the length of the run
    fixed_rate: float | None = None  # None if the rate is searched for
    scored: Callable[[Any, Any], Any] = lambda state, params: params


def warm_up(rate: float, steps: int) -> optax.Schedule:
    return lambda count: rate * jnp.minimum((count + 1) / (WARM_UP * steps), 1)


def warm_up_and_decay(rate: float, steps: int) -> optax.Schedule:
    def schedule(count: Array) -> Array:
        falling = rate * (steps - count) / ((1 - WARM_UP) * steps)
        return jnp.minimum(warm_up(rate, steps)(count), falling)

    return schedule


def scheduled(factory: Callable[..., Any], **settings: Any) -> Callable[[float, int], Any]:
    return lambda rate, steps: factory(warm_up_and_decay(rate, steps), **settings)


CONTESTANTS = {
    "auto": Contestant(
        "gx.auto",
        lambda scale, steps: gx.auto(steps, pretrained=False, scale=scale),
        fixed_rate=1.0,
    ),
    "adamw": Contestant("AdamW, tuned", scheduled(optax.adamw, b2=0.99)),
    "optax-muon": Contestant("optax's Muon, tuned", scheduled(optax_muon, beta=0.9, adam_b2=0.95)),
    "prodigy": Contestant(
        "Prodigy", scheduled(optax.contrib.prodigy, safeguard_warmup=True), fixed_rate=1.0
    ),
    "schedule-free": Contestant(
        "Schedule-free AdamW",
        lambda rate, steps: optax.contrib.schedule_free_adamw(warm_up(rate, steps)),
        fixed_rate=0.0025,  # optax's default
        scored=optax.contrib.schedule_free_eval_params,
    ),
}
