"""Time optimizer steps beside optax: `python -m benchmarks.steps --help`."""

import argparse
import itertools

import optax

from benchmarks import report
from benchmarks.callers import CALLERS
from benchmarks.recipes import RECIPES
from benchmarks.timing import race
from benchmarks.trees import TREES, random_tree

COLUMNS = "Recipe", "Tree", "Call", "ms", "optax ms", "Speed", "Compile speed", "Scratch (optax)"


def measure(name: str, tree: str, call: str) -> list[str]:
    """Speeds are optax's time over ours. Scratch is in bytes per parameter."""
    recipe = RECIPES[name]
    params, grads = (random_tree(TREES[tree](), seed, recipe.dtype) for seed in (0, 1))
    ours, theirs = (CALLERS[call](tx, params, grads) for tx in (recipe.ours, recipe.theirs))
    result = race([ours, theirs], 1 if call == "scanned" else recipe.window)
    cells = [*map(report.milliseconds, result.seconds), f"{result.ratios[1]:.2f}x"]
    if ours.compile_seconds is None:
        return [*cells, "", ""]
    scratch = [runner.scratch_bytes / optax.tree.size(params) for runner in (ours, theirs)]
    cells.append(f"{theirs.compile_seconds / ours.compile_seconds:.2f}x")
    return [*cells, "{:.1f} ({:.1f})".format(*scratch)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, choices, default in [
        ("--recipes", RECIPES, list(RECIPES)),
        ("--trees", TREES, ["transformer-23M"]),
        ("--calls", CALLERS, ["donated"]),
    ]:
        parser.add_argument(option, nargs="+", choices=list(choices), default=default)
    args = parser.parse_args()
    report.header(*COLUMNS)
    for call, tree, name in itertools.product(args.calls, args.trees, args.recipes):
        report.row(name, tree, call, *measure(name, tree, call))


if __name__ == "__main__":
    main()
