"""Users' functions are never stale, and are freed with their optimizer."""

import gc
import types
import weakref

import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState

import gradxform as gx
from tests.support import assert_close

ONE = jnp.ones(())
builders = pytest.mark.parametrize(
    "build",
    [
        gx.sgd,
        lambda rate: gx.skip_nonfinite(gx.groups({"*": gx.accumulate(gx.sgd(rate), 1)})),
        lambda rate: gx.chain(gx.sgd(1.0), gx.scale_by_path({"*": rate})),
        lambda rate: gx.chain(optax.sgd(rate)),
    ],
)


def eager(tx):
    return tx.update(ONE, tx.init(ONE), ONE)[0]


def jitted(tx):
    return jax.jit(lambda grad: tx.update(grad, tx.init(ONE), ONE)[0])(ONE)


@jax.jit
def advance(state):
    return state.apply_gradients(grads={"w": ONE})


def in_train_state(tx):
    return advance(TrainState.create(apply_fn=None, params={"w": 0 * ONE}, tx=tx)).params["w"]


@builders
@pytest.mark.parametrize("run", [eager, jitted, in_train_state])
def test_each_trial_of_a_sweep_reads_its_own_rate(build, run):
    config = types.SimpleNamespace()

    def schedule(_):
        return config.rate

    for config.rate in (0.1, 0.01):
        assert_close(run(build(schedule)), -config.rate)


def test_a_new_trace_reads_the_rate_anew_even_if_its_arguments_are_constants():
    config = types.SimpleNamespace()
    tx = gx.sgd(lambda _: config.rate)
    state = tx.init(ONE)
    for config.rate in (0.1, 0.01):
        assert_close(jax.jit(lambda: tx.update(ONE, state)[0])(), -config.rate)


def test_a_new_optimizer_reads_its_mask_function_anew():
    config, ones = types.SimpleNamespace(), {"a": ONE, "b": ONE}

    def mask(params):
        return {name: name == config.frozen for name in params}

    for config.frozen in "ab":
        tx = gx.freeze(gx.sgd(1.0), mask)
        assert tx.update(ones, tx.init(ones))[0] == {"a": -1, "b": -1} | {config.frozen: 0}


def test_eager_steps_trace_a_schedule_once():
    calls = []
    tx = gx.sgd(lambda count: calls.append(count) or 0.5)
    assert [eager(tx), eager(tx), len(calls)] == [-0.5, -0.5, 1]


def assert_freed(use):
    def schedule(_):
        return 0.5

    use(schedule)
    reference = weakref.ref(schedule)
    del schedule
    gc.collect()
    assert reference() is None


@builders
@pytest.mark.parametrize("run", [eager, jitted])
def test_a_dropped_optimizer_frees_its_schedule(build, run):
    assert_freed(lambda schedule: run(build(schedule)))


def test_an_optimizer_keeps_no_neighbour_alive():
    tx = gx.sgd(0.5)
    assert_freed(lambda schedule: eager(optax.chain(optax.scale_by_schedule(schedule), tx)))
    with jax.checking_leaks():
        updates = jax.vmap(lambda c: eager(optax.chain(tx, optax.scale(c))))(jnp.arange(2.0))
    assert updates.tolist() == [0, -0.5]


def test_only_optimizers_without_functions_compare_by_value():
    assert gx.adamw(0.1, mask="w") == gx.adamw(0.1, mask="w") != gx.adamw(0.2, mask="w")
    schedule = optax.constant_schedule(0.1)
    assert len({tx := gx.sgd(schedule), tx, gx.sgd(schedule), gx.sgd(0.1), gx.sgd(0.1)}) == 3


@pytest.mark.parametrize("run", [eager, jitted, in_train_state])
def test_each_trial_of_a_sweep_reads_a_rules_globals_anew(run):
    config = types.SimpleNamespace()

    class Scale(gx.Rule):
        def update(self, grad, slots, param, step):
            return config.factor * grad

    for config.factor in (0.1, 0.01):
        assert_close(run(gx.chain(Scale(), gx.sgd(1.0))), -config.factor)


def test_new_numbers_do_not_recompile():
    def run(x):
        tx = gx.accumulate(gx.chain(gx.scale_by_path({"*": x}), gx.sgd(x)), 1)
        assert tx.update(1.0, tx.init(0.0), lr_scale=x, weight=x, note=lambda: 0)[0] == -(x**3)

    run(1.0)
    with jax.no_tracing():
        run(2.0)
