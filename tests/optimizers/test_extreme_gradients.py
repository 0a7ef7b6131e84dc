"""Optimizers on gradients that are zero, constant, huge or not finite."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from tests.support import OPTIMIZERS, all_updates, assert_close, scan


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_derivative_at_a_zero_gradient_is_finite(name):
    tx = gx.chain(gx.clip_by_global_norm(1.0), OPTIMIZERS[name](0.1))
    params = jnp.ones((2, 2))
    slope = jax.jit(jax.grad(lambda g: tx.update(g, tx.init(params), params)[0].sum()))
    chex.assert_tree_all_finite(slope(0 * params))


def test_centered_rmsprop_survives_constant_gradients():
    grads = np.tile(np.linspace(0.1, 10, 64, dtype=np.float32), (400, 1))
    assert np.isfinite(all_updates(gx.rmsprop(decay=0.9, centered=True), grads)).all()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_slots_saturate(name):
    grads = np.array([1e21, 3e38, 3e38, -3e38, 1], np.float32)[:, None, None] * np.ones(
        (1, 2), np.float32
    )
    chex.assert_tree_all_finite(scan(OPTIMIZERS[name](0.1), jnp.ones((1, 2)), grads)[1])


@pytest.mark.parametrize("size", [1e21, 1e38])
def test_adam_takes_its_usual_step_on_a_huge_gradient(size):
    assert_close(all_updates(gx.adam(0.1), np.full(3, size, np.float32)), -0.1, rtol=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("bits", [32, 16, 8])
def test_a_nonfinite_gradient_is_not_hidden(bad, bits):
    tx = gx.adam() if bits == 32 else gx.compress(gx.adam(), bits)
    assert np.isnan(all_updates(tx, jnp.ones((1, 256)).at[0, 0].set(bad))[0, 0])
