"""Half-precision parameters, with no option set."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import (
    EVERYTHING,
    OPTIMIZERS,
    all_updates,
    assert_close,
    assert_same,
    descend,
    scan,
    step,
)

half = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def mean(x):
    return np.asarray(x, np.float64).mean()


@half
@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (gx.sgd(1e-3), 0.5),
        (gx.sgd(1e-5), 0.995),
        (gx.chain(gx.sgd(1e-3), optax.scale(0.4)), 0.8),
        (gx.accumulate(gx.sgd(1e-4), 2), 0.975),
        (gx.skip_nonfinite(gx.groups({"*": gx.sgd(1e-4)})), 0.95),
        (gx.skip_nonfinite(optax.chain(gx.sgd(1e-3), optax.scale(0.1))), 0.95),
    ],
)
def test_steps_below_the_spacing_add_up(tx, expected, dtype):
    new = descend(tx, jnp.sum, jnp.ones(8192, dtype), 500)
    assert new.dtype == dtype
    assert_close(1 - mean(new), 1 - expected, rtol=0.04)


@pytest.mark.parametrize("name", [*OPTIMIZERS, "mixed_chain", "freeze", "16bit", "8bit"])
def test_a_mixed_tree_moves_as_float32_does(name):
    tx, ones = EVERYTHING[name](0.01 if name == "adadelta" else 2e-4), np.ones((64, 64))
    params = {
        np.dtype(d).name: jnp.asarray(ones, d) for d in (jnp.bfloat16, jnp.float16, jnp.float32)
    }
    params["bias"] = jnp.ones(())
    new = descend(tx, lambda p: sum(x.astype(float).sum() for x in p.values()), params, 200)
    moved = {dtype: 1 - mean(x) for dtype, x in new.items()}
    assert_close([moved["bfloat16"], moved["float16"]], [moved["float32"]] * 2, rtol=0.06)


@half
def test_rounding_is_reproducible_and_a_zero_update_is_exact(dtype):
    every_value = np.arange(2**16, dtype=np.uint16).view(dtype)
    size = np.abs(every_value.astype(np.float32))
    params, tx = every_value[size >= np.finfo(np.float32).tiny], gx.sgd(1e-3)
    run = jax.jit(lambda grads: step(tx, params, tx.init(params), grads)[0])
    assert_same(run(np.zeros_like(params)), params)
    assert_same(
        run(np.ones_like(params)),
        step(tx, jnp.array(params), tx.init(params), np.ones_like(params))[0],
    )


def test_float16_subnormals_round_without_bias():
    new = descend(gx.sgd(1e-8), jnp.sum, jnp.zeros(8192, jnp.float16), 100)
    assert_close(mean(new), -1e-6, rtol=0.02, atol=0)


@half
def test_the_second_moment_decays_after_gradients_shrink(dtype):
    grads = (
        np.random.default_rng(0).normal(size=(4000, 256))
        * np.repeat([1, 0.1], [1000, 3000])[:, None]
    )
    ours = all_updates(gx.adam(), grads.astype(dtype))[-100:]
    exact = all_updates(optax.adam(1e-3), np.float32(grads))[-100:]
    assert_close(ours.std(), exact.std(), rtol=0.01)


def test_float16_trains_with_the_default_eps():
    new = descend(gx.adam(0.05), lambda p: p[0] ** 2, jnp.ones(2, jnp.float16), 200)
    assert abs(new[0]) < 0.01 and new[1] == 1


def test_float32_gradients_for_bfloat16_parameters_in_a_scan():
    new, state = scan(gx.adam(1e-3), jnp.ones(4096, jnp.bfloat16), jnp.ones((100, 4096)))
    assert (new.dtype, state.nu.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(mean(new), 0.9, rtol=0.002)


def test_the_derivative_through_rounding_is_that_of_its_mean():
    ones = jnp.ones(4, jnp.bfloat16)
    slope = jax.grad(
        lambda lr: gx.sgd(lr).update(ones, gx.sgd(lr).init(ones), ones)[0].astype(float).sum()
    )
    assert slope(1e-3) == -4


def test_half_precision_gradients_need_the_parameters():
    tx, ones = gx.adam(), {"w": jnp.ones(2, jnp.bfloat16)}
    with pytest.raises(ValueError, match=r"'w' is bfloat16.*params"):
        tx.update(ones, tx.init(ones))


def test_injected_hyperparameters_must_be_float32():
    ones = jnp.ones(2, jnp.bfloat16)
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        optax.inject_hyperparams(gx.adam)(0.25).init(ones)
    tx = optax.inject_hyperparams(gx.adam, hyperparam_dtype=jnp.float32)(0.25)
    assert_close(mean(step(tx, ones, tx.init(ones), ones)[0]), 0.75, rtol=0.005)


LR = 1e-4
WEIGHTS = {"w": np.linspace(1.2, 1.8, 8192).astype(jnp.bfloat16), "v": np.ones(2, jnp.bfloat16)}
W, V = {"w": True, "v": False}, {"w": False, "v": True}


def distance(tx, dtype, steps=60):
    params = optax.tree.cast(WEIGHTS, dtype)
    grads = jax.tree.map(lambda x: np.ones((steps, *x.shape), dtype), params)
    return mean(params["w"]) - mean(scan(tx, params, grads, value=np.ones(steps))[0]["w"])


@pytest.mark.parametrize(
    ("tx", "steps_of_lr"),
    [
        (gx.chain(gx.scale_by_adam(), optax.scale(-LR)), 60),
        (gx.chain(gx.clip_by_global_norm(1.0), optax.lamb(LR)), 90),
        (gx.chain(optax.lamb(LR, weight_decay=0.1)), 90),
        (gx.skip_nonfinite(optax.adam(LR)), 60),
        (gx.chain(optax.chain(gx.adam(LR), optax.scale(0.6))), 36),
        (gx.chain(gx.adam(LR), optax.contrib.reduce_on_plateau(0.5, patience=99)), 60),
        (optax.chain(optax.clip(1), gx.adam(LR)), 60),
        (optax.chain(gx.scale_by_adam(), optax.scale(0.5), gx.scale_by_learning_rate(LR)), 30),
        (optax.chain(optax.masked(gx.adam(LR), W), optax.masked(gx.sgd(LR), V)), 60),
        (optax.chain(gx.adam(LR), optax.freeze(V), optax.identity()), 60),
        (optax.MultiSteps(gx.adam(LR), 2), 30),
        (optax.partition({True: gx.adam(LR), False: gx.sgd(LR)}, W), 60),
        (optax.apply_if_finite(gx.adam(LR), 1), 60),
    ],
)
def test_half_precision_beside_optax_moves_the_whole_way(tx, steps_of_lr):
    assert_close(distance(tx, jnp.bfloat16), steps_of_lr * LR, rtol=0.06)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(gx.adam(LR), optax.scale(0.4)),
        optax.chain(gx.adam(LR), optax.scale(1.0)),
        optax.chain(gx.scale_by_adam(), optax.scale(-LR)),
        optax.chain(gx.adam(LR), optax.contrib.reduce_on_plateau()),
        optax.chain(optax.masked(gx.adam(LR), W), optax.masked(optax.ema(0.9), W)),
        optax.chain(gx.adam(LR), optax.conditionally_transform(optax.scale(0.4), lambda n: n > 9)),
        optax.contrib.schedule_free(gx.adam(LR, b1=0.0), LR),
    ],
)
def test_optax_may_not_change_a_rounded_step(tx):
    with pytest.raises(ValueError, match=r"is bfloat16.*gx\.chain"):
        distance(tx, jnp.bfloat16)


def test_lookahead_needs_float32():
    tx, params = optax.lookahead(gx.adam(LR), 5, 0.5), optax.LookaheadParams.init_synced(WEIGHTS)
    with pytest.raises(ValueError, match="keep the parameters in float32"):
        tx.update(WEIGHTS, tx.init(params), params)


def test_an_eager_step_in_an_optax_chain_is_the_jitted_one():
    tx = optax.chain(optax.clip(1), gx.adam(LR))
    run = functools.partial(step, tx, WEIGHTS, tx.init(WEIGHTS))
    assert_same(run(WEIGHTS)[0], jax.jit(run)(WEIGHTS)[0])


def test_a_rule_may_not_hide_its_learning_rate():
    class Descend(gx.Rule):
        factor: float

        def update(self, grad, slots, param, step):
            return self.factor * grad

    with pytest.raises(ValueError, match="scale_by_learning_rate"):
        distance(gx.chain(Descend(-LR)), jnp.bfloat16)
    tx = optax.chain(gx.chain(Descend(0.5)), gx.sgd(LR))
    assert_close(distance(tx, jnp.bfloat16), 30 * LR, rtol=0.06)


def test_apply_updates_rounds_what_update_could_not():
    tx, grad = gx.adam(LR), jnp.ones(8192)

    def body(_, carry):
        updates, state = tx.update(grad, carry[1])
        return gx.apply_updates(carry[0], updates), state

    new = jax.lax.fori_loop(0, 100, body, (WEIGHTS["w"], tx.init(grad)))[0]
    assert_close(mean(WEIGHTS["w"]) - mean(new), 100 * LR, rtol=0.04)


def test_a_new_state_every_few_steps_does_not_repeat_the_dither():
    noise = np.random.default_rng(0).normal(1, 1, (400, 5, 512)).astype(jnp.bfloat16)
    start = jnp.full(512, 1.875, jnp.bfloat16)
    new = jax.lax.scan(lambda x, grads: (scan(gx.sgd(LR), x, grads)[0], None), start, noise)[0]
    error = np.float64(start) - np.float64(new) - LR * np.float64(noise).sum((0, 1))
    # Independent rounding gives a variance of the spacing times the sum of the steps' sizes.
    assert error.std() < 1.3 * np.sqrt(2**-7 * LR * 2000 * mean(abs(noise)))
    assert abs(error.mean()) < 0.01


@pytest.mark.parametrize(
    "rate", [optax.scale(1e-4), gx.scale_by_learning_rate(1e-4, flip_sign=False)]
)
def test_small_steps_uphill_add_up_too(rate):
    start = jnp.full(4096, 1.5, jnp.bfloat16)
    new, _ = scan(gx.chain(gx.scale_by_adam(), rate), start, jnp.ones((50, 4096), jnp.bfloat16))
    assert np.float64(new).mean() - 1.5 == pytest.approx(50e-4, rel=0.1)


def test_a_norm_may_be_recorded_after_a_rounded_step_in_optaxs_chain():
    ones, tx = jnp.ones(4, jnp.bfloat16), optax.chain(gx.sgd(0.5), gx.record_norm())
    assert gx.metrics(tx.update(ones, tx.init(ones), ones)[1])["grad_norm"] == 1
