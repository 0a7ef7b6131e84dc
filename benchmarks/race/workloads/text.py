"""Language models of Python's manual and standard library."""

import abc
import collections
import functools
import math
import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from benchmarks.race.workloads.base import Workload, cross_entropy, dense, layer, normalize


def corpus() -> str:
    """Each distinct line once, with the character DEL between lines."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [*topics.values(), *(file.read_text("utf-8") for file in files)]
    lines = (" ".join(line.split()) for text in texts for line in text.splitlines())
    return "\x7f".join(dict.fromkeys(lines))


class LanguageModel(Workload):
    """Predict the next token. The score is in nats for each token of unseen passages."""

    CONTEXT, BATCH, VOCABULARY, UNSEEN = 32, 64, 96, 1024

    def __init__(self) -> None:
        tokens, length = self.tokenize(corpus()), self.CONTEXT + 1
        passages = tokens[: len(tokens) // length * length].reshape(-1, length)
        passages = np.random.default_rng(0).permutation(passages)
        self.unseen, self.passages = map(jnp.asarray, np.split(passages, [self.UNSEEN]))

    def tokenize(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode("ascii", "replace"), np.uint8).clip(32) - 32

    def loss(self, params: Any, key: Array, step: Array) -> Array:
        first = random.randint(key, (), 0, len(self.passages)) + step * self.BATCH
        rows = (first + jnp.arange(self.BATCH)) % len(self.passages)
        return self.nats(params, self.passages[rows])

    def score(self, params: Any) -> Array:
        batches = self.unseen.reshape(-1, self.BATCH, self.CONTEXT + 1)
        return jax.lax.map(functools.partial(self.nats, params), batches).mean()

    @abc.abstractmethod
    def nats(self, params: Any, passages: Array) -> Array: ...


class Transformer(LanguageModel):
    """A transformer over characters."""

    target, steps, rate = 1.87, 800, 2e-2
    WIDTH, LAYERS, HEADS = 64, 2, 2

    def init(self, key: Array) -> Any:
        keys, width = iter(random.split(key, 3 + 4 * self.LAYERS)), self.WIDTH
        params = {
            "embed": 0.3 * random.normal(next(keys), (self.VOCABULARY, width)),
            "position_embed": 0.3 * random.normal(next(keys), (self.CONTEXT, width)),
            "norm": {"scale": jnp.ones(width)},
            "head": layer(next(keys), width, self.VOCABULARY, gain=0.25),
        }
        for i in range(self.LAYERS):
            params[f"block_{i}"] = {
                "norm_0": {"scale": jnp.ones(width)},
                "qkv": layer(next(keys), width, 3 * width),
                "out": layer(next(keys), width, width, gain=0.25),
                "norm_1": {"scale": jnp.ones(width)},
                "up": layer(next(keys), width, 4 * width),
                "down": layer(next(keys), 4 * width, width, gain=0.25),
            }
        return params

    def nats(self, params: Any, passages: Array) -> Array:
        def norm(layer: Any, x: Array) -> Array:
            return normalize(x) * layer["scale"]

        def attend(qkv: Array) -> Array:
            qkv = qkv.reshape(self.BATCH, self.CONTEXT, 3, self.HEADS, -1)
            q, k, v = qkv.transpose(2, 0, 3, 1, 4)
            logits = jnp.where(np.tri(self.CONTEXT, dtype=bool), q @ k.mT, -1e9)
            mixed = jax.nn.softmax(logits / math.sqrt(q.shape[-1])) @ v
            return mixed.swapaxes(1, 2).reshape(-1, self.WIDTH)

        x = (params["embed"][passages[:, :-1]] + params["position_embed"]).reshape(-1, self.WIDTH)
        for block in (params[f"block_{i}"] for i in range(self.LAYERS)):
            x += dense(block["out"], attend(dense(block["qkv"], norm(block["norm_0"], x))))
            x += dense(block["down"], jax.nn.relu(dense(block["up"], norm(block["norm_1"], x))))
        logits = dense(params["head"], norm(params["norm"], x))
        return cross_entropy(logits, passages[:, 1:].ravel().astype(int)).mean()


class Words(Transformer):
    """A transformer of 1.06 million parameters, over the commonest words and symbols."""

    target, steps, rate, held_out = 4.19, 200, 5e-3, True
    WIDTH, HEADS, BATCH, VOCABULARY, UNSEEN = 128, 4, 16, 2560, 256

    def tokenize(self, text: str) -> np.ndarray:
        words = re.findall(r"[A-Za-z]+|\S", text)
        common = collections.Counter(words).most_common(self.VOCABULARY - 1)
        codes = {word: code for code, (word, _) in enumerate(common, 1)}
        return np.array([codes.get(word, 0) for word in words], np.int32)


class Recurrent(LanguageModel):
    """A gated recurrent unit (GRU) over characters."""

    target, steps, rate, held_out = 2.13, 500, 2e-2, True
    WIDTH, BATCH = 64, 32

    def init(self, key: Array) -> Any:
        keys, width = random.split(key, 4), self.WIDTH
        return {
            "embed": random.normal(keys[0], (self.VOCABULARY, width)),
            "from_input": layer(keys[1], width, 3 * width),
            "from_state": layer(keys[2], width, 3 * width),
            "head": layer(keys[3], width, self.VOCABULARY),
        }

    def nats(self, params: Any, passages: Array) -> Array:
        def cell(state: Array, inputs: Array) -> tuple[Array, Array]:
            x = jnp.split(inputs, 3, -1)
            h = jnp.split(dense(params["from_state"], state), 3, -1)
            reset, keep = jax.nn.sigmoid(x[0] + h[0]), jax.nn.sigmoid(x[1] + h[1])
            state = keep * state + (1 - keep) * jnp.tanh(x[2] + reset * h[2])
            return state, state

        tokens = passages.T.astype(int)
        inputs = dense(params["from_input"], params["embed"][tokens[:-1].ravel()])
        inputs = inputs.reshape(self.CONTEXT, self.BATCH, -1)
        _, states = jax.lax.scan(cell, jnp.zeros((self.BATCH, self.WIDTH)), inputs)
        logits = dense(params["head"], states.reshape(-1, self.WIDTH))
        return cross_entropy(logits, tokens[1:].ravel()).mean()
