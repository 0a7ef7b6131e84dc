"""Accumulation over leaves that have no gradient in some calls."""

import optax
import pytest

import gradxform as gx
from tests.interop.support import ONES
from tests.support import assert_close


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
