"""The race's tables and its picture."""

from collections.abc import Callable
from statistics import geometric_mean

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from benchmarks import report
from benchmarks.race.contestants import CONTESTANTS
from benchmarks.race.saved import Entry
from benchmarks.race.workloads import WORKLOADS

SWEEP = 5  # the runs that finding a learning rate is taken to cost
COLOURS = dict(zip(CONTESTANTS, ("C3", "C0", "C2", "C4", "C7"), strict=True))
GROUPS = {
    "**Geometric mean**": list(WORKLOADS),
    "Mean, not held out": [name for name, kind in WORKLOADS.items() if not kind.held_out],
    "Mean, held out": [name for name, kind in WORKLOADS.items() if kind.held_out],
}

Entries = dict[tuple[str, str], Entry]


def print_tables(entries: Entries) -> None:
    """Each optimizer's steps and seconds, and then `auto`'s speed against each rival."""
    report.header("Workload", "Optimizer", "Rate", "Steps for each seed", "Step, ms", "Seconds")
    for name in WORKLOADS:
        for optimizer, contestant in CONTESTANTS.items():
            entry = entries[name, optimizer]
            report.row(
                title(name),
                contestant.label,
                f"{entry.rate:.2g}",
                ", ".join(f"{count:.0f}" for count in entry.steps).replace("inf", "missed"),
                report.milliseconds(entry.step_seconds),
                "" if entry.missed else f"{entry.seconds:.3g}",
            )
    print_speeds("Steps", entries, lambda entry: entry.mean_steps)
    print_speeds("Seconds", entries, lambda entry: entry.seconds)
    print_speeds("Seconds with the sweep", entries, seconds_with_sweep)


def seconds_with_sweep(entry: Entry) -> float:
    return entry.seconds * (SWEEP if CONTESTANTS[entry.optimizer].fixed_rate is None else 1)


def print_speeds(unit: str, entries: Entries, cost: Callable[[Entry], float]) -> None:
    """Each rival's cost over that of `auto`. Where one of them missed, that is only a bound."""

    def speed(rival: str, names: list[str]) -> str:
        pairs = [(entries[name, rival], entries[name, "auto"]) for name in names]
        ratio = geometric_mean(cost(theirs) / cost(ours) for theirs, ours in pairs)
        bound = ">" * any(theirs.missed for theirs, _ in pairs)
        bound += "<" * any(ours.missed for _, ours in pairs)
        return "both missed" if bound == "><" else f"{bound}{ratio:.2f}"

    rivals = [name for name in CONTESTANTS if name != "auto"]
    report.header(unit, *(CONTESTANTS[rival].label for rival in rivals))
    for label, names in ({title(name): [name] for name in WORKLOADS} | GROUPS).items():
        report.row(label, *(speed(rival, names) for rival in rivals))


def title(workload: str) -> str:
    return workload + " (held out)" * WORKLOADS[workload].held_out


def plot(entries: Entries) -> Figure:
    """Loss against training time. A run is fitted to its length, so it ends near the target."""
    figure = Figure((13, 7.8), layout="constrained")
    panels, lines = figure.subplots(3, 4).ravel(), {}
    for axes, (name, workload) in zip(panels, WORKLOADS.items(), strict=True):
        for optimizer, contestant in CONTESTANTS.items():
            entry, ours = entries[name, optimizer], optimizer == "auto"
            steps, scores = np.transpose(entry.curve)
            [lines[contestant.label]] = axes.semilogy(
                steps * entry.step_seconds,
                scores,
                "o-",
                color=COLOURS[optimizer],
                markevery=[] if entry.missed else [-1],
                linewidth=2.5 if ours else 1.2,
                zorder=3 if ours else 2,
            )
        lines["target"] = axes.axhline(workload.target, color="black", linestyle=":", linewidth=1)
        slowest = max(entries[name, optimizer].seconds for optimizer in ("auto", "adamw"))
        axes.set(title=title(name), xlim=(0, 1.5 * slowest))
        if axes.get_ylim()[1] > 10 * axes.get_ylim()[0]:
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_yscale("linear")
    figure.supxlabel("Seconds of training on one CPU core, not counting any search for a rate")
    figure.supylabel("Loss")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=6, frameon=False)
    return figure
