"""Six optimizers cross a narrow bowl in thirty steps. Run as `python -m examples.bowl`."""

from pathlib import Path

import jax
from matplotlib import pyplot as plt

import gradxform as gx
from gradxform import plot


def bowl(point: jax.Array) -> jax.Array:
    x, y = point
    return x**2 / 20 + y**2


def main() -> None:
    optimizers = {
        "sgd(0.95)": gx.sgd(0.95),
        "momentum(0.1)": gx.momentum(0.1),
        "nesterov(0.1)": gx.nesterov(0.1),
        "adagrad(1.5)": gx.adagrad(1.5),
        "rmsprop(0.15)": gx.rmsprop(0.15),
        "adam(0.3)": gx.adam(0.3),
    }
    figure, axes = plt.subplots(2, 3, figsize=(11, 5), sharex=True, sharey=True, layout="tight")
    for ax, (name, optimizer) in zip(axes.flat, optimizers.items(), strict=True):
        plot.optimizer_paths(bowl, {name: optimizer}, (-7, 2), xlim=(-8, 4), ylim=(-3, 3), ax=ax)
        x, y = ax.lines[0].get_xydata()[-1]
        print(f"{name:14} ends at ({x:7.4f}, {y:7.4f})")
        ax.plot(0, 0, "k+")
        ax.label_outer()
    figure.suptitle("Thirty steps on x²/20 + y², from (-7, 2)")
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/bowl.png", dpi=90)
    print("Wrote output/bowl.png")


if __name__ == "__main__":
    main()
