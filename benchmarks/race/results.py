"""The race's tables and its plot."""

import math
from statistics import geometric_mean

from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.race.contestants import CONTESTANTS
from benchmarks.race.search import Result
from benchmarks.race.training import Curve
from benchmarks.race.workloads import WORKLOADS

RIVALS = ("adamw", "optax-muon")

Costs = dict[str, dict[str, float]]  # for each workload, for each optimizer


def print_tables(found: dict[str, dict[str, Result]], curves: dict[str, dict[str, Curve]]) -> None:
    """Each optimizer's steps and seconds, and then its speed against each rival."""
    steps: Costs = {name: {} for name in found}
    seconds: Costs = {name: {} for name in found}
    report.header("Workload", "Optimizer", "Rate", "Steps for each seed", "Step, ms", "Seconds")
    for name, results in found.items():
        for optimizer, result in results.items():
            curve = curves[name][optimizer]
            each = curve.seconds[-1] / curve.steps
            steps[name][optimizer] = geometric_mean(result.steps)
            seconds[name][optimizer] = steps[name][optimizer] * each
            report.row(
                title(name),
                CONTESTANTS[optimizer].label,
                f"{result.rate:.2g}",
                ", ".join(cell(count, "{:.0f}") for count in result.steps),
                report.milliseconds(each),
                cell(seconds[name][optimizer], "{:.3g}"),
            )
    for rival in RIVALS:
        print_speeds("steps", steps, rival)
        print_speeds("seconds", seconds, rival)


def print_speeds(unit: str, costs: Costs, rival: str) -> None:
    """A rival's cost over each other optimizer's, for those that have run on every workload."""
    entered = [name for name in CONTESTANTS if all(name in row for row in costs.values())]
    if rival not in entered:
        return
    others = [name for name in entered if name != rival]
    groups = {title(name): [name] for name in costs}
    groups["**Geometric mean**"] = list(costs)
    groups["Mean, not held out"] = [name for name in costs if not WORKLOADS[name].held_out]
    groups["Mean, held out"] = [name for name in costs if WORKLOADS[name].held_out]
    heading = f"{CONTESTANTS[rival].label}'s {unit} over those of"
    report.header(heading, *(CONTESTANTS[name].label for name in others))
    for label, names in groups.items():
        if names:
            means = {who: geometric_mean(costs[name][who] for name in names) for who in entered}
            report.row(label, *(speed(means[rival], means[name]) for name in others))


def speed(rivals_cost: float, cost: float) -> str:
    if math.isinf(rivals_cost):
        return "both missed" if math.isinf(cost) else "the rival missed"
    return "missed" if math.isinf(cost) else f"{rivals_cost / cost:.2f}x"


def cell(cost: float, form: str) -> str:
    return form.format(cost) if math.isfinite(cost) else "missed"


def title(workload: str) -> str:
    return workload + " (held out)" * WORKLOADS[workload].held_out


def plot(curves: dict[str, dict[str, Curve]]) -> Figure:
    """Loss against training time. A run is fitted to its length, so it ends near the target."""
    figure = Figure((12, 6.5), layout="constrained")
    lines = {}
    for index, (name, runs) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(2, 3, index, title=title(name), xlabel="seconds", ylabel="loss")
        for optimizer, curve in runs.items():
            colour = f"C{list(CONTESTANTS).index(optimizer)}"
            [lines[CONTESTANTS[optimizer].label]] = axes.semilogy(
                curve.seconds, curve.scores, "o-", color=colour, markevery=[-1]
            )
        lines["target"] = axes.axhline(WORKLOADS[name].target, color="grey", linestyle=":")
        axes.set_xlim(left=0)
    figure.legend(lines.values(), lines, loc="center", bbox_to_anchor=(5 / 6, 1 / 4), frameon=False)
    return figure
