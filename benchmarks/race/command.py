"""Run the race: find each optimizer's rate and steps, time the optimizers in turns, and report.

Searches are saved in the repository, so by default only the timing is repeated. Naming optimizers
or workloads repeats their searches too.
"""

import argparse
import functools
import itertools
import os
from pathlib import Path

import jax
from tqdm import tqdm

from benchmarks.race import saved, tables
from benchmarks.race.contestants import CONTESTANTS
from benchmarks.race.saved import Entry
from benchmarks.race.search import PATIENCE, SEEDS, Result, count_steps, search
from benchmarks.race.training import Run, Trainer, seconds_for_a_step
from benchmarks.race.workloads import WORKLOADS, Workload

OUTPUT = Path("output/race")


@functools.cache
def load(name: str) -> Workload:
    return WORKLOADS[name]()


@functools.cache
def trainer(name: str, optimizer: str) -> Trainer:
    return Trainer(load(name), CONTESTANTS[optimizer])


def enter(name: str, optimizer: str) -> Entry:
    """Count an optimizer's steps to the target, after tuning it unless its rate is fixed."""
    workload, train = load(name), trainer(name, optimizer)
    target, steps = workload.target, workload.steps
    if rate := CONTESTANTS[optimizer].fixed_rate:
        result = Result(rate, count_steps(train, target, rate, steps, PATIENCE * steps), [])
    else:
        result = search(train, target, workload.rate, steps, workload.tuning_seeds, workload.rounds)
    entry = Entry(name, optimizer, *result, curve=[])
    return entry._replace(curve=train.curve(typical_run(entry)))


def typical_run(entry: Entry) -> Run:
    return Run(entry.rate, round(entry.mean_steps), SEEDS[0])


def timed(entries: list[Entry]) -> list[Entry]:
    runs = [(trainer(entry.workload, entry.optimizer), typical_run(entry)) for entry in entries]
    times = zip(entries, seconds_for_a_step(runs), strict=True)
    return [entry._replace(step_seconds=seconds) for entry, seconds in times]


def set_up() -> None:
    """Use one core, since these small steps gain little from a second, and keep compiled code."""
    if hasattr(os, "sched_setaffinity"):  # XLA starts a thread for each core that it may use
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    OUTPUT.mkdir(parents=True, exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(OUTPUT / "compiled"))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.race", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--optimizers", nargs="+", choices=CONTESTANTS)
    options = parser.parse_args()
    set_up()

    named = itertools.product(options.workloads or WORKLOADS, options.optimizers or CONTESTANTS)
    repeated = set(named) if options.workloads or options.optimizers else set()
    kept = saved.entries().keys() - repeated
    pairs = [pair for pair in itertools.product(WORKLOADS, CONTESTANTS) if pair not in kept]
    for pair in tqdm(pairs, "Searching", disable=not pairs):
        saved.save(enter(*pair))
    for name in tqdm(WORKLOADS, "Timing"):
        entries = saved.entries()
        saved.save(*timed([entries[name, optimizer] for optimizer in CONTESTANTS]))

    tables.print_tables(saved.entries())
    tables.plot(saved.entries()).savefig(OUTPUT / "race.png", dpi=100)
    print(f"\nThe picture is {OUTPUT / 'race.png'}")
