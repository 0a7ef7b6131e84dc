"""`average`, `schedule_free` and `eval_params`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import gradxform as gx
from gradxform import study
from tests.support import assert_close, assert_same, scan, tree

PARAMS, GRADS = tree(0), tree(1, steps=(12,))
WARM_UP = optax.linear_schedule(0.0, 0.1, 5)


@pytest.mark.parametrize(
    ("tx", "every"),
    [
        (gx.average(gx.sgd(1.0), 0.75), 1),
        (gx.average(gx.accumulate(optax.sgd(1.0), 3), 0.75), 3),
        (gx.accumulate(gx.average(gx.sgd(1.0), 0.75), 3), 3),
        (gx.average(optax.MultiSteps(gx.sgd(1.0), 3), 0.75), 3),
        (gx.average(optax.chain(optax.identity(), optax.MultiSteps(gx.sgd(1.0), 3)), 0.75), 3),
        (gx.average(optax.apply_if_finite(optax.MultiSteps(gx.sgd(1.0), 3), 1), 0.75), 3),
        (optax.MultiSteps(gx.compress(gx.offload(gx.average(gx.sgd(1.0), 0.75)), 8), 1), 1),
        (
            optax.chain(
                optax.identity(), gx.skip_nonfinite(gx.groups({"*": gx.average(gx.sgd(1.0), 0.75)}))
            ),
            1,
        ),
    ],
)
def test_the_average_is_over_the_weights_after_each_real_step(tx, every):
    start, grads = PARAMS["dense"]["kernel"], np.asarray(GRADS["dense"]["kernel"])
    path = start - grads.reshape(-1, every, 16, 32).mean(1).cumsum(0)
    new, state = scan(tx, start, grads)
    assert_close(new, path[-1], atol=1e-5)
    expected = np.average(path, 0, 0.75 ** np.arange(len(path))[::-1])
    assert_close(gx.eval_params(state, new), expected, atol=1e-5)
    assert gx.metrics(state)["step"] == len(path)


@pytest.mark.parametrize("lr_scale", [1.0, 0.5])
def test_schedule_free_gives_optaxs_numbers(lr_scale):
    def rate(count):
        return lr_scale * WARM_UP(count)

    theirs = optax.contrib.schedule_free(optax.adamw(rate, b1=0.0, b2=0.875), rate, b1=0.8)
    ours = gx.schedule_free(gx.adamw(WARM_UP, b1=0.0, b2=0.875), beta=0.8)
    expected, their_state = scan(theirs, PARAMS, GRADS)
    new, state = scan(ours, PARAMS, GRADS, lr_scale=np.full(12, lr_scale))
    assert_close(new, expected, atol=1e-5)
    average = optax.contrib.schedule_free_eval_params(their_state, expected)
    assert_close(gx.eval_params(state, new), average, atol=1e-5)


def test_schedule_free_waits_for_the_accumulator():
    means = jax.tree.map(lambda g: g.reshape(4, 3, *g.shape[1:]).mean(1), GRADS)
    expected = scan(optax.contrib.schedule_free(optax.sgd(WARM_UP), WARM_UP), PARAMS, means)[0]
    assert_close(
        scan(gx.schedule_free(gx.accumulate(gx.sgd(WARM_UP), 3)), PARAMS, GRADS)[0], expected
    )


def test_bfloat16_weights_do_not_blur_the_average():
    start, tx = jnp.full(512, 1.5, jnp.bfloat16), gx.schedule_free(gx.sgd(1e-4))
    new, state = scan(tx, start, jnp.ones((400, 512)))
    assert_close(gx.eval_params(state, new), 1.5 - 1e-4 * 200.5, atol=2.0**-7 / 100, rtol=0)


def test_frozen_leaves_and_states_with_no_average_give_the_parameters():
    new, state = scan(gx.freeze(gx.average(gx.sgd(1.0), 0.9), "*/bias"), PARAMS, GRADS)
    assert_same(gx.eval_params(state, new)["dense"]["bias"], PARAMS["dense"]["bias"])
    assert gx.eval_params(optax.adam(0.1).init(PARAMS), PARAMS) is PARAMS


@pytest.mark.parametrize("chain", [gx.chain, optax.chain])
def test_nothing_may_change_the_step_afterwards(chain):
    with pytest.raises(ValueError, match="around the whole"):
        scan(chain(gx.average(gx.sgd(1.0), 0.9), optax.scale(0.5)), PARAMS, GRADS)


def test_schedule_free_needs_a_rate_that_it_can_read():
    with pytest.raises(TypeError, match="scale_by_learning_rate"):
        gx.schedule_free(optax.sgd(0.1))


@pytest.mark.parametrize("validation", [None, jnp.zeros(2)])
def test_fit_validates_and_returns_the_evaluation_weights(validation):
    """At this rate the weight flips between 1 and -1, and its average tends to the minimum."""
    tx = gx.average(gx.sgd(1.0), 0.99)
    run = study.fit(
        lambda w, x, *_: (w - x) ** 2,
        1.0,
        tx,
        jnp.zeros(2),
        validation=validation,
        epochs=10,
        batch_size=1,
        key=0,
        progress=False,
    )
    assert_close(run.params, 0.01 / 1.99, atol=1e-5)
    assert run.history.train_loss.max() < 1e-4


@pytest.mark.parametrize("wrap", [gx.schedule_free, lambda tx: gx.average(tx, 0.9)])
def test_a_thawed_leaf_is_averaged_as_under_a_fresh_optimizer(wrap):
    tx = wrap(gx.accumulate(gx.sgd(0.1), 2))
    params, grads = {"w": jnp.ones(3)}, jnp.arange(36.0).reshape(12, 3)
    late = scan(gx.freeze(tx, "w", until=3), params, {"w": grads})
    fresh = scan(tx, params, {"w": grads[6:]})
    assert_close(late[0], fresh[0])
    assert_close(gx.eval_params(*late[::-1]), gx.eval_params(*fresh[::-1]))


def test_eval_params_never_overlooks_an_average():
    state = gx.average(gx.sgd(1.0), 0.5).init(PARAMS)
    with pytest.raises(TypeError, match="The order is"):
        gx.eval_params(PARAMS, state)
    with pytest.raises(TypeError, match="plain dicts"):
        gx.eval_params({"opt_state": serialization.to_state_dict(state)}, PARAMS)


def test_schedule_free_keeps_the_steps_of_groups_that_step_at_different_times():
    tx = gx.groups({"a": gx.accumulate(gx.sgd(1.0), 2), "b": gx.accumulate(gx.sgd(1.0), 3)})
    params, grads = {"a": 0.0, "b": 0.0}, {"a": jnp.ones(6), "b": jnp.ones(6)}
    new, _ = scan(gx.schedule_free(tx, beta=0.0), params, grads)  # the parameters are then `z`
    assert_close(new, {"a": -3.0, "b": -2.0})


def test_the_average_waits_out_a_step_that_optax_skips():
    tx = gx.average(optax.apply_if_finite(gx.sgd(1.0), 5), 0.5)
    new, state = scan(tx, jnp.zeros(()), jnp.array([3, np.nan, np.nan, 3]))
    assert_close(gx.eval_params(state, new), (0.5 * -3 - 6) / 1.5)


@pytest.mark.parametrize(
    "decay",
    [lambda t: t / (t + 1), lambda t: 0.99 * (t >= 5), optax.linear_schedule(0.5, 1.0, 8)],
)
def test_a_scheduled_decay_gives_the_weighted_mean(decay):
    decays, path = np.array([float(decay(t)) for t in range(12)]), -np.arange(1.0, 13)
    weights = [(1 - decays[t]) * decays[t + 1 :].prod() for t in range(12)]
    new, state = scan(gx.average(gx.sgd(1.0), decay), jnp.zeros(()), jnp.ones(12))
    assert_close(gx.eval_params(state, new), np.average(path, weights=weights))


def test_schedule_free_follows_a_projection_as_optax_does():
    def run(tx):
        weight, state, update = jnp.array(0.5), tx.init(jnp.array(0.5)), jax.jit(tx.update)
        for _ in range(30):
            weight = jnp.maximum(weight, 0.25)
            step, state = update(jnp.ones(()), state, weight)
            weight += step
        return state, weight

    theirs = run(optax.contrib.schedule_free(optax.sgd(0.1), 0.1))
    ours = run(gx.schedule_free(gx.sgd(0.1)))
    assert_close(ours[1], theirs[1], atol=1e-5)
    assert_close(gx.eval_params(*ours), optax.contrib.schedule_free_eval_params(*theirs), atol=1e-5)


def test_eval_params_reads_optaxs_schedule_free_and_weights_loaded_after_init():
    new, state = scan(optax.chain(optax.contrib.schedule_free(optax.sgd(0.1), 0.1)), PARAMS, GRADS)
    expected = optax.contrib.schedule_free_eval_params(state[0], new)
    assert_close(gx.eval_params(state, new), expected)
    assert_same(gx.eval_params(gx.average(gx.sgd(0.1), 0.9).init(PARAMS), new), new)


@pytest.mark.parametrize(
    "warm_up", [optax.scale_by_schedule(WARM_UP), gx.scale_by_path({"*": WARM_UP})]
)
def test_schedule_free_refuses_a_warm_up_that_it_cannot_read(warm_up):
    with pytest.raises(TypeError, match="as its learning rate"):
        gx.schedule_free(gx.chain(gx.sgd(1.0), warm_up)).init(PARAMS)


def test_a_norm_may_be_recorded_after_an_average():
    tx = gx.chain(gx.average(gx.sgd(0.5), 0.9), gx.record_norm("step_norm"))
    update, state = tx.update(4.0, tx.init(0.0), 0.0, lr_scale=0.5)
    assert (update, gx.metrics(state)["step_norm"], gx.eval_params(state, -1.0)) == (-1, 1, -1)


def test_schedule_free_takes_no_rounding_of_tiny_float16_weights_for_a_change():
    def average(dtype):
        tx = gx.schedule_free(gx.sgd(1e-7))
        new, state = scan(tx, jnp.zeros(64, dtype), jnp.ones((200, 64), dtype))
        return gx.eval_params(state, new)

    assert_close(average(jnp.float16), np.full(64, -1e-7 * 201 / 2), rtol=1e-3, atol=0)


def after_a_small_move(tx, before, after):
    """How far the average has moved, some steps after the weights moved by 5e-4."""
    start = jnp.linspace(1.0, 1.1, 64)
    grads = np.zeros((before + after, 64), np.float32)
    grads[before] = -5e-4
    params, state = scan(tx, start, grads)
    return np.float64(gx.eval_params(state, params)) - np.float64(start)


def test_a_slow_average_follows_a_small_move():
    moved = after_a_small_move(gx.average(gx.sgd(1.0), 0.9999), 100_000, 40_000)
    np.testing.assert_allclose(moved, 5e-4 * (1 - 0.9999**40_000), rtol=0.02)


def test_a_long_schedule_free_run_follows_a_small_move():
    moved = after_a_small_move(gx.schedule_free(gx.sgd(1.0)), 20_000, 20_000)
    np.testing.assert_allclose(moved, 2.5e-4, rtol=0.03)


def test_parameters_may_be_named_like_the_fields_of_an_average():
    params = {"count": 1.0, "average": 2.0}
    for tx in gx.adam(), gx.average(gx.adam(), 0.9):
        assert gx.eval_params(tx.init(params), params) == params
