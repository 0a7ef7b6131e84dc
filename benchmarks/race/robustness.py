"""How the best `scale` of `auto` moves with a model's width, a run's length and the batch size.

Run as `python -m benchmarks.race.robustness`. It makes only the runs that are missing from
`results/robustness.jsonl`, so delete lines there to repeat them.
"""

import functools
import itertools

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from tqdm import tqdm

from benchmarks import report
from benchmarks.race import saved
from benchmarks.race.command import OUTPUT, set_up
from benchmarks.race.contestants import CONTESTANTS
from benchmarks.race.search import SEEDS
from benchmarks.race.training import Trainer
from benchmarks.race.workloads import WORKLOADS

LENGTHS = {"photograph": 500, "transformer": 300}  # the steps of an unchanged run
CHANGES, FACTORS, SCALES = ("width", "length", "batch"), (0.25, 1, 4), (0.25, 0.5, 1, 2, 4)
# On the largest transformers, AdamW also runs for twice as many steps, at each of these rates.
ADAMW_RATES = {"width": (1.25e-3, 2.5e-3, 5e-3), "length": (5e-3, 1e-2, 2e-2)}


@functools.cache
def trainer(name: str, optimizer: str, width: float, batch: float) -> Trainer:
    kind = WORKLOADS[name]
    sizes = {"WIDTH": round(width * kind.WIDTH), "BATCH": round(batch * kind.BATCH)}
    return Trainer(type(name, (kind,), sizes)(), CONTESTANTS[optimizer])


def score(name: str, optimizer: str, change: str, factor: float, rate: float) -> float:
    """The final score of one run, which is made only if it has not been saved."""
    width, length, batch = (factor if each == change else 1 for each in CHANGES)
    steps = round(LENGTHS[name] * length * (2 if optimizer == "adamw" else 1))
    run = {"workload": name, "optimizer": optimizer, "width": width, "batch": batch}
    run |= {"steps": steps, "rate": rate}
    for record in saved.read("robustness"):
        if run.items() <= record.items():
            return record["score"]
    result = trainer(name, optimizer, width, batch)(float(rate), steps, SEEDS[0])
    saved.write("robustness", [*saved.read("robustness"), run | {"score": result}])
    return result


def plot() -> Figure:
    figure = Figure((11, 6), layout="constrained")
    panels = figure.subplots(len(LENGTHS), len(CHANGES), sharex=True, sharey="row")
    for axes, (name, change) in zip(panels.flat, itertools.product(LENGTHS, CHANGES), strict=True):
        for factor in FACTORS:
            scores = [score(name, "auto", change, factor, scale) for scale in SCALES]
            axes.loglog(SCALES, scores, "o-", label=f"{change} × {factor}")
        axes.axvline(1, color="black", linestyle=":", linewidth=1)
        axes.set(title=name, xticks=SCALES, xticklabels=map(str, SCALES))
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_yticks([], minor=True)
        axes.legend(frameon=False)
    figure.supxlabel("scale")
    figure.supylabel("Final loss")
    return figure


def main() -> None:
    set_up()
    rows = list(itertools.product(LENGTHS, CHANGES, FACTORS))
    scores = [[score(name, "auto", *row, scale) for scale in SCALES] for name, *row in tqdm(rows)]
    report.header("Workload", "Change", *(f"`scale={scale}`" for scale in SCALES))
    for (name, change, factor), row in zip(rows, scores, strict=True):
        report.row(name, f"{change} × {factor}", *(f"{value:.4g}" for value in row))

    report.header("Transformer", "`auto`", "AdamW for twice the steps, at each rate")
    for change, rates in ADAMW_RATES.items():
        theirs = (f"{rate}: {score('transformer', 'adamw', change, 4, rate):.4g}" for rate in rates)
        ours = score("transformer", "auto", change, 4, 1)
        report.row(f"{change} × 4", f"{ours:.4g}", ", ".join(theirs))
    plot().savefig(OUTPUT / "scale.png", dpi=100)
    print(f"\nThe picture is {OUTPUT / 'scale.png'}")


if __name__ == "__main__":
    main()
