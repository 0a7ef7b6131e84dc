"""The race's results, which are kept in the repository so that no search has to be repeated."""

import json
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.race.search import PATIENCE
from benchmarks.race.workloads import WORKLOADS

FOLDER = Path(__file__).parent / "results"


class Entry(NamedTuple):
    """One optimizer on one workload."""

    workload: str
    optimizer: str
    rate: float
    steps: list[float]  # for each seed, to reach the target
    grid: list[tuple[float, float]]  # the rates and scores that `rate` was the best of
    curve: list[tuple[int, float]]  # the steps and scores of one run
    step_seconds: float = math.nan

    @property
    def missed(self) -> bool:
        return math.inf in self.steps

    @property
    def mean_steps(self) -> float:
        """The geometric mean over seeds. A miss counts as the longest run, which flatters it."""
        longest = PATIENCE * WORKLOADS[self.workload].steps
        return longest if self.missed else statistics.geometric_mean(self.steps)

    @property
    def seconds(self) -> float:
        return self.mean_steps * self.step_seconds


def read(name: str) -> list[dict[str, Any]]:
    file = FOLDER / f"{name}.jsonl"
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def write(name: str, records: list[dict[str, Any]]) -> None:
    """Save one record on each line, with numbers cut to five digits."""
    short = json.loads(json.dumps(records), parse_float=lambda text: float(f"{float(text):.5g}"))
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in short))


def entries() -> dict[tuple[str, str], Entry]:
    """Every saved entry, by workload and optimizer."""
    return {(record["workload"], record["optimizer"]): Entry(**record) for record in read("race")}


def save(*new: Entry) -> None:
    merged = entries() | {(entry.workload, entry.optimizer): entry for entry in new}
    write("race", [merged[key]._asdict() for key in sorted(merged)])
