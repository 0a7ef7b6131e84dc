"""Masks under `optax.inject_hyperparams`."""

import jax
import optax
import pytest

import gradxform as gx
from tests.interop.support import ONES, first_update
from tests.support import assert_close


@pytest.mark.parametrize("rank", [0, 2])
def test_an_injected_mask_function_must_be_static(rank):
    def mask(params):
        return jax.tree.map(lambda x: x.ndim >= rank, params)

    with pytest.raises(TypeError, match="static_args='mask'"):
        optax.inject_hyperparams(gx.adamw)(mask=mask).init(ONES)
    ours, theirs = (
        first_update(optax.inject_hyperparams(adamw, "mask")(1.0, weight_decay=0.5, mask=mask))
        for adamw in (gx.adamw, optax.adamw)
    )
    assert_close(ours, theirs)


def test_a_boolean_mask_needs_no_static_args():
    tx = optax.inject_hyperparams(gx.adamw)(1.0, weight_decay=0.5, mask=True)
    assert_close(first_update(tx), {"a": -1.5, "b": -1.5}, atol=1e-4)
