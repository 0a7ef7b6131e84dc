"""What a workload must provide, and the layers that the workloads share."""

import abc
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, random

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Workload(abc.ABC):
    target: float  # the score to reach: about what tuned AdamW reaches in `steps`
    steps: int
    rate: float  # where every optimizer's search begins: about AdamW's best
    tuning_seeds = 1  # how many seeds each tuning run averages over
    rounds = 1  # how often the search fits the length to the rate, and the rate to the length
    held_out = False  # whether it had no part in choosing gradxform's defaults

    @abc.abstractmethod
    def init(self, key: Array) -> Any: ...

    @abc.abstractmethod
    def loss(self, params: Any, key: Array, step: Array) -> Array:
        """The loss on one step's batch. `key` is the same throughout a run."""

    @abc.abstractmethod
    def score(self, params: Any) -> Array: ...


def layer(key: Array, *shape: int, gain: float = 1.0) -> Any:
    kernel = random.normal(key, shape) * math.sqrt(gain / math.prod(shape[:-1]))
    return {"kernel": kernel, "bias": jnp.zeros(shape[-1])}


def dense(layer: Any, x: Array) -> Array:
    return x @ layer["kernel"] + layer["bias"]


def normalize(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def mlp(key: Array, widths: Sequence[int], gain: float) -> Any:
    *hidden, last = itertools.pairwise(widths)
    keys = random.split(key, len(widths) - 1)
    layers = {f"hidden_{i}": layer(keys[i], *shape, gain=gain) for i, shape in enumerate(hidden)}
    return layers | {"head": layer(keys[-1], *last)}


def apply_mlp(params: Any, x: Array, activation: Any) -> Array:
    for i in range(len(params) - 1):
        x = activation(dense(params[f"hidden_{i}"], x))
    return dense(params["head"], x)
