"""Saving and resuming, through Orbax and `flax.serialization`."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import gradxform as gx
from tests.programs import checkpoints
from tests.programs.checkpoints import advance, load, recipes, start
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

LIBRARIES = ["flax", "orbax"]
FOLDERS = sorted((ROOT / "tests/checkpoints").iterdir())


def test_a_killed_run_resumes_bit_for_bit_in_another_process(tmp_path):
    finish(start_python(checkpoints.__file__, FOLDERS[-1], tmp_path), -signal.SIGKILL)
    txs = recipes(FOLDERS[-1])
    for library in LIBRARIES:
        for name, run in load(tmp_path, library, txs).items():
            tx = txs[name]
            assert_same(advance(tx, run, range(3, 6)), advance(tx, start(name, tx), range(6)))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)
def test_released_state_loads_whole_and_continues(folder):
    saved = serialization.msgpack_restore((folder / "flax.msgpack").read_bytes())
    txs = {name: tx for name, tx in recipes(folder).items() if not name.endswith("bit")}
    for library in LIBRARIES:
        runs = load(folder, library, txs)
        assert_same(serialization.to_state_dict(runs), {name: saved[name] for name in txs})
        for name, run in runs.items():
            tx = recipes(folder)[name]
            new = jax.tree.map(np.float32, advance(tx, run, range(3, 6))["params"])
            if name == "bfloat16":  # the dither may change, so follow float32 from the same point
                exact = run | {"params": optax.tree.cast(run["params"], jnp.float32)}
                expected = advance(tx, exact, range(3, 6))["params"]
                assert_close(new, expected, rtol=3 / 128, atol=3e-4)
                assert abs(np.mean(new["dense"]["kernel"] - expected["dense"]["kernel"])) < 5e-4
            else:
                expected = advance(tx, start(name, tx), range(6))["params"]
                errors = jax.tree.map(lambda a, b: np.abs(a - b).mean(), new, expected)
                assert max(jax.tree.leaves(errors)) < 1e-5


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
