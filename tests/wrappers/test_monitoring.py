"""`monitor` changes no step, and reports each layer's figures."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import gradxform as gx
from tests.fused import models
from tests.support import assert_close, assert_same, step

PARAMS = models.weights()
GRADS = jax.grad(models.loss)(PARAMS, models.TOKENS[0])
UP = "layers/up/kernel"


def rms(x, axes=None):
    return np.sqrt(np.mean(np.float64(x) ** 2, axes))


def figures(tx, *all_grads, params=PARAMS, **keywords):
    state = tx.init(params)
    for grads in all_grads:
        _, state = jax.jit(tx.update)(grads, state, params, **keywords)
    return gx.metrics(state)["leaves"]


@pytest.mark.parametrize("tx", [gx.adam(0.1), optax.adam(0.1), gx.average(gx.sgd(0.1), 0.9)])
def test_it_changes_no_step_and_measures_each_layer(tx):
    watched = gx.monitor(tx)
    updates = tx.update(GRADS, tx.init(PARAMS), PARAMS)[0]
    assert_close(watched.update(GRADS, watched.init(PARAMS), PARAMS)[0], updates)
    found = figures(watched, GRADS, lr_scale=0.5)
    for path, axes, pick in [
        ("embed", None, lambda tree: tree["embed"]),
        (UP, (1, 2), lambda tree: tree["layers"]["up"]["kernel"]),
        ("layers/norm/scale", 1, lambda tree: tree["layers"]["norm"]["scale"]),
    ]:
        grad, param, update = (rms(pick(tree), axes) for tree in (GRADS, PARAMS, updates))
        expected = {"grad_rms": grad, "param_rms": param, "update_ratio": 0.5 * update / param}
        assert_close(found[path], expected, atol=0)
        assert found[path]["grad_rms"].shape == grad.shape


@pytest.mark.parametrize("factor", [-2.0, 2.0])
def test_lr_scale_counts_though_no_stage_is_a_learning_rate(factor):
    ones = jnp.ones(2)
    found = figures(gx.monitor(optax.scale(factor)), ones, params=ones, lr_scale=0.5)
    assert_close(found[""]["update_ratio"], 1)


def test_the_ratio_is_taken_before_rounding():
    ones = jnp.ones(64, jnp.bfloat16)
    assert_close(
        figures(gx.monitor(gx.sgd(1e-6)), ones, params=ones)[""]["update_ratio"], 1e-6, atol=0
    )


@pytest.mark.parametrize(
    "order", [(gx.monitor, gx.skip_nonfinite), (gx.skip_nonfinite, gx.monitor)]
)
def test_under_a_guard_it_shows_the_layer_that_was_not_finite(order):
    tx, bad = order[0](order[1](gx.sgd(0.1))), jax.tree.map(np.array, GRADS)
    bad["layers"]["up"]["kernel"][1, 2, 3], bad["embed"][:] = np.nan, 1e30
    before, found = figures(tx, GRADS), figures(tx, GRADS, bad)
    broken = {path: ~np.isfinite(x["grad_rms"]) for path, x in found.items()}
    assert broken.pop(UP).tolist() == [False, True, False] and not any(map(np.any, broken.values()))
    assert_close(found["embed"]["grad_rms"], 1e30)
    assert_same(found[UP]["update_ratio"], before[UP]["update_ratio"])


def test_each_group_keeps_the_ratio_of_its_own_last_real_step():
    tx = gx.monitor(gx.groups({"a": gx.accumulate(gx.sgd(1.0), 2), "b": gx.sgd(1.0)}))
    grads = [{"a": x, "b": x} for x in (1.0, 3.0, 8.0)]
    found = figures(tx, *grads, params={"a": 2.0, "b": 2.0})
    assert [found[path]["update_ratio"] for path in "ab"] == [1, 4] and found["a"]["grad_rms"] == 8


def test_monitors_in_groups_and_chains_share_one_report():
    tx = gx.groups({"a": gx.monitor(gx.sgd(1.0)), "b": gx.monitor(gx.sgd(0.5))})
    ones = {"a": 1.0, "b": 1.0}
    found = figures(optax.chain(gx.record_norm(), tx), ones, params=ones)
    assert [found[path]["update_ratio"] for path in "ab"] == [1, 0.5]


def test_frozen_idle_zeroed_and_sparse_leaves():
    params = {"frozen": 1.0, "idle": 1.0, "zero": 0.0, "table": np.arange(8.0).reshape(4, 2)}
    grads = {"frozen": 1.0, "idle": None, "zero": 0.0, "table": gx.Rows([0, 0], np.ones((2, 2)))}
    found = figures(gx.monitor(gx.freeze(gx.sgd(1.0), "frozen")), grads, params=params)
    assert "frozen" not in found and found["idle"]["grad_rms"] == found["zero"]["update_ratio"] == 0
    assert_close(list(found["table"].values()), [2, 0.5**0.5, 2 / 0.5**0.5])


@pytest.mark.parametrize(("first", "passes"), [(gx.chain(), 1), (gx.clip_by_global_norm(0.1), 2)])
def test_it_costs_a_fused_step_no_pass(first, passes):
    fusion = models.check(models.loss, gx.monitor(gx.chain(first, gx.momentum(0.1))), PARAMS)
    assert (fusion.passes, fusion.unfused) == (passes, {})


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh(kind):
    tx, stack = gx.monitor(gx.sgd(0.5)), np.arange(4.0)[:, None, None] * np.ones((4, 8, 8))
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (kind, kind))):
        params = jax.device_put(stack, jax.P("x", "y"))
        assert_close(figures(tx, params, params, params=params)[""]["grad_rms"], np.arange(4))


def test_a_leaf_in_shards_under_shard_map_has_the_figures_of_the_whole():
    tx, x = gx.monitor(gx.sgd(0.5)), np.arange(8, dtype=np.float32)
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())
    def measure(x):
        return gx.metrics(tx.update(2 * x, tx.init(x), x)[1])["leaves"][""]

    expected = {"grad_rms": 2 * rms(x), "param_rms": rms(x), "update_ratio": 1}
    assert_close(jax.jit(measure)(x), expected)


def test_orbax_saves_its_state_without_ocdbt(tmp_path):
    tx = gx.monitor(gx.sgd(0.1))
    state = step(tx, PARAMS, tx.init(PARAMS), GRADS)[1]
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False))
    checkpointer.save(tmp_path / "state", state)
    assert_same(checkpointer.restore(tmp_path / "state", item=tx.init(PARAMS)), state)


def test_it_needs_the_parameters_and_their_own_state():
    tx = gx.monitor(gx.sgd(0.1))
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(1.0, tx.init(1.0))
    with pytest.raises(ValueError, match="no figures for leaf 'b'"):
        tx.update({"b": 1.0}, tx.init({"a": 1.0}), {"b": 1.0})


def test_two_monitors_in_one_chain_are_refused():
    with pytest.raises(ValueError, match="around the whole chain"):
        gx.chain(gx.monitor(gx.clip_by_global_norm(1.0)), gx.monitor(gx.sgd(0.1)))
