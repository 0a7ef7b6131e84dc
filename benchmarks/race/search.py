"""Finding an optimizer's best rate, and then the fewest steps in which it reaches a score.

A schedule is fitted to the length of its run, so each number of steps needs a run of its own.
"""

import functools
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

Train = Callable[[float, int, int], float]  # (rate, steps, seed) -> score, lower being better

ROUGH_RUNS, LENGTH_RUNS, FINE_RUNS = 5, 3, 5  # tuning runs, the same for every optimizer
SEEDS = (1, 2, 3)  # steps are counted on these; tuning uses 0, -1, ...
PATIENCE = 3  # the longest run, as a multiple of the workload's usual steps
PRECISION = 1.25  # the widest ratio of steps to interpolate across


class Result(NamedTuple):
    rate: float
    steps: list[float]  # for each seed; infinite where the longest run fell short
    grid: list[tuple[float, float]]  # the rates and scores that `rate` was the best of


def search(
    train: Train, target: float, rate: float, steps: int, tuning_seeds: int = 1, rounds: int = 1
) -> Result:
    """Tune from a usual rate and length, and then count the steps on three fresh seeds."""

    def score(rate: float, steps: int) -> float:
        runs = (on_seed(train, rate, steps, -i) for i in range(tuning_seeds))
        return statistics.geometric_mean(runs)

    longest, steps = PATIENCE * steps, steps // 3
    rate, grid = best_rate(functools.partial(score, steps=steps), rate, ROUGH_RUNS)
    for _ in range(rounds):
        scores = {steps: grid[rate]}
        for _ in range(LENGTH_RUNS):
            steps = min(round(estimate(scores, target, stride=2)), longest)
            scores[steps] = score(rate, steps)
        # The best rate depends on the length of the run, which is now better known.
        steps = min(round(estimate(scores, target, stride=2)), longest)
        rate, grid = best_rate(functools.partial(score, steps=steps), rate, FINE_RUNS)
    if not min(grid) < rate < max(grid):
        raise RuntimeError(
            f"The best rate, {rate:.3g}, lies at the edge of its grid: {grid}. "
            "Move the workload's `rate` towards it, or raise its `rounds`."
        )
    return Result(rate, count_steps(train, target, rate, steps, longest), sorted(grid.items()))


def count_steps(train: Train, target: float, rate: float, steps: int, longest: int) -> list[float]:
    """The steps that each seed needs, starting from a guess. The first miss ends the list."""
    counts = []
    for seed in SEEDS:
        score = functools.partial(on_seed, train, rate, seed=seed)
        counts.append(steps_needed(score, target, steps, longest))
        if counts[-1] == math.inf:
            break
        steps = round(counts[-1])
    return counts


def on_seed(train: Train, rate: float, steps: int, seed: int) -> float:
    """A run's score, made positive so that it has a logarithm. A diverged run's is infinite."""
    value = train(rate, steps, seed)
    return max(value, 1e-30) if math.isfinite(value) else math.inf


def best_rate(
    score: Callable[[float], float], rate: float, runs: int
) -> tuple[float, dict[float, float]]:
    """Double or halve the rate until the best has a neighbour on each side, and then close in."""
    grid: dict[float, float] = {}
    for _ in range(runs):
        grid[rate] = score(rate)
        rates = sorted(grid)
        best = min(rates, key=grid.__getitem__)
        if best == rates[-1] and grid[best] < math.inf:
            rate = best * 2
        elif best == rates[0]:
            rate = best / 2
        else:
            lower, higher = (rates[rates.index(best) + side] for side in (-1, 1))
            farther = lower if best / lower > 0.99 * higher / best else higher
            rate = math.sqrt(best * farther)
    return best, grid


def steps_needed(score: Callable[[int], float], target: float, steps: int, longest: int) -> float:
    """Bracket the target between a run that misses it and one that reaches it, and interpolate."""
    scores, stride = {}, 1.2
    while True:
        scores[steps] = score(steps)
        missed, reached = bracket(scores, target)
        if missed == longest:
            return math.inf
        if reached <= max(PRECISION * missed, missed + 1):
            return estimate(scores, target, stride) if missed else reached
        if missed and reached < math.inf:
            steps = round(math.sqrt(missed * reached))
        else:
            guess = estimate(scores, target, stride)
            steps = max(1, math.floor(guess)) if guess < steps else min(math.ceil(guess), longest)
            stride *= 1.2


def bracket(scores: dict[int, float], target: float) -> tuple[int, float]:
    """The longest run that missed short of any success, or 0; the shortest success, or infinity."""
    reached = min((steps for steps in scores if scores[steps] <= target), default=math.inf)
    return max((steps for steps in scores if steps < reached), default=0), reached


def estimate(scores: dict[int, float], target: float, stride: float) -> float:
    """Where the score crosses the target on log-log axes, or a stride beyond the runs so far."""
    missed, reached = bracket(scores, target)
    if not missed:
        return max(1, reached / stride)
    if reached == math.inf:
        return missed * stride
    high, low = scores[missed], scores[int(reached)]
    share = math.log(target / low) / math.log(high / low)
    return reached * (missed / reached) ** share
