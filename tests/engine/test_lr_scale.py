"""`lr_scale` multiplies each step once, and shows in `metrics`."""

import optax
import pytest

import gradxform as gx
from tests.support import assert_close


@pytest.mark.parametrize(
    "tx",
    [
        gx.sgd(1.0),
        gx.chain(gx.clip_by_global_norm(9.0), optax.sgd(1.0)),
        gx.chain(optax.clip(9.0), gx.sgd(0.5), optax.scale(2.0)),
        gx.skip_nonfinite(optax.chain(gx.clip_by_global_norm(9.0), gx.sgd(1.0))),
        optax.chain(optax.clip(9.0), gx.sgd(1.0)),
    ],
)
def test_lr_scale_applies_exactly_once(tx):
    assert tx.update(2.0, tx.init(0.0), lr_scale=0.25)[0] == -0.5


def test_lr_scale_is_reported():
    tx = gx.sgd(0.5)
    assert gx.metrics(tx.update(1.0, tx.init(0.0), lr_scale=0.5)[1])["learning_rate"] == 0.25
    tx = gx.skip_nonfinite(optax.inject_hyperparams(gx.sgd)(0.5))
    assert gx.metrics(tx.update(1.0, tx.init(0.0), lr_scale=0.5)[1])["learning_rate"] == 0.25


@pytest.mark.parametrize("first", [gx.clip_by_global_norm(1.0), gx.skip_nonfinite(optax.clip(1.0))])
@pytest.mark.parametrize("second", [optax.adam(1.0), gx.sgd(1.0)])
def test_lr_scale_is_refused_by_a_transform_that_makes_no_step(first, second):
    hidden = optax.chain(first, second)
    with pytest.raises(ValueError, match=r"gx\.chain"):
        hidden.update(1.0, hidden.init(0.0), lr_scale=0.5)


@pytest.mark.parametrize("inner", [gx.sgd(0.1), gx.skip_nonfinite(gx.sgd(0.1)), optax.sgd(0.1)])
def test_the_recorded_norm_of_a_step_includes_lr_scale(inner):
    tx, grads = gx.chain(gx.record_norm(), inner, gx.record_norm("step_norm")), [3.0, 4.0]
    report = gx.metrics(tx.update(grads, tx.init(grads), grads, lr_scale=0.5)[1])
    assert_close((report["grad_norm"], report["step_norm"]), (5.0, 0.25))
