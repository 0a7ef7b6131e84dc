"""Training one workload with one optimizer, compiled once for every rate, length and seed."""

import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import optax
from jax import Array

from benchmarks.race.contestants import Contestant
from benchmarks.race.workloads import Workload

CURVE_POINTS = 12
TURNS, STEPS_IN_A_TURN = 5, 20  # a turn spans a whole number of the periods of SOAP's refresh


class Run(NamedTuple):
    rate: float
    steps: int
    seed: int


class Trainer:
    def __init__(self, workload: Workload, contestant: Contestant) -> None:
        def keys(run: Run) -> Array:
            return jax.random.split(jax.random.key(run.seed))

        def start(run: Run) -> Any:
            params = workload.init(keys(run)[0])
            return params, contestant.make(run.rate, run.steps).init(params)

        def advance(carry: Any, run: Run, first: int, end: int) -> Any:
            tx, key = contestant.make(run.rate, run.steps), keys(run)[1]

            def step(index: Array, carry: Any) -> Any:
                params, state = carry
                grads = jax.grad(workload.loss)(params, key, index)
                updates, state = tx.update(grads, state, params)
                return optax.apply_updates(params, updates), state

            return jax.lax.fori_loop(first, end, step, carry)

        def score(carry: Any) -> Array:
            params, state = carry
            return workload.score(contestant.scored(state, params))

        self.start, self.advance, self.score = map(jax.jit, (start, advance, score))

    def __call__(self, rate: float, steps: int, seed: int) -> float:
        """The score at the end of a run."""
        run = Run(rate, steps, seed)
        return float(self.score(self.advance(self.start(run), run, 0, steps)))

    def curve(self, run: Run) -> list[tuple[int, float]]:
        """Pairs of a step and the score after it, evenly spaced over a run."""
        carry, points = self.start(run), []
        marks = (run.steps * n // CURVE_POINTS for n in range(CURVE_POINTS + 1))
        for first, end in itertools.pairwise(marks):
            carry = self.advance(carry, run, first, end)
            points.append((end, float(self.score(carry))))
        return points


def seconds_for_a_step(entries: Sequence[tuple[Trainer, Run]]) -> list[float]:
    """The median CPU time of each run's steps. Runs take turns, so noise affects them alike."""
    carries = [trainer.start(run) for trainer, run in entries]
    laps: list[list[float]] = [[] for _ in entries]
    for first in range(0, TURNS * STEPS_IN_A_TURN, STEPS_IN_A_TURN):
        for i, (trainer, run) in enumerate(entries):
            # An empty turn compiles, and frees the rival's scratch memory, off the clock.
            jax.block_until_ready(trainer.advance(carries[i], run, first, first))
            began = time.process_time()
            carries[i] = trainer.advance(carries[i], run, first, first + STEPS_IN_A_TURN)
            jax.block_until_ready(carries[i])
            laps[i].append((time.process_time() - began) / STEPS_IN_A_TURN)
    return [statistics.median(seconds) for seconds in laps]
