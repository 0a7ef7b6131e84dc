"""Saving and resuming, through Orbax, `flax.serialization` and pickle."""

import signal

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import gradxform as gx
from tests.programs import checkpoints
from tests.programs.checkpoints import advance, load, start
from tests.support import (
    ROOT,
    assert_close,
    assert_same,
    at,
    finish,
    scan,
    start_python,
    step,
    tree,
)

pytestmark = pytest.mark.slow

LIBRARIES = ["flax", "orbax"]
FOLDER = ROOT / "tests/checkpoints/2"


def test_a_killed_run_resumes_bit_for_bit_in_another_process(tmp_path):
    names = ["wrappers", "bfloat16", "16bit", "8bit"]
    finish(start_python(checkpoints.__file__, FOLDER, tmp_path, *names), -signal.SIGKILL)
    fresh = {name: start(FOLDER, name) for name in names}
    for library in [*LIBRARIES, "pickle"]:
        for name, run in load(tmp_path, library, fresh).items():
            unbroken = advance(FOLDER, name, fresh[name], range(6))
            assert_same(advance(FOLDER, name, run, range(3, 6)), unbroken)


@pytest.mark.parametrize("library", LIBRARIES)
def test_adams_state_loads_after_adding_clipping_noise_decay_and_a_schedule(library, tmp_path):
    grads = tree(1, steps=(3,))
    params, state = scan(gx.adam(0.01), tree(0), at(grads, slice(2)))
    extras = gx.clip_by_global_norm(1e9), gx.gradient_noise(0.0, key=0)
    tx = gx.chain(*extras, gx.adamw(optax.constant_schedule(0.01), weight_decay=0.0))
    if library == "flax":
        state = serialization.from_bytes(tx.init(params), serialization.to_bytes(state))
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "state", state)
        state = ocp.StandardCheckpointer().restore(tmp_path / "state", tx.init(params))
    assert_close(
        step(tx, params, state, at(grads, 2))[0], scan(optax.adam(0.01), tree(0), grads)[0]
    )


@pytest.mark.parametrize(
    "tx", [gx.adam(), gx.accumulate(gx.sgd(0.1), 2), gx.compress(gx.adam(), 8)], ids=repr
)
def test_slots_restored_in_the_wrong_shape_are_refused(tx):
    saved = serialization.to_bytes(tx.init({"w": jnp.ones((256, 1))}))
    params = {"w": jnp.ones((256, 4))}
    with pytest.raises(ValueError, match=r"'w' has shape \(256, 1\).*\(256, 4\)"):
        tx.update(params, serialization.from_bytes(tx.init(params), saved), params)


@pytest.mark.parametrize(
    "tx",
    [
        gx.freeze(gx.sgd(1.0), "b"),
        gx.groups({"*": gx.sgd(1.0)}),
        gx.skip_nonfinite(gx.accumulate(gx.sgd(1.0), 3)),
        gx.chain(optax.trace(0.5), gx.sgd(1.0)),
    ],
)
def test_a_wrappers_state_loads_after_stateless_transforms_are_put_before_it(tx):
    class AddCount(gx.Rule):
        def update(self, grad, slots, param, step):
            return grad + step.count

    params = {"a": jnp.zeros(()), "b": jnp.zeros(())}
    grads = {
        "a": jnp.array([1, np.nan, 1, 1]) if "skip" in repr(tx) else jnp.ones(4),
        "b": jnp.ones(4),
    }
    params, state = scan(tx, params, grads)
    longer = gx.chain(gx.clip_by_global_norm(1e9), AddCount(), tx)
    loaded = serialization.from_bytes(longer.init(params), serialization.to_bytes(state))
    new = scan(longer, params, {"a": jnp.zeros(3), "b": jnp.zeros(3)}, loaded)[0]
    counts = jnp.array([4.0, 5, 6])
    assert_close(new, scan(tx, params, {"a": counts, "b": counts}, state)[0])


def test_a_leaf_frozen_in_the_middle_of_a_window_does_not_move():
    ones, tx = {"a": 1.0, "b": 1.0}, gx.accumulate(gx.sgd(1.0), 2)
    state = tx.update(ones, tx.init(ones), ones)[1]
    assert gx.freeze(tx, "b").update(ones, state, ones)[0] == {"a": -1, "b": 0}
