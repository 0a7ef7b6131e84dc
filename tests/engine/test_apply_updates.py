"""`apply_updates` keeps small half-precision steps, whatever was done to them after `update`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import gradxform as gx
from tests.support import assert_same

LR, STEPS = 1e-4, 400
START = np.linspace(1.2, 1.8, 128 * 256).reshape(128, 256).astype(jnp.bfloat16)


def moved(tx, params, change=lambda x: x, grads=None):
    """How far each weight falls in `STEPS` steps of gradient 1, in units of the learning rate."""
    grads = optax.tree.ones_like(params) if grads is None else grads

    def body(_, carry):
        updates, state = tx.update(grads, carry[1], carry[0])
        return gx.apply_updates(carry[0], change(updates)), state

    new = jax.lax.fori_loop(0, STEPS, body, (params, tx.init(params)))[0]
    return jax.tree.map(lambda a, b: (np.float64(a) - np.float64(b)) / (LR * STEPS), params, new)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("factor", [0.3, 0.7])
def test_a_scaled_update_moves_each_weight_the_scaled_distance(factor, dtype):
    params = {"frozen": START.astype(dtype), "w": START.astype(dtype)}
    tx = gx.freeze(gx.sgd(LR), "frozen")
    distance = moved(tx, params, lambda updates: optax.tree.scale(factor, updates))
    assert not distance["frozen"].any()
    assert distance["w"].mean() == pytest.approx(factor, rel=0.02)
    # Independent draws give a binomial spread. A dither that repeats would give a wider one.
    spacing = float(jnp.finfo(dtype).eps)
    assert distance["w"].std() < 1.1 * np.sqrt(factor * spacing / (LR * STEPS))


def test_a_cached_jit_that_hides_the_chain():
    inner = gx.sgd(LR)
    hidden = optax.GradientTransformation(inner.init, jax.jit(inner.update))
    moved(hidden, START)
    distance = moved(optax.chain(hidden, optax.scale(0.4)), START)
    assert distance.mean() == pytest.approx(0.4, rel=0.02)


def test_optaxs_own_half_precision_steps_add_up():
    assert moved(optax.sgd(LR), START).mean() == pytest.approx(1, rel=0.02)


def test_scaled_rows():
    grads = gx.Rows(np.arange(64), np.ones((64, 256), jnp.bfloat16))
    distance = moved(gx.sgd(LR), jnp.asarray(START), lambda rows: 0.15 * (rows + rows), grads)
    assert distance[:64].mean() == pytest.approx(0.3, rel=0.03) and not distance[64:].any()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("is_wide", [False, True])
def test_a_rounded_update_is_applied_exactly(dtype, is_wide):
    rng, tx = np.random.default_rng(0), gx.sgd(1.0)
    params, grads = rng.normal(size=(2, 50_000)) * 10 ** rng.uniform(-7, 2, (2, 50_000))
    params[:3] = 0, np.inf, np.nan
    params, grads = jnp.asarray(params, dtype), jnp.asarray(grads, float if is_wide else dtype)
    updates = tx.update(grads, tx.init(params), params)[0]
    ours, theirs = (np.float32(lib.apply_updates(params, updates)) for lib in (gx, optax))
    assert_same(ours, theirs)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")], ids=["rows", "columns"])
def test_sharded_weights_stay_where_they_are(kind, spec):
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,))):
        params = jax.device_put(START[:100], spec)
        updates = jnp.full_like(params, -1e-3)
        text = jax.jit(gx.apply_updates).lower(params, updates).compile().as_text()
        new = gx.apply_updates(params, updates)
    assert not any(name in text for name in ("all-gather", "collective-permute", "all-to-all"))
    assert new.sharding.is_equivalent_to(params.sharding, 2)
    assert (np.float64(params) - np.float64(new)).mean() == pytest.approx(1e-3, rel=0.05)


def test_replicas_under_shard_map_round_alike():
    mesh, specs = jax.make_mesh((4,), ("x",), (AxisType.Auto,)), [jax.P("x"), jax.P()]
    run = jax.shard_map(gx.apply_updates, mesh=mesh, in_specs=(specs, specs), out_specs=specs)
    _, shared = jax.jit(run)([START] * 2, [np.full_like(START, -1e-3)] * 2)
    assert len({np.asarray(shard.data).tobytes() for shard in shared.addressable_shards}) == 1
