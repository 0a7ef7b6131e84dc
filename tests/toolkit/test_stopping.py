import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradxform.stopping import early_stopping

NAN, INF = np.nan, np.inf


def scan(stopper, losses):
    """Run on parameters that equal the number of the update."""
    step = lambda state, row: (stopper.update(state, *row), None)  # noqa: E731
    return jax.lax.scan(step, stopper.init(0.0), (losses, jnp.arange(1.0, len(losses) + 1)))[0]


def test_keeps_the_best_and_stops_under_scan_and_vmap():
    cases = [  # losses; then stopped, best loss, best update, updates counted
        ([5, 4, 3, 2, 1], (False, 1, 5, 5)),
        ([-1, -3, -2, -3, -9], (True, -3, 2, 4)),
        ([NAN, 2, -INF, 1, NAN], (False, 1, 4, 5)),
        ([NAN, NAN, 1, 1, 1], (True, INF, 0, 2)),
    ]
    losses, expected = (np.array(column, float) for column in zip(*cases, strict=True))
    state = jax.vmap(lambda row: scan(early_stopping(2), row))(losses)
    found = state.should_stop, state.best_loss, state.best_params, state.count
    np.testing.assert_array_equal(np.array(found).T, expected)
    np.testing.assert_array_equal(state.best_count, state.best_params)


def test_small_gains_are_kept_but_use_up_patience():
    state = scan(early_stopping(2, min_delta=1.0), jnp.array([9, 8.5, 7.75, 7.5, 7.25, 0]))
    assert (state.should_stop, state.count, state.best_loss) == (True, 5, 7.25)


def test_kept_parameters_survive_donation():
    stopper = early_stopping(3)
    step = jax.jit(lambda p: p + 1, donate_argnums=0)
    params = jnp.zeros(3, jnp.bfloat16)
    first = stopper.init(params)
    params = step(params)
    second = stopper.update(first, 1.0, params)
    step(params)
    assert (first.best_params.tolist(), second.best_params.tolist()) == ([0] * 3, [1] * 3)
    assert second.best_params.dtype == jnp.bfloat16


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="patience"):
        early_stopping(0)
    stopper = early_stopping(1)
    state = stopper.init({"w": np.zeros((3, 1))})
    with pytest.raises(ValueError, match="take its mean"):
        stopper.update(state, np.ones(2), state.best_params)
    with pytest.raises(ValueError, match=r"'w' has shape \(3,\)"):
        stopper.update(state, 1.0, {"w": np.zeros(3)})
