"""Each recipe's counts beside optax's, compiled for H100s: `python -m benchmarks.cuda`."""

import argparse

from benchmarks import report
from benchmarks.cuda.cases import CASES, TREES, Measured, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="+", choices=TREES, default=["llama"])
    parser.add_argument("--recipes", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    print("Ours / optax's, on each H100. Bytes, matmul, state and scratch are for each parameter.")
    for tree in arguments.trees:
        report.header(tree, *Measured._fields)
        for name in arguments.recipes:
            ours, theirs = (measure(setup, tree) for setup in CASES[name])
            pairs = zip(ours, theirs, strict=True)
            report.row(name, *(" / ".join(map(_rounded, pair)) for pair in pairs))


def _rounded(number: float) -> str:
    return f"{round(number, 2 if number < 10 else 1 if number < 100 else 0):g}"


if __name__ == "__main__":
    main()
