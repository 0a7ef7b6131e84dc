"""Forward, backward and update for a 19M transformer: `python -m benchmarks.training_step`."""

import functools

import optax

from benchmarks import language_model as lm
from benchmarks import report
from benchmarks.callers import DONATE, Runner
from benchmarks.recipes import RECIPES
from benchmarks.timing import race


def main() -> None:
    params = lm.init(0, width=512, layers=6)
    report.header("Recipe", "Tokens", "ms", "optax ms", "Speed", "Plain SGD ms")
    for name in ("clip+adamw", "clip+noise+adamw"):
        for size in (2, 16):
            batch = lm.batches(0, 1, size)[0]
            runners = [
                Runner(
                    functools.partial(lm.training_step, tx),
                    (params, tx.init(params)),
                    batch,
                    DONATE,
                )
                for tx in (*RECIPES[name][:2], optax.sgd(1e-3))
            ]
            result = race(runners, budget=25)
            ours, theirs, plain = map(report.milliseconds, result.seconds)
            report.row(name, size * lm.CONTEXT, ours, theirs, f"{result.ratios[1]:.2f}x", plain)


if __name__ == "__main__":
    main()
