"""Run the race: search for rates and steps, time the optimizers in turns, and report.

Each search is saved as it ends, and a later call takes up the missing ones and times everything
again. Naming optimizers or workloads repeats their searches.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from benchmarks.race import results
from benchmarks.race.contestants import CONTESTANTS
from benchmarks.race.search import PATIENCE, SEEDS, Result, search
from benchmarks.race.training import Curve, Run, Trainer, in_turns
from benchmarks.race.workloads import WORKLOADS

OUTPUT = Path("output/race")


def saved(workload: str, optimizer: str) -> Path:
    return OUTPUT / f"{workload}.{optimizer}.json"


def load(workload: str) -> dict[str, Result]:
    files = {name: saved(workload, name) for name in CONTESTANTS}
    return {name: Result(**json.loads(f.read_text())) for name, f in files.items() if f.exists()}


def search_and_save(name: str, optimizer: str) -> str:
    began, workload = time.perf_counter(), WORKLOADS[name]()
    train = Trainer(workload, CONTESTANTS[optimizer])
    effort = workload.tuning_seeds, workload.rounds
    result = search(train, workload.target, workload.rate, workload.steps, *effort)
    saved(name, optimizer).write_text(json.dumps(result._asdict()))
    steps = ", ".join(f"{count:.0f}" for count in result.steps)
    return f"{steps} steps at a rate of {result.rate:.2g} ({time.perf_counter() - began:.0f} s)"


def time_workload(name: str) -> dict[str, Curve]:
    """One run for each optimizer, as long as its mean number of steps."""
    workload, entries = WORKLOADS[name](), {}
    for optimizer, result in load(name).items():
        steps = round(min(statistics.geometric_mean(result.steps), PATIENCE * workload.steps))
        run = Run(result.rate, steps, SEEDS[0])
        entries[optimizer] = Trainer(workload, CONTESTANTS[optimizer]), run
    return dict(zip(entries, in_turns(list(entries.values())), strict=True))


def start_worker(cores: Any) -> None:
    if hasattr(os, "sched_setaffinity"):  # XLA starts a thread for each core that it may use
        os.sched_setaffinity(0, {cores.get()})
    # The timing then reuses the programs that the searches compiled.
    jax.config.update("jax_compilation_cache_dir", str(OUTPUT / "compiled"))


def workers(most: int) -> ProcessPoolExecutor:
    """Processes with one core each: these small steps gain little from a second."""
    context = multiprocessing.get_context("spawn")
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(most)
    cores = context.SimpleQueue()
    for core in sorted(allowed)[:most]:
        cores.put(core)
    return ProcessPoolExecutor(min(most, len(allowed)), context, start_worker, (cores,))


def run_searches(pairs: list[tuple[str, str]], jobs: int) -> None:
    failures = []
    with workers(jobs) as pool:
        searches = {pool.submit(search_and_save, *pair): ", ".join(pair) for pair in pairs}
        for done in tqdm(as_completed(searches), "Searching", len(searches), smoothing=0):
            tqdm.write(f"{searches[done]}: {done.exception() or done.result()}")
            if done.exception():
                failures.append((searches[done], done.exception()))
    if failures:
        names, errors = zip(*failures, strict=True)
        raise ExceptionGroup(f"These searches failed: {'; '.join(names)}", errors)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.race", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--optimizers", nargs="+", choices=CONTESTANTS)
    parser.add_argument("--jobs", type=int, default=2, help="searches at once (default: 2)")
    options = parser.parse_args()
    names = options.workloads or list(WORKLOADS)
    pairs = list(itertools.product(names, options.optimizers or CONTESTANTS))

    OUTPUT.mkdir(parents=True, exist_ok=True)
    if options.workloads or options.optimizers:
        for pair in pairs:
            saved(*pair).unlink(missing_ok=True)
    missing = [pair for pair in pairs if not saved(*pair).exists()]
    if len(missing) < len(pairs):
        print(f"Reusing {len(pairs) - len(missing)} searches. Delete {OUTPUT} to start afresh.")
    run_searches(missing, options.jobs)

    with workers(1) as pool:
        timed = tqdm(pool.map(time_workload, names), "Timing", len(names))
        curves = dict(zip(names, timed, strict=True))
    results.print_tables({name: load(name) for name in names}, curves)
    results.plot(curves).savefig(OUTPUT / "race.png", dpi=110)
    print(f"\nThe plot is {OUTPUT / 'race.png'}")
