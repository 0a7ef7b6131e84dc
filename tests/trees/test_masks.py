"""The forms that a mask can take."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, assert_same, import_nnx

ONES = {"a": np.ones(2, np.float32), "b": np.ones(2, np.float32)}
EMPTY = [False, {"a": False, "b": False}, lambda p: jax.tree.map(lambda x: x.ndim > 1, p)]


@pytest.mark.parametrize("mask", EMPTY)
def test_a_mask_that_selects_nothing_runs_as_in_optax(mask):
    ours, theirs = (library.adamw(0.1, weight_decay=0.5, mask=mask) for library in (gx, optax))
    assert_close(*(tx.update(ONES, tx.init(ONES), ONES)[0] for tx in (ours, theirs)), rtol=1e-4)


@pytest.mark.parametrize("mask", EMPTY)
@pytest.mark.parametrize("keyword", ["pattern", "except_for"])
def test_freeze_needs_a_leaf(mask, keyword):
    with pytest.raises(ValueError, match="selects no leaf"):
        gx.freeze(gx.sgd(0.1), **{keyword: mask}).init(ONES)


def test_an_nnx_filter_gets_advice_that_works():
    nnx = import_nnx()
    for mask in nnx.LoRAParam, nnx.Not(nnx.LoRAParam), (nnx.LoRAParam, nnx.PathContains("bias")):
        with pytest.raises(TypeError, match=r"nnx\.map_state"):
            gx.adamw(mask=mask)

    model = nnx.LoRALinear(2, 2, lora_rank=1, rngs=nnx.Rngs(0))
    mask = nnx.map_state(nnx.filterlib.to_predicate(nnx.LoRAParam), nnx.state(model, nnx.Param))
    kernel, adapter = model.kernel[...], model.lora.lora_a[...]
    tx = gx.chain(gx.weight_decay(0.5, mask), gx.sgd(1.0))
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, nnx.grad(lambda _: 0.0)(model))
    assert_close((model.kernel[...], model.lora.lora_a[...]), (kernel, adapter / 2))


@pytest.mark.parametrize(
    ("pattern", "frozen"), [("w[0]", "w[0]"), ("*[0]", "w[0]"), ("w[01]", "w0")]
)
def test_brackets_in_a_path(pattern, frozen):
    tx, ones = gx.freeze(gx.sgd(1.0), pattern), {"w[0]": 1.0, "w0": 1.0}
    assert tx.update(ones, tx.init(ones))[0] == {"w[0]": -1, "w0": -1} | {frozen: 0}


@pytest.mark.parametrize(
    "mask",
    [
        "*/kernel",
        ["kernel", "a/k*"],
        {"kernel": True, "a": {"kernel": np.True_, "bias": False}, "b": False},
        lambda params: jax.tree.map(lambda p: p.ndim == 2, params),
    ],
)
def test_every_form_of_mask(mask):
    w, b = jnp.ones((1, 1)), jnp.ones(1)
    params, tx = {"kernel": w, "a": {"kernel": w, "bias": b}, "b": [b, b]}, gx.weight_decay(2, mask)
    expected = {"kernel": 3 * w, "a": {"kernel": 3 * w, "bias": b}, "b": [b, b]}
    assert_same(tx.update(params, tx.init(params), params)[0], expected)
