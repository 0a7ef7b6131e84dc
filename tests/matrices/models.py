"""Models to classify, as trees of shapes."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from gradxform.matrices.choice import Matrices
from gradxform.trees.paths import FlatTree

KEY = jax.random.key(0)
PER_LAYER = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
PLAIN, STACKED = ((0,), (1,)), ((1,), (2,))
HWIO, OIHW = ((0, 1, 2), (3,)), ((1, 2, 3), (0,))
INTO_HEADS, OUT_OF_HEADS = ((0,), (1, 2)), ((0, 1), (2,))
ATTENTION = dict.fromkeys(["query/kernel", "key/kernel", "value/kernel"], INTO_HEADS)
ATTENTION["out/kernel"] = OUT_OF_HEADS


def choose(params, matrices=None, axes=None):
    chosen = Matrices.of(matrices, axes).choose(FlatTree.of(params))
    return {path: (matrix.inputs, matrix.outputs) for path, matrix in chosen.items()}


def shaped(shapes):
    """A tree of arrays' stand-ins, from a tree of shapes."""
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def under(prefix, expected, stack=0):
    """The same choice inside a subtree, behind `stack` more leading axes."""
    return {
        prefix + path: tuple(tuple(axis + stack for axis in side) for side in axes)
        for path, axes in expected.items()
    }


def linen(function, *shape, dtype=jnp.float32):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return function(x)

    return jax.eval_shape(Model().init, KEY, jnp.zeros(shape, dtype))["params"]


def scanned(function, length):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return function(x), None

    stack = nn.scan(Block, length=length, **PER_LAYER)
    return lambda x: stack(name="blocks")(x, None)[0]
