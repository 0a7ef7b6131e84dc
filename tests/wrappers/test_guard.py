"""`skip_nonfinite` skips and counts a step whose gradient is not finite."""

import functools

import jax
import numpy as np
import pytest

import gradxform as gx
from tests.support import assert_same, at, step
from tests.wrappers.support import GRADS, PARAMS, either, spoil


@either
@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_nonfinite_step_changes_nothing_and_is_counted(inner, jit):
    tx = gx.skip_nonfinite(inner)
    run = jit(functools.partial(step, tx))
    warm, state = run(PARAMS, tx.init(PARAMS), at(GRADS, 0))
    for skipped, bad in enumerate([np.nan, np.inf, -np.inf], 1):
        new, after = run(warm, state, at(spoil(GRADS, 0, bad), 0))
        assert_same((new, after.inner), (warm, state.inner))
        state = after
        assert gx.metrics(state)["skipped_steps"] == skipped
    _, state = run(warm, state, jax.tree.map(lambda p: np.full_like(p, 3e38), PARAMS))
    assert (gx.metrics(state)["step"], gx.metrics(state)["skipped_steps"]) == (2, 3)
