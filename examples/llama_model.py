"""A Llama in plain JAX, with its layers scanned and rematerialized."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

Params = dict[str, Any]


class Llama(NamedTuple):
    vocabulary: int
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    is_scanned: bool = True  # if false, the layers are a list, and a Python loop runs them

    def kernel_shapes(self) -> dict[str, tuple[int, int]]:
        """The matrices of one layer."""
        width, kv_width = self.width, self.width // self.heads * self.kv_heads
        return {
            "query": (width, width),
            "key": (width, kv_width),
            "value": (width, kv_width),
            "out": (width, width),
            "gate": (width, self.hidden),
            "up": (width, self.hidden),
            "down": (self.hidden, width),
        }

    def init(self, key: Array, dtype: Any = jnp.float32) -> Params:
        keys = iter(jax.random.split(key, 9))

        def normal(*shape: int) -> Array:
            return 0.02 * jax.random.normal(next(keys), shape, dtype)

        kernels = {k: normal(self.layers, *shape) for k, shape in self.kernel_shapes().items()}
        norms = {k: jnp.ones((self.layers, self.width), dtype) for k in ("norm_0", "norm_1")}
        layers: Any = kernels | norms
        if not self.is_scanned:
            layers = [{name: x[i] for name, x in layers.items()} for i in range(self.layers)]
        return {
            "embed": normal(self.vocabulary, self.width),
            "layers": layers,
            "norm": jnp.ones(self.width, dtype),
            "head": normal(self.width, self.vocabulary),
        }

    def loss(self, params: Params, tokens: Array) -> Array:
        """The mean cross-entropy of each token of a batch, given those before it."""
        x = params["embed"][tokens[:, :-1]]
        layer = jax.checkpoint(self._layer)
        if self.is_scanned:
            x, _ = jax.lax.scan(layer, x, params["layers"])
        else:
            for weights in params["layers"]:
                x, _ = layer(x, weights)
        logits = (_rms_norm(x, params["norm"]) @ params["head"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def _layer(self, x: Array, layer: Params) -> tuple[Array, None]:
        h = _rms_norm(x, layer["norm_0"])
        by_group = *x.shape[:2], self.kv_heads, -1, self.width // self.heads
        qkv = [(h @ layer[name]).reshape(by_group) for name in ("query", "key", "value")]
        # One key's heads at a time, since all scores at once would take gigabytes in a large model.
        attended = jax.lax.map(_attend, [jnp.moveaxis(part, 2, 0) for part in qkv])
        x += jnp.moveaxis(attended, 0, 2).reshape(x.shape) @ layer["out"]
        h = _rms_norm(x, layer["norm_1"])
        return x + (jax.nn.silu(h @ layer["gate"]) * (h @ layer["up"])) @ layer["down"], None


@jax.checkpoint
def _attend(qkv: list[Array]) -> Array:
    q, k, v = qkv
    return jax.nn.dot_product_attention(_rotary(q), _rotary(k), v, is_causal=True)


def _rms_norm(x: Array, scale: Array) -> Array:
    mean_square = jnp.mean(x.astype(jnp.float32) ** 2, -1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square + 1e-5)).astype(x.dtype) * scale


def _rotary(x: Array) -> Array:
    """Turn pairs of each head's features by angles that grow with the position."""
    a, b = jnp.split(x, 2, -1)
    frequencies = 10_000.0 ** -jnp.linspace(0, 1, a.shape[-1], endpoint=False)
    angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)
