"""`lr_scale` among optax's wrappers, and keywords that `update` does not have."""

import optax
import pytest

import gradxform as gx
from tests.interop.support import A, B, first_update
from tests.support import assert_close


@pytest.mark.parametrize(
    "txs",
    [
        (gx.chain(optax.masked(optax.clip(9.0), A)), gx.sgd(1.0)),
        (gx.chain(optax.masked(optax.sgd(1.0), A)), gx.chain(optax.masked(optax.sgd(1.0), B))),
        (gx.chain(optax.masked(optax.sgd(1.0), A)), optax.masked(optax.sgd(1.0), B)),
        (optax.masked(gx.sgd(1.0), A), optax.masked(optax.sgd(1.0), B)),
        (optax.partition({True: gx.sgd(1.0), False: optax.sgd(1.0)}, A),),
        (gx.sgd(1.0), optax.scale(-1), gx.sgd(1.0)),
        (gx.sgd(1.0), gx.chain(optax.contrib.reduce_on_plateau())),
    ],
)
def test_lr_scale_applies_once_or_is_refused(txs):
    with pytest.raises(ValueError, match=r"gx\.chain"):
        first_update(optax.chain(*txs), lr_scale=0.1, value=1.0)
    assert_close(first_update(gx.chain(*txs), lr_scale=0.1, value=1.0), {"a": -0.1, "b": -0.1})


def test_lr_scale_reaches_optimizers_of_separate_leaves():
    tx = optax.chain(*(optax.masked(gx.sgd(1.0), mask) for mask in (A, B)), optax.scale(2))
    assert_close(first_update(tx, lr_scale=0.1), {"a": -0.2, "b": -0.2})
    tx = optax.partition({True: gx.sgd(1.0), False: optax.set_to_zero()}, A)
    assert_close(first_update(tx, lr_scale=0.1), {"a": -0.1, "b": 0})


def test_lr_scale_reaches_optimizers_with_injected_hyperparameters():
    tx = optax.inject_hyperparams(gx.sgd)(1.0)
    tx = optax.chain(optax.clip(9.0), optax.partition({True: tx, False: tx}, A))
    assert_close(first_update(tx, lr_scale=0.1), {"a": -0.1, "b": -0.1})


def test_lr_scale_before_an_optax_optimizer_is_refused():
    with pytest.raises(ValueError, match="exactly once"):
        first_update(optax.chain(gx.chain(optax.trace(0.5)), optax.adam(0.1)), lr_scale=0.1)


@pytest.mark.parametrize("keyword", ["loss_scale", "grad_scale"])
def test_a_loss_scale_is_not_taken_for_lr_scale(keyword):
    with pytest.raises(TypeError, match="Unscale the gradients") as error:
        first_update(gx.adam(), **{keyword: 1024})
    assert "lr_scale" not in str(error.value)
