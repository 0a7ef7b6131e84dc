"""Measuring the global norm, clipping by it and recording it."""

import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, scan


def test_norms_are_recorded_at_real_steps_and_change_nothing():
    inner = gx.chain(
        gx.record_norm(), gx.clip_by_global_norm(1.0), gx.sgd(0.5), gx.record_norm("update")
    )
    tx, grads = gx.skip_nonfinite(inner), np.float32([[3e30, 4e30], [np.nan, 0]])
    new, state = scan(tx, np.zeros(2), grads, lr_scale=np.full(2, 0.5))
    assert_close(new, np.array([-0.15, -0.2]))
    assert_close([gx.metrics(state)[name] for name in ("grad_norm", "update")], [5e30, 0.25])
    with pytest.raises(ValueError, match="its own `name`"):
        gx.chain(gx.record_norm(), tx)
    with pytest.raises(ValueError, match="its own `name`"):
        gx.metrics(optax.chain(gx.record_norm(), tx).init(1.0))
