"""Wrappers may be kept, added or removed, whether they are ours or optax's."""

import jax
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.conversion.support import (
    ADAM,
    BIAS,
    KERNEL,
    LABELS,
    PARAMS,
    RATE,
    assert_continues,
    run,
    saved_by,
    untyped,
)
from tests.support import assert_close, assert_same

pytestmark = pytest.mark.slow

WRAPPED = {
    "chain": (optax.chain(optax.clip_by_global_norm(1e9), ADAM), gx.adam(RATE)),
    "masked": (
        optax.chain(optax.masked(ADAM, KERNEL), optax.freeze({"dense": {"kernel": 0, "bias": 1}})),
        gx.freeze(gx.adam(RATE), BIAS),
    ),
    "partition": (
        optax.partition({"a": ADAM, "b": optax.sgd(0.1, 0.9)}, LABELS),
        gx.groups({BIAS: gx.momentum(0.1), "*": gx.adam(RATE)}),
    ),
    "open_window": (
        optax.apply_if_finite(optax.MultiSteps(ADAM, 2).gradient_transformation(), 5),
        gx.skip_nonfinite(gx.accumulate(gx.adam(RATE), 2)),
    ),
    "inject": (optax.inject_hyperparams(optax.sgd)(RATE, 0.9), gx.momentum(RATE)),
    "calls_outside": (
        optax.inject_hyperparams(lambda lr: gx.accumulate(gx.sgd(lambda t: lr * RATE(t)), 2))(1.0),
        gx.accumulate(gx.sgd(RATE), 2),
    ),
    "optax_stage": (ADAM, gx.chain(optax.scale_by_adam(), gx.sgd(RATE))),
    "inside_optax": (ADAM, optax.chain(optax.identity(), gx.adam(RATE))),
    "back_to_optax": (gx.adam(RATE), ADAM),
    "add_wrappers": (ADAM, gx.average(gx.skip_nonfinite(gx.accumulate(gx.adam(RATE), 1)), 0.9)),
    "remove_guard": (gx.skip_nonfinite(gx.adam(RATE)), gx.adam(RATE)),
    "split": (gx.adam(RATE), gx.groups({BIAS: gx.adam(RATE), "*": ADAM})),
    "merge": (gx.groups({BIAS: gx.adam(RATE), "*": ADAM}), gx.adam(RATE)),
    "thawed": (gx.freeze(gx.adam(RATE), BIAS, until=2),) * 2,
    "yet_to_thaw": (gx.freeze(gx.adam(RATE), BIAS, until=5),) * 2,
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_run_continues(name):
    assert_continues(*WRAPPED[name])


def test_freezing_drops_slots_and_a_closed_window_may_go():
    saved = saved_by(gx.accumulate(gx.adam(RATE), 2), 4)
    state = gx.convert(saved, gx.freeze(gx.adam(RATE), BIAS), PARAMS)
    assert state.count == 2 and state.mu["dense"]["bias"] is None
    assert_same(state.mu["dense"]["kernel"], saved.inner.mu["dense"]["kernel"])


def test_an_average_starts_when_added_carries_over_and_warns_when_removed():
    params, saved = run(ADAM, range(3))
    tx = gx.average(gx.adam(RATE), 0.9)
    params, saved = run(tx, [3], params, gx.convert(saved, tx, params))
    assert_close(gx.eval_params(saved, params), params)
    guarded = gx.skip_nonfinite(gx.compress(tx, 16))
    assert_same(gx.convert(untyped(saved), guarded, params).inner.weights, saved.weights)
    with pytest.warns(UserWarning, match="eval_params"):
        assert gx.convert(saved, gx.adam(RATE), params).count == 4


def test_a_guards_count_and_an_optax_stages_own_arrays_carry_over():
    old = optax.apply_if_finite(ADAM, 5)
    saved = old.update(jax.tree.map(lambda x: x * np.nan, PARAMS), saved_by(old), PARAMS)[1]
    report = gx.metrics(gx.convert(saved, gx.skip_nonfinite(gx.adam(RATE)), PARAMS))
    assert_close(report, {"step": 3, "skipped_steps": 1, "learning_rate": RATE(2)})
    noise = optax.add_noise(1.0, 0.5, key=0)
    params, saved = run(old := optax.chain(noise, ADAM), range(3))
    new = gx.chain(noise, gx.adam(RATE))
    ours = run(new, [3], params, gx.convert(saved, new, params))[0]
    assert_close(ours, run(old, [3], params, saved)[0])


@pytest.mark.parametrize("tx", [gx.average(gx.sgd(0.1), 0.9), gx.schedule_free(gx.sgd(0.1))])
def test_averaged_weights_go_on_in_each_of_several_groups(tx):
    params, saved = run(tx, range(3))
    split = gx.groups({BIAS: tx, "*": tx})
    new, state = run(split, range(3, 8), params, gx.convert(untyped(saved), split, params))
    expected, unbroken = run(tx, range(8))
    assert_close((new, gx.eval_params(state, new)), (expected, gx.eval_params(unbroken, expected)))


def test_a_freeze_that_optax_hides_is_explained():
    frozen = gx.freeze(gx.adam(RATE), BIAS)
    with pytest.raises(ValueError, match="cannot see a `freeze` inside optax's wrappers"):
        gx.convert(saved_by(ADAM), optax.chain(optax.identity(), frozen), PARAMS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "tx", [gx.adam(RATE), ADAM, gx.accumulate(gx.sgd(RATE), 2)], ids=["ours", "optax", "window"]
)
def test_a_monitor_is_added_and_removed_without_complaint(tx):
    assert_continues(tx, gx.monitor(tx))
    assert_continues(gx.monitor(tx), tx)


def test_a_monitors_figures_follow_their_leaves():
    saved = saved_by(tx := gx.monitor(gx.adam(RATE)))
    state = gx.convert(untyped(saved), gx.skip_nonfinite(gx.freeze(tx, BIAS)), PARAMS)
    figures = gx.metrics(saved)["leaves"]["dense/kernel"]
    assert_same(gx.metrics(state)["leaves"], {"dense/kernel": figures})
