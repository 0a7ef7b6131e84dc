"""States of release 0.2.0 whose layout has changed carry over, or the error says how to go on."""

import ast
import re

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import gradxform as gx
from tests.programs.checkpoints import advance, load, recipes, start
from tests.support import ROOT, assert_close, assert_same

pytestmark = pytest.mark.slow

FOLDER = ROOT / "tests/checkpoints/2/upgrades"
LIBRARIES = ["flax", "orbax", "pickle"]


def saved_run(name, library="pickle"):
    return load(FOLDER, library)[name]


def converted(name, tx=None):
    """The saved run with its state converted, which every library's copy must agree on."""
    tx, params = tx or recipes(FOLDER)[name], saved_run(name)["params"]
    first, *others = (gx.convert(saved_run(name, x)["state"], tx, params) for x in LIBRARIES)
    assert jax.tree.map(jax.typeof, first) == jax.tree.map(jax.typeof, tx.init(params))
    assert_same(others, [first] * len(others))
    return {"params": params, "state": first}


def distance(name, run, tx=None):
    """How far the last three steps move each leaf."""
    after = advance(FOLDER, name, run, range(3, 6), tx)["params"]
    return jax.tree.leaves(jax.tree.map(np.subtract, after, run["params"]))


def unbroken(name, tx):
    return advance(FOLDER, name, start(FOLDER, name, tx), range(3), tx)


def assert_near(actual, expected, bound):
    for a, b in zip(actual, expected, strict=True):
        assert np.linalg.norm(a - b) < bound * np.linalg.norm(b)


def test_scales_that_spanned_layers_become_one_for_each_layer_with_the_same_values():
    old, new = saved_run("scanned_8bit"), converted("scanned_8bit")
    for module, leaf in ("dense", "kernel"), ("norm", "scale"):
        scales = (run["state"].nu_scale["layers"][module][leaf] for run in (old, new))
        assert tuple(map(len, scales)) == (1, 3)
    plain = gx.adam(0.01)
    before, after = (gx.convert(run["state"], plain, run["params"]) for run in (old, new))
    assert_near(jax.tree.leaves(after), jax.tree.leaves(before), 1e-4)
    exact = distance("scanned_8bit", unbroken("scanned_8bit", plain), plain)
    assert_near(distance("scanned_8bit", new), exact, 0.1)


def test_flax_and_pickle_run_on_with_the_old_scales_and_orbax_refuses_a_template():
    name, plain = "scanned_8bit", gx.adam(0.01)
    exact, template = distance(name, unbroken(name, plain), plain), {name: start(FOLDER, name)}
    for library in "flax", "pickle":
        assert_near(distance(name, load(FOLDER, library, template)[name]), exact, 0.1)
    whole = load(FOLDER, "orbax") | template
    with pytest.raises(ValueError, match="shape"):
        ocp.StandardCheckpointer().restore(FOLDER / "orbax", whole)


@pytest.mark.parametrize("name", ["adapter", "paper_adapter"])
def test_a_long_side_leaves_its_basis_with_the_same_momentum_and_variances(name):
    old, new = saved_run(name)["state"], converted(name)["state"]

    def arrays(state, side, leaf):
        fields = "rotated_mu", side, f"{side}_basis"
        return (getattr(state, field)["query"][leaf] for field in fields)

    for leaf, side in ("lora_b", "right"), ("lora_a", "left"):
        if leaf in old.left["query"]:
            (mu, (factor,), (q,)), (new_mu, (variances,), basis) = (
                arrays(state, side, leaf) for state in (old, new)
            )
            assert basis is None and np.abs(q - np.eye(66)).max() > 0.5
            assert_close(new_mu, q @ mu if side == "left" else mu @ q.T)
            assert_close(variances, np.diag(q @ factor @ q.T))
    assert_same(new.left_basis["query"]["lora_b"], old.left_basis["query"]["lora_b"])
    fresh = unbroken(name, recipes(FOLDER)[name])
    assert_near(distance(name, converted(name)), distance(name, fresh), 0.35)


@pytest.mark.parametrize("name", ["adapter", "paper_adapter"])
def test_the_old_limit_on_factors_keeps_every_array(name):
    tx = gx.soap(0.01, max_factor_size=4096, paper=name == "paper_adapter")
    assert_same(converted(name, tx), saved_run(name))


@pytest.mark.parametrize(
    ("name", "optimizer", "keyword"),
    [
        ("fused_kernel", gx.soap, "axes"),
        ("scanned_fused_kernel", gx.soap, "axes"),
        ("muon_head", gx.muon, "matrices"),
        ("soap_head", gx.soap, "matrices"),
        ("bare_array", gx.muon, "matrices"),
    ],
)
def test_the_argument_in_the_error_continues_the_run(name, optimizer, keyword):
    with pytest.raises(ValueError, match=f"pass `{keyword}=") as error:
        converted(name)
    value = ast.literal_eval(re.search(f"`{keyword}=(.*)`", str(error.value))[1])
    run = converted(name, tx := optimizer(0.01, **{keyword: value}))
    assert_same(serialization.to_state_dict(run), saved_run(name, "flax"))
    assert_near(distance(name, run, tx), distance(name, unbroken(name, tx), tx), 0.01)
