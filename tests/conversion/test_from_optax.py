"""Each optimizer that optax shares with us continues from optax's state."""

import jax
import jax.numpy as jnp
import optax
import pytest

import gradxform as gx
from tests.conversion.support import (
    ADAM,
    GRADS,
    PARAMS,
    RATE,
    assert_continues,
    run,
    saved_by,
    untyped,
)
from tests.support import assert_close, assert_same, scan, tree

pytestmark = pytest.mark.slow

RMS = {"decay": 0.9, "eps_in_sqrt": True}
CENTERED = RMS | {"centered": True, "momentum": 0.5}
FACTORED = {"min_dim_size_to_factor": 16, "momentum": 0.5}
SHARED = {
    "sgd": (optax.sgd(RATE), gx.sgd(RATE)),
    "momentum": (optax.sgd(RATE, 0.9), gx.momentum(RATE)),
    "adagrad": (optax.adagrad(RATE), gx.adagrad(RATE, 0.1, 1e-7, True)),
    "adadelta": (optax.adadelta(RATE), gx.adadelta(RATE)),
    "rmsprop": (optax.rmsprop(RATE), gx.rmsprop(RATE, **RMS)),
    "adamw": (optax.adamw(RATE), gx.adamw(RATE)),
    "nadam": (optax.nadam(RATE), gx.adam(RATE, nesterov=True)),
    "lion": (optax.lion(RATE), gx.lion(RATE)),
    "adafactor": (optax.adafactor(RATE, **FACTORED), gx.adafactor(RATE, **FACTORED)),
    "schedule_free": (
        optax.contrib.schedule_free(optax.sgd(0.1), 0.1),
        gx.schedule_free(gx.sgd(0.1)),
    ),
}


@pytest.mark.parametrize("name", SHARED)
def test_a_run_continues(name):
    assert_continues(*SHARED[name])


def test_optaxs_centered_rmsprop_with_momentum_continues_given_the_step():
    old, new = optax.rmsprop(0.01, **CENTERED), gx.rmsprop(0.01, **CENTERED)
    with pytest.raises(ValueError, match="`step=`"):
        gx.convert(saved_by(old), new, PARAMS)
    assert_continues(old, new, step=3)


def test_a_tree_that_cannot_tell_its_optimizer_asks_for_it():
    settings = RMS | {"centered": True, "bias_correction": True, "initial_scale": 0.1}
    old, new = optax.rmsprop(0.01, **settings), gx.rmsprop(0.01, **settings)
    with pytest.raises(ValueError, match="optimizer='rmsprop'"):
        gx.convert(untyped(saved_by(old)), new, PARAMS)
    assert_continues(old, new, optimizer="rmsprop")

    old = optax.chain(optax.identity(), optax.trace(0.9), optax.scale_by_learning_rate(RATE))
    with pytest.raises(ValueError, match="optimizer='sgd'"):
        gx.convert(saved_by(old), gx.momentum(RATE), PARAMS)
    assert_continues(old, gx.momentum(RATE), optimizer="sgd")


def test_the_mean_of_optaxs_muon_becomes_a_sum():
    saved = saved_by(optax.contrib.muon(0.01, beta=0.8))
    state = gx.convert(untyped(saved), gx.muon(0.01, beta=0.8), PARAMS)
    kernel, bias = GRADS["dense"]["kernel"], GRADS["dense"]["bias"]
    assert_close(state.trace["dense"]["kernel"], 0.64 * kernel[0] + 0.8 * kernel[1] + kernel[2])
    assert_close(state.mu["dense"]["bias"], 0.081 * bias[0] + 0.09 * bias[1] + 0.1 * bias[2])
    assert_close(gx.metrics(state), {"step": 3, "learning_rate": 0.01})


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.complex64])
def test_optaxs_slots_in_the_parameters_dtype_get_ours(dtype):
    params, tx = tree(0, dtype), gx.adam()
    saved = ADAM.update(params, ADAM.init(params))[1]
    state = gx.convert(untyped(saved), tx, params)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, tx.init(params))
    expected = optax.tree.cast((saved[0].mu, saved[0].nu), jnp.complex64)
    assert_close((state.mu, state.nu), expected, rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [optax.chain, lambda tx: optax.masked(tx, True)])
def test_a_wrapped_trace_that_may_follow_the_rate_is_not_guessed(wrap):
    old = optax.chain(optax.scale(-0.1), wrap(optax.trace(0.9)))
    with pytest.raises(ValueError, match="before or after the learning rate"):
        gx.convert(saved_by(old), gx.momentum(0.1), PARAMS, step=3)
    assert_continues(old, gx.momentum(0.1), step=3, optimizer="rmsprop")


@pytest.mark.parametrize("power", [0, 1, 3])
def test_a_schedule_free_run_with_other_weights_is_refused_unless_it_stays_in_optax(power):
    old = optax.contrib.schedule_free(optax.sgd(0.1), 0.1, weight_lr_power=power)
    with pytest.raises(ValueError, match=r"`weight_lr_power` other than 2.*`weight_sum` to 0\.03,"):
        gx.convert(saved_by(old), gx.schedule_free(gx.sgd(0.1)), PARAMS)
    assert_same(gx.convert(untyped(saved_by(old)), old, PARAMS), saved_by(old))

    # At a constant rate every power gives equal weights, so the error's advice continues exactly.
    params, saved = run(old, range(3))
    new = gx.schedule_free(gx.sgd(0.1))
    state = gx.convert(saved._replace(weight_sum=0.03), new, params)
    assert_close(run(new, range(3, 8), params, state)[0], run(old, range(8))[0], atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("rate", [0.003, optax.linear_schedule(0, 0.003, 5000)])
def test_a_long_schedule_free_run_is_not_refused_for_its_rounding_or_its_warm_up(rate, dtype):
    old, params = optax.contrib.schedule_free(optax.sgd(rate), rate), jnp.zeros(2, dtype)
    saved = scan(old, params, jnp.zeros((20_000, 2), dtype))[1]
    state = gx.convert(saved, gx.schedule_free(gx.sgd(rate)), params)
    assert state.weight_sum == saved.weight_sum > 0
