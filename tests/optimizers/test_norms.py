"""Measuring the global norm, clipping by it and recording it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, scan


def test_norms_are_recorded_at_real_steps_and_change_nothing():
    inner = gx.chain(
        gx.record_norm(), gx.clip_by_global_norm(1.0), gx.sgd(0.5), gx.record_norm("update")
    )
    tx, grads = gx.skip_nonfinite(inner), np.float32([[3e30, 4e30], [np.nan, 0]])
    new, state = scan(tx, np.zeros(2), grads, lr_scale=np.full(2, 0.5))
    assert_close(new, np.array([-0.15, -0.2]))
    assert_close([gx.metrics(state)[name] for name in ("grad_norm", "update")], [5e30, 0.25])
    with pytest.raises(ValueError, match="its own `name`"):
        gx.chain(gx.record_norm(), tx)
    with pytest.raises(ValueError, match="its own `name`"):
        gx.metrics(optax.chain(gx.record_norm(), tx).init(1.0))


@pytest.mark.parametrize(
    ("size", "dtype", "limit"),
    [
        (1e19, np.float32, 1),
        (8e37, np.float32, 1e-3),
        (1e-30, np.float32, 1e-31),
        (100, np.float16, 1),
    ],
)
def test_clipping_gradients_whose_squares_do_not_fit(size, dtype, limit):
    tx, grad = gx.clip_by_global_norm(limit), np.array([3 * size, 4 * size], dtype)
    for update in (tx.update, jax.jit(tx.update)):
        clipped = np.float64(update(grad, tx.init(grad))[0])
        assert_close(clipped / limit, np.array([0.6, 0.8]), rtol=4 * np.finfo(dtype).eps, atol=0)


def test_the_norm_of_a_large_leaf_is_accurate():
    assert_close(gx.global_norm(jnp.full((4096, 4096), 0.1)), 409.6, rtol=1e-4)
