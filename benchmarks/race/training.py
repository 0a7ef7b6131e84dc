"""Training one workload with one optimizer, compiled once for every rate, length and seed."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import gradxform as gx
from benchmarks.race.contestants import Contestant
from benchmarks.race.workloads import Workload

WARM_UP = 0.1  # the share of a run over which the rate rises; it then falls linearly to zero
LEGS = 20  # the turns that a timed run is cut into


class Run(NamedTuple):
    rate: float
    steps: int
    seed: int


class Curve(NamedTuple):
    steps: int
    seconds: list[float]  # spent in training by the end of each leg: no compiling, no scoring
    scores: list[float]


class Trainer:
    def __init__(self, workload: Workload, contestant: Contestant) -> None:
        def optimizer(run: Run) -> Any:
            def schedule(count: Array) -> Array:
                rise = (count + 1) / (WARM_UP * run.steps)
                fall = (run.steps - count) / ((1 - WARM_UP) * run.steps)
                return run.rate * jnp.minimum(rise, 1 if contestant.schedule_free else fall)

            return contestant.make(schedule)

        def keys(run: Run) -> Array:
            return jax.random.split(jax.random.key(run.seed))

        def start(run: Run) -> Any:
            params = workload.init(keys(run)[0])
            return params, optimizer(run).init(params)

        def advance(carry: Any, run: Run, first: int, end: int) -> Any:
            tx, key = optimizer(run), keys(run)[1]

            def step(index: Array, carry: Any) -> Any:
                params, state = carry
                grads = jax.grad(workload.loss)(params, key, index)
                updates, state = tx.update(grads, state, params)
                return optax.apply_updates(params, updates), state

            return jax.lax.fori_loop(first, end, step, carry)

        def score(carry: Any) -> Array:
            params, state = carry
            averaged = contestant.schedule_free
            return workload.score(gx.eval_params(state, params) if averaged else params)

        self.start, self.advance, self.score = map(jax.jit, (start, advance, score))

    def __call__(self, rate: float, steps: int, seed: int) -> float:
        """The score at the end of a run."""
        run = Run(rate, steps, seed)
        return float(self.score(self.advance(self.start(run), run, 0, steps)))


def in_turns(entries: Sequence[tuple[Trainer, Run]]) -> list[Curve]:
    """Time whole runs that take turns leg by leg, so that a noisy machine affects them alike."""
    carries = [trainer.start(run) for trainer, run in entries]
    laps: list[list[tuple[float, float]]] = [[] for _ in entries]
    for leg in range(LEGS):
        for i, (trainer, run) in enumerate(entries):
            first, end = (run.steps * n // LEGS for n in (leg, leg + 1))
            # An empty leg compiles, and frees the rival's scratch memory, off the clock.
            jax.block_until_ready(trainer.advance(carries[i], run, first, first))
            began = time.perf_counter()
            carries[i] = jax.block_until_ready(trainer.advance(carries[i], run, first, end))
            laps[i].append((time.perf_counter() - began, float(trainer.score(carries[i]))))
    return [
        Curve(run.steps, np.cumsum(seconds).tolist(), scores.tolist())
        for (_, run), (seconds, scores) in zip(entries, map(np.transpose, laps), strict=True)
    ]
