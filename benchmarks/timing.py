"""Timing rivals in turns, so that a noisy machine affects them alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

Runner = Callable[[], object]


class Race(NamedTuple):
    seconds: list[float]  # the median time of each runner
    ratios: list[float]  # the median over rounds of each runner's time over the first one's


def seconds(runner: Runner, calls: int) -> float:
    """The mean time of a call that follows one like it.

    XLA frees a call's scratch memory after its result is ready. Without the untimed first call,
    each runner would pay for its rival's scratch in place of its own.
    """
    jax.block_until_ready(runner())
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(runner())
    return (time.perf_counter() - start) / calls


def race(runners: Sequence[Runner], window: int = 1, budget: float = 1.5) -> Race:
    """Time at least five rounds of whole windows of calls, for about `budget` seconds."""
    estimate = window * sum(seconds(runner, window) for runner in runners)
    windows = max(1, int(0.03 / estimate))
    count = max(5, int(budget / (estimate * (windows + 1))))
    rounds = [[seconds(runner, windows * window) for runner in runners] for _ in range(count)]
    columns = range(len(runners))
    return Race(
        [statistics.median(row[i] for row in rounds) for i in columns],
        [statistics.median(row[i] / row[0] for row in rounds) for i in columns],
    )
