"""Leaves may be regrouped, added or thawed, and each keeps the right count."""

import optax
import pytest

import gradxform as gx
from tests.conversion.support import ADAM, BIAS, PARAMS, RATE, assert_continues, run, saved_by
from tests.support import assert_close

pytestmark = pytest.mark.slow


def test_a_thawed_leaf_starts_as_under_a_fresh_optimizer():
    params, saved = run(gx.freeze(gx.adam(RATE), BIAS), range(3))
    tx = gx.freeze(gx.adam(RATE), BIAS, until=3)
    new = run(tx, range(3, 8), params, gx.convert(saved, tx, params))[0]["dense"]
    fresh = run(optax.adam(lambda count: RATE(count + 3)), range(3, 8), params)[0]["dense"]
    assert_close(new["bias"], fresh["bias"])
    assert_close(new["kernel"], run(ADAM, range(8))[0]["dense"]["kernel"])
    # Slots that a leaf had before it was frozen would be too large for a fresh bias correction.
    assert not gx.convert(saved_by(ADAM), tx, params).nu["dense"]["bias"].any()


def test_a_new_group_starts_at_step_zero_and_merges_only_under_until():
    params, saved = run(gx.freeze(gx.adam(0.01), BIAS), range(3))
    apart = gx.groups({BIAS: gx.adam(0.01), "*": gx.adam(0.01)})
    params, saved = run(apart, range(3, 5), params, gx.convert(saved, apart, params))
    assert (saved[BIAS].count, saved["*"].count) == (2, 5)
    with pytest.raises(ValueError, match=r"'dense/bias' are at step 2.*until=3"):
        gx.convert(saved, gx.adam(0.01), params)
    merged = gx.freeze(gx.adam(0.01), BIAS, until=3)
    new = run(merged, range(5, 8), params, gx.convert(saved, merged, params))[0]
    assert_close(new, run(apart, range(5, 8), params, saved)[0])


def test_a_group_with_no_slots_keeps_its_own_count_or_asks_for_it():
    def groups(slow, fast):
        return gx.groups({slow: gx.accumulate(gx.sgd(RATE), 2), fast: gx.sgd(RATE)})

    old = groups(BIAS, "*")
    assert_continues(old, groups(BIAS, "*/kernel"), steps=4)
    assert_continues(old, optax.apply_if_finite(old, 1), steps=4)
    with pytest.raises(ValueError, match=r"steps \[2, 4\].*`step=`"):
        gx.convert(saved_by(old, 4), gx.sgd(RATE), PARAMS)
    assert gx.convert(saved_by(old, 4), gx.sgd(RATE), PARAMS, step=4).count == 4


def test_a_leaf_that_has_yet_to_start_warns_when_its_until_goes():
    with pytest.warns(UserWarning, match="'dense/bias' are zero at step 3.*`until`"):
        gx.convert(saved_by(gx.freeze(gx.adam(RATE), BIAS, until=5)), gx.adam(RATE), PARAMS)
