"""Do larger batches find sharper minima? Run as `python -m examples.batch_size`.

Every run takes the same number of SGD steps at the same learning rate, so the batch size
changes only the noise in the gradient.
"""

import functools

import jax

import gradxform as gx
from examples import digits
from gradxform import study

SEEDS, EXAMPLES, STEPS, RATE = 5, 1024, 4096, 0.2


def measure(key: jax.Array, batch_size: int, data: digits.Data) -> tuple[study.Fit, jax.Array]:
    init_key, fit_key, sharpness_key = jax.random.split(key, 3)
    run = study.fit(
        digits.losses,
        digits.init(init_key),
        gx.sgd(RATE),
        data,
        epochs=STEPS * batch_size // EXAMPLES,
        batch_size=batch_size,
        key=fit_key,
    )
    return run, gx.sharpness(functools.partial(digits.loss, batch=data), run.params, sharpness_key)


def main() -> None:
    data, _, test = digits.load(train_size=EXAMPLES)
    keys = jax.random.split(jax.random.key(0), SEEDS)
    results = {
        size: jax.vmap(functools.partial(measure, batch_size=size, data=data))(keys)
        for size in (4, 16, 64, 256, EXAMPLES)
    }
    print(f"Mean ± standard deviation over {SEEDS} seeds.\n")
    print("| Batch size | Training loss | Sharpness | Test % |\n|---|---|---|---|")
    for size, (run, sharpness) in results.items():
        accuracy = 100 * jax.vmap(digits.accuracy, (0, None))(run.params, test)
        print(
            f"| {size} | {run.history.train_loss[:, -1].mean():.4f} "
            f"| {sharpness.mean():.2f} ± {sharpness.std():.2f} "
            f"| {accuracy.mean():.1f} ± {accuracy.std():.1f} |"
        )


if __name__ == "__main__":
    main()
