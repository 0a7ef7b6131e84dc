"""`accumulate` equals a run with large batches."""

import jax
import jax.numpy as jnp
import numpy as np

import gradxform as gx
from tests.support import assert_close, assert_same, scan
from tests.wrappers.support import GRADS, PARAMS, REFERENCE, either, spoil


@either
def test_accumulating_equals_large_batches(inner):
    weights = np.array([1, 9, 0, 3, 3, 2])
    shares = weights.reshape(2, 3) / weights.reshape(2, 3).sum(1, keepdims=True)
    large = jax.tree.map(
        lambda g: jnp.einsum("wm,wm...->w...", shares, g.reshape(2, 3, *g.shape[1:])), GRADS
    )
    new, state = scan(gx.accumulate(inner, 3), PARAMS, spoil(GRADS, 2), weight=weights)
    assert_close(new, scan(REFERENCE, PARAMS, large)[0])
    assert gx.metrics(state)["step"] == 2


@either
def test_a_window_of_zero_weight_changes_nothing(inner):
    tx = gx.accumulate(inner, 3)
    warm = scan(tx, PARAMS, GRADS, weight=np.ones(6))
    new, state = scan(tx, warm[0], GRADS, warm[1], weight=np.zeros(6))
    assert_same((new, state.inner), (warm[0], warm[1].inner))


def test_nested_accumulation_keeps_the_weights():
    tx = gx.accumulate(gx.accumulate(gx.sgd(1.0), 2), 2)
    assert_close(scan(tx, jnp.zeros(()), jnp.array([10.0, 0, 0, 0]), weight=np.arange(1, 5))[0], -1)
