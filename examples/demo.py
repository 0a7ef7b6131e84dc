"""`auto`, with no learning rate, and ten optimizers with one, train a network on digits.

Run as `make demo`.
"""

import time
from pathlib import Path

import jax
import optax
from matplotlib import pyplot as plt

import gradxform as gx
from examples import digits
from gradxform import plot, study

EPOCHS, BATCH_SIZE = 40, 32


def main() -> None:
    train, validation, test = digits.load()
    steps = EPOCHS * len(train[1]) // BATCH_SIZE
    optimizers = {
        "auto": gx.auto(steps, pretrained=False),
        "sgd": gx.sgd(0.3),
        "momentum": gx.momentum(0.05),
        "nesterov": gx.nesterov(0.05),
        "adagrad": gx.adagrad(0.05),
        "adadelta": gx.adadelta(),
        "rmsprop": gx.rmsprop(0.003),
        "adam": gx.adam(0.005),
        "adamw": gx.adamw(optax.cosine_decay_schedule(0.01, steps), weight_decay=0.1),
        "muon": gx.muon(optax.cosine_decay_schedule(0.01, steps), weight_decay=0.1),
        "soap": gx.soap(optax.cosine_decay_schedule(0.01, steps), weight_decay=0.1),
    }
    start = digits.init(jax.random.key(0))
    figure, axes = plt.subplots(3, 4, figsize=(14, 9), sharex=True, sharey=True, layout="tight")
    axes.flat[-1].set_axis_off()
    rows = []
    for ax, (name, optimizer) in zip(axes.flat, optimizers.items(), strict=False):
        print(optimizer, flush=True)
        began = time.perf_counter()
        run = study.fit(
            digits.losses,
            start,
            optimizer,
            train,
            validation=validation,
            epochs=EPOCHS,
            batch_size=BATCH_SIZE,
            key=0,
        )
        seconds = time.perf_counter() - began
        rows.append(f"{name:10}{digits.accuracy(run.params, test):15.1%}{seconds:9.1f}")
        plot.learning_curves(run, ax=ax).set(title=name, yscale="log")
        ax.label_outer()

    print(f"\n{'optimizer':10}{'test accuracy':>15}{'seconds':>9}", *rows, sep="\n")
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/demo.png", dpi=90)
    print("The times include compilation. The learning curves are in output/demo.png")


if __name__ == "__main__":
    main()
