"""The race's search, on problems whose answers are known."""

import itertools
import math

import pytest

from benchmarks.race import saved, search, tables
from benchmarks.race.contestants import CONTESTANTS
from benchmarks.race.workloads import WORKLOADS


def power_law(rate, steps, seed):
    """At the best rate, 0.03, this reaches 0.1 in `100 * (1 + seed)` steps. High rates diverge."""
    score = (1 + math.log(rate / 0.03) ** 2) / math.sqrt(steps / (1 + seed))
    return score if rate < 1 else math.nan


@pytest.mark.parametrize("rate", [0.002, 0.03, 1.5])
@pytest.mark.parametrize("steps", [300, 3000])
def test_finds_the_rate_and_each_seeds_steps_in_a_fixed_number_of_tuning_runs(rate, steps):
    seeds = []

    def train(rate, steps, seed):
        seeds.append(seed)
        return power_law(rate, steps, seed)

    result = search.search(train, 0.1, rate, steps)
    assert result.rate == pytest.approx(0.03, rel=0.3)
    slowdown = (1 + math.log(result.rate / 0.03) ** 2) ** 2
    assert result.steps == pytest.approx([200 * slowdown, 300 * slowdown, 400 * slowdown])
    assert seeds.count(0) == 13


def test_a_seed_that_misses_the_target_in_the_longest_run_has_no_count():
    assert search.search(power_law, 0.1, 0.03, 120).steps == pytest.approx([200, 300, math.inf])


def test_a_miss_ends_the_counting():
    assert search.count_steps(power_law, 0.1, 0.03, 100, 250) == pytest.approx([200, math.inf])


def test_the_saved_results_cover_the_race_and_print(capsys):
    entries = saved.entries()
    assert entries.keys() == set(itertools.product(WORKLOADS, CONTESTANTS))
    tables.print_tables(entries)
    assert "nan" not in capsys.readouterr().out


def test_a_rivals_miss_makes_the_speed_a_lower_bound(capsys):
    def entry(workload, optimizer):
        steps = math.inf if optimizer == "prodigy" else WORKLOADS[workload].steps
        return saved.Entry(workload, optimizer, 1.0, [steps / (1 + (optimizer == "auto"))], [], [])

    entries = {pair: entry(*pair) for pair in itertools.product(WORKLOADS, CONTESTANTS)}
    tables.print_speeds("Steps", entries, lambda entry: entry.mean_steps)
    assert "| **Geometric mean** | 2.00 | 2.00 | >6.00 | 2.00 |" in capsys.readouterr().out


def test_a_best_rate_at_the_edge_of_the_grid_is_refused():
    with pytest.raises(RuntimeError, match="edge of its grid"):
        search.search(power_law, 0.1, 1e-6, 300)
