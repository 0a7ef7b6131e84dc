"""Leaves with no gradient, and leaves that are not floats, stay as they are."""

import jax
import jax.numpy as jnp
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, assert_same


@pytest.mark.parametrize(
    "tx",
    [
        gx.chain(optax.trace(0.5)),
        gx.accumulate(optax.trace(0.5), 1),
        gx.skip_nonfinite(optax.masked(optax.trace(0.5), {"a": True, "b": True, "c": False})),
    ],
)
@pytest.mark.parametrize("with_params", [True, False])
def test_a_none_gradient_keeps_the_warm_slots_of_an_optax_stage(tx, with_params):
    ones = dict.fromkeys("abc", jnp.ones(2))
    _, warm = tx.update(ones, tx.init(ones), ones)
    _, state = tx.update(ones | {"b": None}, warm, ones if with_params else None)
    trace = optax.tree.get(state, "trace")
    assert_same((trace["a"], trace["b"]), (1.5 * ones["a"], ones["b"]))


@pytest.mark.parametrize("params", [None, {"a": 1.0, "b": jnp.ones(2)}])
def test_a_none_gradient_keeps_its_warm_slots(params):
    tx, ones = gx.adam(), {"a": 1.0, "b": jnp.ones(2)}
    _, warm = tx.update(ones, tx.init(ones), params)
    _, state = tx.update({"a": 1.0, "b": None}, warm, params)
    assert_same((state.mu["b"], state.nu["b"]), (warm.mu["b"], warm.nu["b"]))
    assert_close(state.mu["a"], 0.19)


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_keys_flags_and_integers_among_the_parameters(jit):
    fixed = {"key": jax.random.key(0), "flag": jnp.array(True), "n": jnp.array(100)}
    params, tx = fixed | {"w": jnp.ones(())}, gx.adamw(0.5, weight_decay=0.0)

    @jit
    def run(params):
        grads = jax.grad(lambda p: p["w"], allow_int=True)(params)
        return gx.apply_updates(params, tx.update(grads, tx.init(params), params)[0])

    new = run(params)
    assert_close(new.pop("w"), 0.5, rtol=1e-4)
    assert new == fixed
