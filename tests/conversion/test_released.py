"""The states that each release saved load whole, and their runs continue."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization, traverse_util

import gradxform as gx
from tests.programs.checkpoints import advance, load, recipes, start
from tests.support import (
    ROOT,
    assert_close,
    assert_same,
)

pytestmark = pytest.mark.slow

LIBRARIES = ["flax", "orbax"]
FOLDERS = FIRST, SECOND, *_ = sorted((ROOT / "tests/checkpoints").iterdir())
SAVED = [(folder, name) for folder in FOLDERS for name in recipes(folder)]
IN_FLOAT32 = {"vector_8bit": "momentum", "mu_dtype": "adam", "auto_8bit": "auto"}


def needs_convert(folder, name):
    return name.endswith("bit") if folder == FIRST else (folder, name) == (SECOND, "wide_8bit")


@functools.cache
def restored(folder, library):
    """Every run in a folder that restores straight into today's template."""
    names = [name for name in recipes(folder) if not needs_convert(folder, name)]
    return load(folder, library, {name: start(folder, name) for name in names})


untyped = functools.cache(load)


@pytest.mark.parametrize(("folder", "name"), SAVED, ids=lambda x: getattr(x, "name", x))
def test_released_state_loads_whole_and_continues(folder, name):
    tx, saved = recipes(folder)[name], untyped(folder, "flax")[name]
    params = saved["params"]
    states = [
        gx.convert(untyped(folder, library)[name]["state"], tx, params)
        for library in [*LIBRARIES, "pickle"]
    ]
    if not needs_convert(folder, name):
        states += [restored(folder, library)[name]["state"] for library in [*LIBRARIES, "pickle"]]
        assert_same(serialization.to_state_dict(states[0]), saved["state"])
    for state in states[1:]:
        assert_same(state, states[0])

    run = {"params": params, "state": states[0]}
    new = optax.tree.cast(advance(folder, name, run, range(3, 6))["params"], jnp.float32)
    if name == "bfloat16":  # the dither may change, so follow float32 from the same point
        exact = run | {"params": optax.tree.cast(params, jnp.float32)}
        expected = advance(folder, name, exact, range(3, 6))["params"]
        assert_close(new, expected, rtol=3 / 128, atol=3e-4)
        assert abs(np.mean(new["dense"]["kernel"] - expected["dense"]["kernel"])) < 5e-4
    elif name.endswith("bit") or name == "mu_dtype":
        plain = (recipes(SECOND) | recipes(folder))[IN_FLOAT32.get(name, "bfloat16")]
        before = advance(folder, name, start(folder, name, plain), range(3), plain)
        after = advance(folder, name, before, range(3, 6), plain)
        ours = flat(new) - flat(params)
        exact = flat(after["params"]) - flat(before["params"])
        bound = 0.08 if name.endswith("8bit") else 0.005
        assert np.linalg.norm(ours - exact) < bound * np.linalg.norm(exact)
    else:
        before = advance(folder, name, start(folder, name), range(3))
        if name == "paper_soap":  # Its first step was another in 0.2.0, but left the same state.
            before |= {"params": params}
        expected = advance(folder, name, before, range(3, 6))["params"]
        errors = jax.tree.map(lambda a, b: np.abs(a - b).mean(), new, expected)
        assert max(jax.tree.leaves(errors)) < 1e-5


def flat(params):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(params)])


def test_the_saved_states_hold_every_kind_of_scale():
    scales = [run["state"].get("mu_scale") for run in untyped(SECOND, "flax").values()]
    scales.append(untyped(SECOND, "flax")["vector_8bit"]["state"]["trace_scale"])
    kinds = {(x.dtype.name, min(x.ndim, 2)) for x in jax.tree.leaves(scales)}
    assert kinds == {("uint8", 2), ("float32", 2), ("float32", 0), ("uint8", 1)}


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_second_format_and_any_other_never_load_into_each_others_templates(library, tmp_path):
    runs = {(folder.name, name): untyped(folder, "pickle")[name] for folder, name in SAVED}
    second = [("2", "16bit"), ("2", "8bit")]
    states = {key: runs[key]["state"] for key in [*second, ("1", "16bit"), ("1", "8bit")]}
    states["2", "adam"] = runs["2", "adam"]["state"]

    def restore(key, template):
        if library == "flax":
            return serialization.from_bytes(template, serialization.to_bytes(states[key]))
        with ocp.StandardCheckpointer() as checkpointer:
            if not (path := tmp_path / "_".join(key)).exists():
                checkpointer.save(path, states[key])
                checkpointer.wait_until_finished()
            return checkpointer.restore(path, template)

    for saved, template in itertools.product(states, states):
        if saved == template:
            assert_same(restore(saved, states[template]), states[saved])
        elif saved in second or template in second:
            with pytest.raises(ValueError, match="do not match"):
                restore(saved, states[template])


def test_8_bit_state_has_no_slash_in_its_keys(tmp_path):
    state, fresh = restored(SECOND, "flax")["8bit"]["state"], start(SECOND, "8bit")["state"]
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False))
    checkpointer.save(tmp_path / "state", state)
    assert_same(checkpointer.restore(tmp_path / "state", item=fresh), state)
    flattened = traverse_util.flatten_dict(serialization.to_state_dict(state), sep="/")
    nested = traverse_util.unflatten_dict(flattened, sep="/")
    assert_same(serialization.from_state_dict(fresh, nested), state)
