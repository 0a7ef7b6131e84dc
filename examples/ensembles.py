"""Tune a small network by cross-validation, then bag it and boost it.

Run as `python -m examples.ensembles`.
"""

import functools

import jax
import jax.numpy as jnp

import gradxform as gx
from examples import digits
from gradxform import study

WIDTH, MEMBERS = 8, 24


def learn(
    key: jax.Array, data: digits.Data, weights: jax.Array | None = None, *, rate: float
) -> study.Fit:
    init_key, fit_key = jax.random.split(key)
    params = digits.init(init_key, (64, WIDTH, 10))
    return study.fit(
        digits.losses,
        params,
        gx.adam(rate),
        data,
        weights=weights,
        epochs=15,
        batch_size=32,
        key=fit_key,
    )


def predict(run: study.Fit, x: jax.Array) -> jax.Array:
    return jax.nn.softmax(digits.apply(run.params, x))


def mistakes(run: study.Fit, data: digits.Data) -> jax.Array:
    return predict(run, data[0]).argmax(-1) != data[1]


def main() -> None:
    *parts, (x, y) = digits.load()
    data = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)

    grid = {"rate": [0.001, 0.003, 0.01, 0.03, 0.1, 0.3]}
    search = study.cross_validate(learn, mistakes, data, grid, stratify=data[1], key=0)
    print("| Learning rate | Held-out error % |\n|---|---|")
    for rate, error in zip(grid["rate"], search.losses, strict=True):
        print(f"| {rate} | {100 * error:.1f} |")

    tuned = functools.partial(learn, **search.best)
    bag = study.bagging(tuned, predict, data, members=MEMBERS, combine="vote", key=1)
    boost = study.boosting(tuned, predict, data, members=MEMBERS, key=2)

    wrong = {
        f"One network, rate {search.best['rate']}": mistakes(search.model, (x, y)),
        f"Bagging, {MEMBERS} members": (bag_wrong := bag.predict(x) != y),
        f"Boosting, {MEMBERS} members": boost.predict(x) != y,
    }
    print("\n| Model | Test error % |\n|---|---|")
    for name, each in wrong.items():
        print(f"| {name} | {100 * each.mean():.1f} |")
    dissent = bag.disagreement(x)
    print(f"\nBagging's out-of-bag error: {bag.out_of_bag_error:.1%}")
    print(
        f"Votes against the winner: {dissent[~bag_wrong].mean():.1%} where it is right, "
        f"{dissent[bag_wrong].mean():.1%} where it is wrong"
    )


if __name__ == "__main__":
    main()
