"""`perturb` adds independent noise to the float leaves of a tree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from tests.independence import assert_independent
from tests.support import assert_same

N = 2**18


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_perturb(dtype):
    x = np.ones(N, dtype)
    noisy = gx.perturb(0, {"a": x, "b": x, "label": np.arange(3), "name": "digits"}, 0.5)
    assert noisy["a"].dtype == dtype and noisy["name"] == "digits"
    assert_same(noisy["label"], np.arange(3))
    z = np.float64(noisy["a"])
    np.testing.assert_allclose([z.mean(), z.std()], [1, 0.5], atol=2.5 / np.sqrt(N))
    assert_independent(noisy["a"], noisy["b"])
    batch = jax.jit(jax.vmap(gx.perturb, (0, None, 0)))(jnp.arange(2), x, jnp.array([0, 1.0]))
    assert_same(batch[0], x)
    np.testing.assert_allclose(np.float64(batch[1]).std(), 1, rtol=0.01)


def test_perturb_refuses_a_tree_with_nothing_to_perturb():
    with pytest.raises(TypeError, match="no floating-point leaf"):
        gx.perturb(0, np.ones((8, 8), np.uint8), 1.0)
