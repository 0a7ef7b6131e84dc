"""Beside optax's stages, half-precision weights move as far as float32 ones, or it is an error."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform.engine.state import make_state
from tests.interop.support import A, B, at_most, larger_than
from tests.support import assert_close, assert_same, scan

LR, STEPS = 1e-4, 60
WEIGHTS = {"a": np.linspace(1.2, 1.8, 8192).astype(jnp.bfloat16), "b": np.ones(2, jnp.bfloat16)}


def moved(tx, grad=1.0):
    """How far the weights of leaf "a" fall in each step, in units of the learning rate."""
    grads = jax.tree.map(lambda x: np.full((STEPS, *x.shape), grad, x.dtype), WEIGHTS)
    new, _ = scan(tx, WEIGHTS, grads)
    return np.mean(np.float64(WEIGHTS["a"]) - np.float64(new["a"])) / (LR * STEPS)


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (gx.chain(optax.scale_by_adam(), optax.scale(LR)), -1),
        (gx.chain(optax.chain(optax.clip(1.0), optax.scale(LR))), -1),
        (gx.scale_by_learning_rate(LR, flip_sign=False), -1),
        (gx.chain(optax.masked(optax.sgd(LR), larger_than(2))), 1),
        (optax.chain(optax.masked(gx.adam(LR), A), optax.masked(optax.sgd(LR), B)), 1),
        (optax.chain(optax.masked(gx.sgd(LR), larger_than(2)), optax.freeze(at_most(2))), 1),
        (optax.chain(gx.sgd(LR), optax.selective_transform(optax.identity(), freeze_mask=B)), 1),
        (optax.chain(gx.adam(LR), gx.record_norm(), gx.freeze(mask=B)), 1),
        (optax.chain(gx.adam(LR), optax.snapshot("norm", lambda _: 0.0)), 1),
    ],
)
def test_small_steps_add_up(tx, expected):
    assert_close(moved(tx), expected, rtol=0.06)


@pytest.mark.parametrize(
    "first",
    [
        gx.skip_nonfinite(optax.clip_by_global_norm(1.0)),
        gx.skip_nonfinite(optax.trace(0.0)),
        gx.chain(optax.scale(0.5)),
        gx.chain(gx.scale_by_learning_rate(0.5, flip_sign=False)),
    ],
)
@pytest.mark.parametrize(
    "adam", [gx.adam, optax.inject_hyperparams(gx.adam, hyperparam_dtype=jnp.float32)]
)
def test_a_gradient_on_its_way_to_our_optimizer_is_not_rounded(first, adam):
    assert_close(moved(optax.chain(first, adam(LR)), grad=1e-5), 1, rtol=0.06)


def test_a_wrapped_clip_alone_returns_the_gradient():
    tx, grads = gx.skip_nonfinite(optax.clip(1.0)), optax.tree.full_like(WEIGHTS, 1e-5)
    assert_same(tx.update(grads, tx.init(WEIGHTS), WEIGHTS)[0], grads)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(gx.chain(optax.scale_by_adam()), optax.scale(-LR)),
        optax.chain(gx.adam(LR), optax.masked(optax.scale(0.4), larger_than(2))),
        optax.chain(gx.adam(LR), gx.clip_by_global_norm(1e-3)),
        optax.chain(optax.flatten(gx.adam(LR)), optax.masked(optax.scale(0.4), A)),
    ],
)
def test_a_later_stage_may_not_change_a_step(tx):
    with pytest.raises(ValueError, match=r"is bfloat16.*gx\.chain"):
        moved(tx)


def test_a_users_rule_at_the_end_declares_what_it_returns():
    class Ascend(gx.Rule):
        def update(self, grad, slots, param, step):
            return LR * grad

    with pytest.raises(ValueError, match="role"):
        moved(gx.chain(Ascend()))
    assert_close(moved(gx.chain(type("Declared", (Ascend,), {"role": "scale"})())), -1, rtol=0.06)


RESTORES = {
    "as it is": lambda state, fresh: state,
    "pickle": lambda state, fresh: pickle.loads(pickle.dumps(state)),
    "flax": lambda state, fresh: flax.serialization.from_bytes(
        fresh, flax.serialization.to_bytes(state)
    ),
}


@pytest.mark.parametrize("restore", RESTORES.values(), ids=RESTORES)
@pytest.mark.parametrize(
    "tx",
    [
        gx.adam(LR),
        gx.skip_nonfinite(optax.adam(LR)),
        optax.chain(optax.clip(1.0), gx.groups({"*": gx.accumulate(gx.sgd(LR), 2)})),
        optax.chain(gx.scale_by_adam(), gx.scale_by_learning_rate(LR)),
    ],
)
def test_the_state_remembers_that_the_parameters_need_rounding(tx, restore):
    grads, fresh = optax.tree.ones_like(WEIGHTS, dtype=jnp.float32), tx.init(WEIGHTS)
    state = restore(tx.update(grads, fresh, WEIGHTS)[1], fresh)
    assert jax.tree.structure(state) == jax.tree.structure(fresh)
    tx.update(grads, tx.init(grads))
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        tx.update(grads, state)


def test_a_clip_needs_no_parameters():
    tx, grads = gx.clip_by_global_norm(1e3), optax.tree.ones_like(WEIGHTS, dtype=jnp.float32)
    assert_same(tx.update(grads, tx.init(WEIGHTS))[0], grads)


def test_flatten_may_not_hide_half_precision():
    params = {"a": jnp.full(4096, 1.5, jnp.bfloat16), "b": jnp.ones(2)}
    grads, tx = optax.tree.ones_like(params), optax.flatten(gx.sgd(1e-3))
    with pytest.raises(ValueError, match=r"optax\.flatten.*gx\.chain"):
        tx.update(grads, tx.init(params), params)
    tx = gx.chain(tx)
    new = optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    assert 1.5 - np.float64(new["a"]).mean() == pytest.approx(1e-3, rel=0.15)
    clip = optax.flatten(gx.clip_by_global_norm(100.0))
    assert_close(clip.update(grads, clip.init(params))[0]["b"], np.ones(2))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_state_pickled_by_an_earlier_release_has_the_structure_of_a_fresh_one(dtype):
    tx, params = gx.adam(LR), jnp.ones(2, dtype)
    fresh = tx.init(params)
    released = make_state(fresh._asdict())  # the call that those pickles hold
    shardings = jax.tree.map(lambda x: x.sharding, fresh)
    assert_same(jax.device_put(released, shardings), fresh)
    update = jax.jit(lambda state: tx.update(params, state, params)[1], out_shardings=shardings)
    assert_same(update(released), update(fresh))
    assert scan(tx, params, jnp.ones((2, 2), dtype), released)[1].count == 2
