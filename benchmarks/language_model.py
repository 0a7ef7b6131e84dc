"""A character-level transformer, and Python's reference manual to train it on."""

import functools
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.callers import step
from benchmarks.trees import random_tree, transformer

CONTEXT, BATCH, HEADS, VOCABULARY = 64, 16, 4, 128


@functools.cache
def corpus() -> tuple[np.ndarray, np.ndarray]:
    """Training and validation characters. Paragraphs that the manual repeats are used once."""
    paragraphs = list(dict.fromkeys(p for text in topics.values() for p in text.split("\n\n")))
    parts = [p for i, p in enumerate(paragraphs) if i % 10], paragraphs[::10]
    texts = ("\n".join(" ".join(paragraph.split()) for paragraph in part) for part in parts)
    train, validation = (np.frombuffer(text.encode("ascii", "replace"), np.uint8) for text in texts)
    return train, validation


def batches(seed: int, steps: int, size: int = BATCH) -> np.ndarray:
    """Random passages of training text: (step, passage, character)."""
    text = corpus()[0]
    starts = np.random.default_rng(seed).integers(len(text) - CONTEXT, size=(steps, size, 1))
    return text[starts + np.arange(CONTEXT + 1)]


def init(seed: int, width: int = 96, layers: int = 2) -> Any:
    params = random_tree(transformer(width, layers, VOCABULARY, CONTEXT), seed)
    return jax.tree.map_with_path(lambda path, p: p + (path[-1].key == "scale"), params)


def loss(params: Any, passages: jax.Array) -> jax.Array:
    """Nats for each character. Arithmetic is float32, whatever holds the weights and gradients."""
    params = optax.tree.cast(params, jnp.float32)

    def dense(layer: Any, x: jax.Array) -> jax.Array:
        return x @ layer["kernel"] + layer["bias"]

    def norm(layer: Any, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x) * layer["scale"] + layer["bias"]

    x = params["embed"][passages[:, :-1]] + params["position_embed"]
    for block in (params[name] for name in sorted(params) if name.startswith("block")):
        qkv = dense(block["qkv"], norm(block["norm_0"], x)).reshape(*x.shape[:2], 3, HEADS, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += dense(block["out"], mixed.reshape(x.shape))
        x += dense(block["down"], jax.nn.relu(dense(block["up"], norm(block["norm_1"], x))))
    logits = norm(params["norm"], x) @ params["embed"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, passages[:, 1:]).mean()


@jax.jit
def validation_loss(params: Any) -> jax.Array:
    text = corpus()[1]
    passages = text[: len(text) // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    return loss(params, jnp.asarray(passages))


def training_step(tx: Any, carry: Any, passages: jax.Array) -> Any:
    return step(tx, carry, jax.grad(loss)(carry[0], passages))


def trainer(tx: Any) -> Callable[[Any, np.ndarray], Any]:
    """A function that advances `(params, state)` through some batches."""
    run = jax.jit(functools.partial(training_step, tx))
    return lambda carry, batches: functools.reduce(run, batches, carry)
