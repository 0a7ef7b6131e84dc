"""A network overfits 150 digits; what does each regularizer do to the gap?

Every setting is fixed beforehand, and every loss reported is plain cross-entropy on clean images.
Run as `python -m examples.regularizers`.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dm_pix
import jax
import numpy as np
import optax
from matplotlib import pyplot as plt

import gradxform as gx
from examples import digits
from gradxform import augment, layers, plot, study

SEEDS, EPOCHS, RATE, WIDTH = 5, 200, 3e-3, 128

Augment = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


def each_image(change: Callable[[jax.Array, jax.Array], jax.Array]) -> Augment:
    """Make an augmentation from `change(key, image)`, with a key for every image."""
    return lambda key, x, y: (jax.vmap(change)(jax.random.split(key, len(x)), x), y)


def crop(key: jax.Array, image: jax.Array) -> jax.Array:
    return dm_pix.random_crop(key, dm_pix.pad_to_size(image, 10, 10), image.shape)


def rotate(key: jax.Array, image: jax.Array) -> jax.Array:
    return dm_pix.rotate(image, jax.random.uniform(key, minval=-0.25, maxval=0.25))


def train(
    key: jax.Array,
    data: digits.Data,
    validation: digits.Data,
    *,
    optimizer: optax.GradientTransformation | None = None,
    change: Augment = lambda key, x, y: (x, y),
    dropout: float = 0.0,
    weight_noise: float = 0.0,
    **options: Any,
) -> study.Fit:
    """Train one network. With `state` among the options, it has batch normalization."""

    def losses(
        params: Any, batch: digits.Data, key: jax.Array, training: bool, stats: Any = None
    ) -> Any:
        x, y = batch[0].reshape(-1, 8, 8, 1), jax.nn.one_hot(batch[1], 10)
        change_key, noise_key, dropout_key = jax.random.split(key, 3)
        if training:
            x, y = change(change_key, x, y)
            params = gx.perturb(noise_key, params, weight_noise) if weight_noise else params
        logits, stats = forward(params, stats, x, dropout_key, dropout, training)
        each = optax.softmax_cross_entropy(logits, y)
        return each if stats is None else (each, stats)

    init_key, fit_key = jax.random.split(key)
    params = digits.init(init_key, (64, WIDTH, 10))
    if "state" in options:
        params["norm"] = layers.init_batch_norm(WIDTH)[0]
    return study.fit(
        losses,
        params,
        optimizer or gx.adam(RATE),
        data,
        validation=validation,
        epochs=EPOCHS,
        batch_size=50,
        key=fit_key,
        **options,
    )


def forward(
    params: Any, stats: Any, x: jax.Array, key: Any, dropout: float = 0.0, training: bool = False
) -> tuple[jax.Array, Any]:
    x = digits.dense(params["layer0"], x.reshape(-1, 64))
    if stats is not None:
        x, stats = layers.batch_norm(x, params["norm"], stats, training=training)
    x = layers.dropout(key, jax.nn.relu(x), dropout, training=training and dropout > 0)
    return digits.dense(params["layer1"], x), stats


def recipes() -> dict[str, dict[str, Any]]:
    return {
        "none": {},
        "weight decay": {"optimizer": gx.adamw(RATE, weight_decay=1.0, mask="*/kernel")},
        "L1 penalty": {"optimizer": gx.chain(gx.l1_penalty(3e-4), gx.adam(RATE))},
        "gradient noise": {"optimizer": gx.chain(gx.gradient_noise(1e-3, key=0), gx.adam(RATE))},
        "weight noise": {"weight_noise": 0.1},
        "input noise": {"change": lambda key, x, y: (gx.perturb(key, x, 0.2), y)},
        "dropout": {"dropout": 0.5},
        "batch norm": {"state": layers.init_batch_norm(WIDTH)[1]},
        "SAM": {"value_and_grad": functools.partial(gx.sam, rho=0.2)},
        "label smoothing": {"change": lambda key, x, y: (x, optax.smooth_labels(y, 0.1))},
        "mixup": {"change": functools.partial(augment.mixup, alpha=0.2)},
        "CutMix": {"change": functools.partial(augment.cutmix, alpha=0.2)},
        "crops": {"change": each_image(crop)},
        "rotations": {"change": each_image(rotate)},
        "flips": {"change": each_image(dm_pix.random_flip_left_right)},
    }


def main() -> None:
    data, validation, test = digits.load(train_size=150)
    keys = jax.random.split(jax.random.key(0), SEEDS)
    runs = {}
    for name, recipe in recipes().items():
        one_seed = functools.partial(train, data=data, validation=validation, **recipe)
        runs[name] = jax.jit(jax.vmap(one_seed))(keys)

    def test_accuracy(run: study.Fit) -> jax.Array:
        logits, _ = forward(run.params, run.state, test[0], key=None)
        return 100 * (logits.argmax(-1) == test[1]).mean()

    print(f"Mean ± standard deviation over {SEEDS} seeds.\n")
    print("| Regularizer | Last gap | Last validation loss | Best validation loss | Test % |")
    print("|---|---|---|---|---|")
    for name, run in runs.items():
        curve = run.history.validation_loss
        losses = run.history.gap[:, -1], curve[:, -1], curve.min(1)
        cells = [f"{np.mean(each):.3f} ± {np.std(each):.3f}" for each in losses]
        accuracy = jax.vmap(test_accuracy)(run)
        print(f"| {name} | {' | '.join(cells)} | {accuracy.mean():.1f} ± {accuracy.std():.1f} |")

    figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), sharey=True, layout="tight")
    for ax, name in zip(axes, ("none", "weight decay", "input noise"), strict=True):
        plot.learning_curves(jax.tree.map(lambda leaf: leaf[0], runs[name]), ax=ax)
        ax.set(title=name, ylim=(0, 0.8))
        ax.label_outer()
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/regularizers.png", dpi=80)
    print("\nWrote output/regularizers.png")


if __name__ == "__main__":
    main()
