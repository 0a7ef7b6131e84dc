"""Viewing a leaf as a stack of matrices."""

import jax.numpy as jnp
import numpy as np

from gradxform.matrices.matrix import Matrix
from tests.support import assert_same


def test_each_layer_and_each_part_is_a_matrix_with_its_bias_as_the_last_row():
    normal = np.random.default_rng(0).normal
    weight, bias = np.float32(normal(size=(2, 12, 5))), np.float32(normal(size=(2, 12)))
    arrays, view = [jnp.asarray(weight), jnp.asarray(bias)], Matrix((2,), (1,), 3, bias="bias")
    parts = [(layer, slice(start, start + 4)) for layer in range(2) for start in (0, 4, 8)]
    expected = np.stack([np.vstack([weight[part].T, bias[part]]) for part in parts])
    assert view.shape(weight.shape) == (6, 6, 4)
    assert_same(view.gather(arrays), expected)
    assert_same(view.scatter(jnp.asarray(expected), arrays), arrays)
