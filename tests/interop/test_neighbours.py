"""In `optax.chain`, a gradxform transform gives its namesake's numbers and runs no neighbour."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform.engine.plan import Plan
from tests.interop.support import ONES, A, at_most, first_update, larger_than
from tests.support import assert_close, step


@pytest.mark.parametrize("chain", [gx.chain, optax.chain])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_neighbour_that_logs_sees_only_the_real_gradients(chain, dtype):
    logged = []

    def log(updates, _):
        jax.debug.callback(lambda x: logged.append(float(x)), updates)
        return updates

    tx, x = chain(optax.stateless(log), gx.adam(0.1)), jnp.ones((), dtype)
    state = tx.init(x)
    for _ in range(3):
        x, state = step(tx, x, state, jnp.full((), 0.5, dtype))
    jax.effects_barrier()
    assert logged == [0.5, 0.5, 0.5]


@pytest.mark.parametrize("chain", [gx.chain, optax.chain])
@pytest.mark.parametrize(
    "make",
    [
        lambda lib: [
            optax.masked(lib.adam(0.1), larger_than(2)),
            optax.masked(lib.sgd(0.5), at_most(2)),
        ],
        lambda lib: [
            optax.masked(lib.adam(0.1), at_most(2)),
            optax.masked(lib.sgd(0.5), at_most(1)),
        ],
        lambda lib: [optax.chain(optax.clip(0.5), optax.scale(-1)), lib.adam(0.1)],
        lambda lib: [optax.masked(optax.scale(-0.5), A), lib.adam(0.1)],
    ],
)
def test_sound_chains_give_optaxs_numbers(chain, make):
    assert_close(first_update(chain(*make(gx))), first_update(optax.chain(*make(optax))), 1e-4)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_work_of_tracing_grows_with_the_number_of_optimizers(dtype, monkeypatch):
    plans, make_plan = [], Plan.of
    monkeypatch.setattr(Plan, "of", lambda *args: plans.append(0) or make_plan(*args))

    def plans_for(size):
        params = [jnp.ones(size, dtype)] * size
        masks = np.eye(size, dtype=bool).tolist()
        tx = optax.chain(*(optax.masked(gx.adam(0.1), mask) for mask in masks))
        plans.clear()
        jax.eval_shape(lambda: tx.update(params, tx.init(params), params))
        return len(plans)

    assert plans_for(12) <= 4 * plans_for(3)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_neighbour_runs_once_in_each_step(dtype):
    calls, ones = [], jnp.ones(2, dtype)
    tx = optax.chain(optax.stateless(lambda updates, _: calls.append(0) or updates), gx.sgd(0.1))
    step(tx, ones, tx.init(ones), ones)
    assert len(calls) == 1


def test_a_held_stage_is_traced_for_its_trial_and_never_given_values():
    seen = []
    tx = gx.chain(optax.stateless(lambda updates, _: seen.append(updates) or updates), gx.sgd(0.1))
    state = tx.init(ONES)
    assert seen and all(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(seen))
    seen.clear()
    tx.update(ONES, state, ONES)
    assert len(seen) == 1


def test_an_average_must_follow_the_final_step():
    with pytest.raises(ValueError, match="around the whole optimizer"):
        first_update(optax.chain(gx.average(gx.sgd(1.0), 0.9), optax.scale(0.5)))
