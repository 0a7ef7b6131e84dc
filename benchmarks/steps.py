"""Time optimizer steps beside optax: `python -m benchmarks.steps --help`."""

import argparse
import itertools

import jax
import optax

from benchmarks.callers import CALLERS
from benchmarks.recipes import RECIPES
from benchmarks.timing import race
from benchmarks.trees import TREES, random_tree

COLUMNS = "recipe", "tree", "call", "ms", "optax ms", "speed", "compile speed", "scratch (optax)"


def row(name: str, tree: str, call: str) -> str:
    """Speeds are optax's time over ours. Scratch is in bytes per parameter."""
    recipe = RECIPES[name]
    params, grads = (random_tree(tree, seed, recipe.dtype) for seed in (0, 1))
    ours, theirs = (CALLERS[call](tx, params, grads) for tx in (recipe.ours, recipe.theirs))
    result = race([ours, theirs], 1 if call == "scanned" else recipe.window)
    cells = [name, tree, call, *(f"{1e3 * s:.3g}" for s in result.seconds)]
    cells.append(f"{result.ratios[1]:.2f}x")
    if ours.compile_seconds is None:
        return "| " + " | ".join([*cells, "", ""]) + " |"
    scratch = [runner.scratch_bytes / optax.tree.size(params) for runner in (ours, theirs)]
    cells.append(f"{theirs.compile_seconds / ours.compile_seconds:.2f}x")
    return "| " + " | ".join([*cells, "{:.1f} ({:.1f})".format(*scratch)]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, choices, default in [
        ("--recipes", RECIPES, list(RECIPES)),
        ("--trees", TREES, ["transformer-23M"]),
        ("--calls", CALLERS, ["donated"]),
    ]:
        parser.add_argument(option, nargs="+", choices=list(choices), default=default)
    args = parser.parse_args()
    print(f"\njax {jax.__version__}, optax {optax.__version__}, {jax.devices()[0].device_kind}\n")
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    for call, tree, name in itertools.product(args.calls, args.trees, args.recipes):
        print(row(name, tree, call), flush=True)


if __name__ == "__main__":
    main()
