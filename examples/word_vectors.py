"""Word vectors by skip-gram with negative sampling: `python -m examples.word_vectors TEXT_FILE`.

The method is that of Mikolov et al. (2013). A step touches only the rows of its batch, so its cost
does not depend on the size of the vocabulary.
"""

import argparse
import collections
import functools
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm.auto import trange

import gradxform as gx

WIDTH, WINDOW, NEGATIVES, BATCH, MIN_COUNT = 64, 4, 5, 1024, 5

tx = gx.adagrad(0.1, per_row=True)


def loss(params: Any, words: jax.Array, contexts: jax.Array) -> jax.Array:
    """Each word's first context is real, and the others are drawn at random."""
    scores = jnp.einsum("bd,bkd->bk", params["words"][words], params["contexts"][contexts])
    is_real = jnp.arange(1 + NEGATIVES)[None] == 0
    return optax.sigmoid_binary_cross_entropy(scores, is_real).sum(1).mean()


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params: Any, state: Any, words: jax.Array, contexts: jax.Array) -> Any:
    value, grads = gx.value_and_sparse_grad(loss, ["words", "contexts"])(params, words, contexts)
    updates, state = tx.update(grads, state, params)
    return gx.apply_updates(params, updates), state, value


def train(text: np.ndarray, counts: np.ndarray, steps: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    # Frequent words say little about their neighbours, so most of them are dropped.
    text = text[rng.random(len(text)) < np.sqrt(1e-3 * counts.sum() / counts)[text]]
    noise = np.cumsum(counts**0.75)
    start = np.float32(rng.normal(0, 0.01, (len(counts), WIDTH)))
    params = {"words": jnp.asarray(start), "contexts": jnp.zeros_like(start)}
    state = tx.init(params)
    for step in (bar := trange(steps, unit="step")):
        at = rng.integers(len(text), size=BATCH)
        near = at + rng.integers(1, WINDOW + 1, BATCH) * rng.choice([-1, 1], BATCH)
        random = np.searchsorted(noise, noise[-1] * rng.random((BATCH, NEGATIVES)))
        contexts = np.column_stack([text[near % len(text)], random])
        params, state, value = train_step(params, state, text[at], contexts)
        if step % 100 == 0:
            bar.set_postfix(loss=float(value))
    return np.asarray(params["words"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a text file")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--words", nargs="+", help="the words to show neighbours of")
    args = parser.parse_args()
    if not args.file.is_file():
        parser.error(f"{args.file} is not a file")
    tokens = re.findall(r"[^\W\d_]+", args.file.read_text("utf-8", errors="replace").lower())
    counts = {word: n for word, n in collections.Counter(tokens).most_common() if n >= MIN_COUNT}
    vocabulary, index = list(counts), {word: i for i, word in enumerate(counts)}
    if len(vocabulary) < 10:
        parser.error(f"under 10 words occur {MIN_COUNT} times in {args.file}: use a longer text")
    shown = [word.lower() for word in args.words or vocabulary[len(index) // 20 :][:10]]
    if missing := [word for word in shown if word not in index]:
        parser.error(f"{missing} occur under {MIN_COUNT} times in {args.file}")

    text = np.array([index[token] for token in tokens if token in index])
    vectors = train(text, np.array(list(counts.values())), args.steps)
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    for word in shown:
        nearest = np.argsort(-vectors @ vectors[index[word]])[1:6]
        print(f"{word}: {', '.join(vocabulary[i] for i in nearest)}")


if __name__ == "__main__":
    main()
