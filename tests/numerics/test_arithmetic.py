"""Float32 at its edges."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import OPTIMIZERS, all_updates, assert_close, assert_same, scan


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_derivative_at_a_zero_gradient_is_finite(name):
    tx = gx.chain(gx.clip_by_global_norm(1.0), OPTIMIZERS[name](0.1))
    params = jnp.ones((2, 2))
    slope = jax.jit(jax.grad(lambda g: tx.update(g, tx.init(params), params)[0].sum()))
    chex.assert_tree_all_finite(slope(0 * params))


def test_centered_rmsprop_survives_constant_gradients():
    grads = np.tile(np.linspace(0.1, 10, 64, dtype=np.float32), (400, 1))
    assert np.isfinite(all_updates(gx.rmsprop(decay=0.9, centered=True), grads)).all()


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


def test_rules_with_the_same_slot_name_do_not_share_it():
    tx = gx.chain(gx.scale_by_momentum(0.5), gx.scale_by_momentum(0.25))
    _, state = scan(tx, jnp.zeros(()), jnp.ones(2))
    assert (state.trace, state.trace_2) == (1.5, 1.75)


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


def test_schedules_that_hold_arrays_are_told_apart():
    @dataclasses.dataclass(frozen=True)
    class Table:
        rates: jax.Array

        def __call__(self, count):
            return self.rates[count]

    for rate in (1.0, 2.0):
        tx = gx.sgd(Table(jnp.full(2, rate)))
        assert tx.update(1.0, tx.init(0.0))[0] == -rate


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
