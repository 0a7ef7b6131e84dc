"""Accumulation over leaves that have no gradient in some calls."""

import jax.numpy as jnp
import optax
import pytest

import gradxform as gx
from tests.interop.support import ONES
from tests.support import assert_close, step


@pytest.mark.parametrize(
    "tx",
    [
        gx.accumulate(gx.accumulate(gx.sgd(1.0), 2), 2),
        gx.accumulate(optax.MultiSteps(gx.sgd(1.0), 2), 2),
        gx.chain(optax.MultiSteps(optax.sgd(1.0), 4)),
    ],
)
def test_accumulation_keeps_an_early_gradient(tx):
    state = tx.init(ONES)
    for grad in (ONES["a"], ONES["a"], None, None):
        updates, state = tx.update(ONES | {"a": grad}, state, ONES)
    assert_close(updates, {"a": -0.5, "b": -1})


def test_a_leaf_with_no_gradient_does_not_decay_after_accumulation():
    tx = gx.chain(gx.accumulate(gx.chain(), 1), gx.weight_decay(1.0), gx.sgd(1.0))
    assert_close(tx.update(ONES | {"a": None}, tx.init(ONES), ONES)[0], {"a": 0, "b": -2})


def test_a_gradient_missing_from_some_micro_batches():
    tx, params = gx.accumulate(gx.momentum(1.0, 0.5), 2), {"a": jnp.zeros(()), "b": jnp.zeros(())}
    state, path = tx.init(params), []
    for b in [4.0, None, None, None, None, 8.0]:
        params, state = step(tx, params, state, {"a": 1.0, "b": b})
        path.append(float(params["b"]))
    assert path == [0, -2, -2, -2, -2, -7]
