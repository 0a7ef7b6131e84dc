"""Muon and AdamW race to a fixed validation loss: `python -m benchmarks.convergence`.

Each optimizer tries the same rates on one seed, and its best then runs on three others.
"""

import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import optax

import gradxform as gx
from benchmarks import language_model as lm
from benchmarks import report
from benchmarks.recipes import optax_muon

TARGET, CHECK_EVERY, MOST_STEPS = 1.7, 20, 1200
RATES = (1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2, 3.2e-2)
OPTIMIZERS = {
    "AdamW": functools.partial(gx.adamw, weight_decay=0.0),
    "optax's Muon": optax_muon,
    "gradxform's Muon": gx.muon,
}


def reach_target(make: Callable[[Any], Any], rate: float, seed: int) -> tuple[float, float]:
    """The steps and seconds of training needed, without compilation and validation."""
    tx = make(optax.linear_schedule(0.0, rate, 50))
    run, params, batches = lm.trainer(tx), lm.init(seed), lm.batches(seed, MOST_STEPS)
    carry, seconds = (params, tx.init(params)), 0.0
    jax.block_until_ready(run(carry, batches[:2]))
    for end in range(CHECK_EVERY, MOST_STEPS + 1, CHECK_EVERY):
        began = time.perf_counter()
        carry = jax.block_until_ready(run(carry, batches[end - CHECK_EVERY : end]))
        seconds += time.perf_counter() - began
        if lm.validation_loss(carry[0]) <= TARGET:
            return end, seconds
    return math.inf, math.inf


def main() -> None:
    report.header("Optimizer", f"Steps at each of {RATES}", "Best rate", "Steps", "Seconds")
    for name, make in OPTIMIZERS.items():
        tuning = {rate: reach_target(make, rate, seed=0)[0] for rate in RATES}
        best = min(RATES, key=tuning.__getitem__)
        steps, seconds = zip(*(reach_target(make, best, seed) for seed in (1, 2, 3)), strict=True)
        report.row(name, list(tuning.values()), best, steps, f"{statistics.mean(seconds):.1f}")


if __name__ == "__main__":
    main()
