"""Parameter trees in the shapes of real models."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shapes = dict[str, Any]


def dense(*shape: int) -> Shapes:
    return {"kernel": shape, "bias": shape[-1:]}


def norm(width: int) -> Shapes:
    return {"scale": (width,), "bias": (width,)}


def mlp() -> Shapes:
    return {"hidden_0": dense(64, 64), "hidden_1": dense(64, 32), "head": dense(32, 10)}


def transformer(width: int, layers: int, vocabulary: int, context: int = 1024) -> Shapes:
    block = {
        "norm_0": norm(width),
        "qkv": dense(width, 3 * width),
        "out": dense(width, width),
        "norm_1": norm(width),
        "up": dense(width, 4 * width),
        "down": dense(4 * width, width),
    }
    ends = {"embed": (vocabulary, width), "position_embed": (context, width), "norm": norm(width)}
    return ends | {f"block_{index}": block for index in range(layers)}


def resnet18() -> Shapes:
    shapes, inputs = {"stem": (7, 7, 3, 64), "norm": norm(64), "head": dense(512, 1000)}, 64
    for index, width in enumerate([64, 64, 128, 128, 256, 256, 512, 512]):
        block = {"conv_0": (3, 3, inputs, width), "conv_1": (3, 3, width, width)}
        block |= {"norm_0": norm(width), "norm_1": norm(width)}
        if inputs != width:
            block |= {"shortcut": (1, 1, inputs, width), "norm_2": norm(width)}
        shapes[f"block_{index}"], inputs = block, width
    return shapes


def small_leaves(count: int) -> Shapes:
    return {f"layer_{index}": dense(32, 16 * (1 + index % 3)) for index in range(count // 2)}


TREES: dict[str, Callable[[], Shapes]] = {
    "mlp": mlp,
    "resnet": resnet18,
    "transformer-23M": lambda: transformer(512, 6, 8000),
    "transformer-124M": lambda: transformer(768, 12, 50257),
    "300-leaves": lambda: small_leaves(300),
    "3000-leaves": lambda: small_leaves(3000),
}


def fill(shapes: Shapes, make: Callable[[tuple[int, ...]], Any]) -> Any:
    return jax.tree.map(make, shapes, is_leaf=lambda node: isinstance(node, tuple))


def random_tree(shapes: Shapes, seed: int, dtype: Any = jnp.float32) -> Any:
    """Normal values of deviation 0.02."""
    rng = np.random.default_rng(seed)
    return fill(
        shapes,
        lambda shape: jnp.array((0.02 * rng.standard_normal(shape, np.float32)).astype(dtype)),
    )
