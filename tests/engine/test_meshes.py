"""More than one device, on simulated CPUs and across two real processes."""

import functools
import json
import socket

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import gradxform as gx
from tests.programs import distributed
from tests.support import (
    EVERYTHING,
    assert_close,
    assert_same,
    at,
    finish,
    start_python,
    step,
    tree,
)

pytestmark = pytest.mark.slow

PARAMS, GRADS = tree(0), tree(1, steps=(2,))
SPECS = {"dense": {"kernel": P("x", "y"), "bias": P("y")}}
RECIPE = gx.chain(gx.clip_by_global_norm(1.0), gx.gradient_noise(0.1, key=0), gx.adamw(0.01))
CASES = {name: (make(0.01), np.float32) for name, make in EVERYTHING.items()} | {
    "frozen group": (gx.freeze(EVERYTHING["groups"](0.01), "*/bias"), np.float32),
    "noise before a wrapper": (
        gx.chain(EVERYTHING["noise"](0.01), gx.accumulate(RECIPE, 2)),
        np.float32,
    ),
    "everything": (gx.skip_nonfinite(gx.accumulate(gx.compress(RECIPE, 8), 2)), jnp.bfloat16),
}


def two_steps(run, params, state, place=lambda grads: grads):
    for index in range(2):
        params, state = run(params, state, place(at(GRADS, index)))
    return params, state


@functools.cache
def on_one_device(tx, dtype=np.float32):
    params = tree(0, dtype)
    return two_steps(jax.jit(functools.partial(step, tx)), params, tx.init(params))[0]


def assert_sharded_like_parameters(state, shardings):
    by_rank = {2: shardings["dense"]["kernel"], 1: shardings["dense"]["bias"]}
    for leaf in jax.tree.leaves(state):
        if leaf.shape == (1, 32):  # an 8-bit slot's scale for each column
            assert leaf.sharding.shard_shape(leaf.shape) == (1, 16)
        elif leaf.shape == (16,):  # Adafactor's mean square for each row
            assert leaf.sharding.shard_shape(leaf.shape) == (8,)
        elif leaf.ndim in by_rank:
            assert leaf.sharding.is_equivalent_to(by_rank[leaf.ndim], leaf.ndim)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("name", CASES)
def test_on_a_mesh(name, kind):
    (tx, dtype), mesh = CASES[name], jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2)
    expected = on_one_device(tx, dtype)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), SPECS)
    place = functools.partial(jax.device_put, device=shardings)
    params = place(tree(0, dtype))
    chex.clear_trace_counter()
    run = jax.jit(chex.assert_max_traces(lambda *args: step(tx, *args), n=1))
    for init in (tx.init, jax.jit(tx.init)):
        first = init(params)
        new, state = two_steps(run, params, first, place)
        if name != "mixed_chain":  # optax's own `init` forgets an automatic sharding
            assert_sharded_like_parameters((first, state), shardings)
        assert_close(*jax.tree.map(np.float32, (new, expected)), atol=1e-5)
    program = run.lower(params, state, place(at(GRADS, 0))).compile().as_text()
    assert name in ("muon", "soap") or "all-gather" not in program


@pytest.mark.parametrize("name", ["everything", "muon"])
def test_eager_steps_on_the_current_explicit_mesh(name):
    tx, dtype = CASES[name]
    expected = on_one_device(tx, dtype)
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2)):
        place = functools.partial(jax.device_put, device=SPECS)
        params = place(tree(0, dtype))
        new, _ = two_steps(functools.partial(step, tx), params, tx.init(params), place)
    assert_close(*jax.tree.map(np.float32, (new, expected)), atol=1e-5)


def whole_run(tx, params):
    return two_steps(functools.partial(step, tx), params, tx.init(params))[0]


@pytest.mark.parametrize("mapper", ["shard_map", "pmap"])
def test_replicas_stay_identical(mapper):
    tx, dtype = CASES["everything"]
    params = tree(0, dtype)
    if mapper == "pmap":
        replicas = jax.pmap(lambda _, p: whole_run(tx, p), in_axes=(0, None))(jnp.zeros(4), params)
    else:
        mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
        run = jax.shard_map(
            lambda p: jax.tree.map(lambda x: x[None], whole_run(tx, p)),
            mesh=mesh,
            in_specs=P(),
            out_specs=P("x"),
        )
        replicas = jax.jit(run)(params)
    for index in range(4):
        assert_same(at(replicas, index), on_one_device(tx, dtype))


def on_shards(tx, grads, dtype=np.float32):
    """One step under `shard_map`, where each device has a quarter of the kernel."""
    specs = {"dense": {"kernel": P("x"), "bias": P()}}
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))

    def run(params, grads):
        return step(tx, params, tx.init(params), grads)[0]

    sharded = jax.shard_map(run, mesh=mesh, in_specs=(specs, specs), out_specs=specs)
    return jax.jit(sharded)(tree(0, dtype), grads)


@pytest.mark.parametrize("size", [1, 1e30])
def test_a_norm_over_varying_leaves_is_global(size):
    grads = at(GRADS, 0)
    norm = np.sqrt(sum(np.sum(g**2) for g in jax.tree.leaves(grads)))
    tx = gx.accumulate(gx.chain(gx.clip_by_global_norm(1.0), gx.momentum(1.0)), 1)
    new = on_shards(tx, jax.tree.map(lambda g: size * g, grads))
    assert_close(new, jax.tree.map(lambda p, g: p - g / norm, PARAMS, grads))


def test_one_shards_nan_skips_the_step_on_all():
    grads = jax.tree.map(np.array, at(GRADS, 0))
    grads["dense"]["kernel"][0, 0] = np.nan
    assert_same(on_shards(gx.skip_nonfinite(gx.adam()), grads), PARAMS)


@pytest.mark.parametrize("name", ["noise", "muon"])
def test_what_needs_a_whole_leaf_refuses_a_varying_one(name):
    with pytest.raises(ValueError, match="varies along"):
        on_shards(CASES[name][0], at(GRADS, 0))


def test_small_shards_of_a_compressed_leaf():
    tx, mesh = gx.compress(gx.adam(0.5), 8), jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    ones = jnp.ones(512)
    state = tx.init(ones)
    specs = jax.tree.map(lambda x: P("x") if x.ndim else P(), (ones, state))
    run = jax.shard_map(tx.update, mesh=mesh, in_specs=specs, out_specs=specs)
    assert_close(np.mean(jax.jit(run)(ones, state)[0]), -0.5, rtol=0.05)


@pytest.mark.parametrize("name", ["adam", "accumulate", "8bit"])
def test_gradients_sharded_otherwise_than_their_parameters(name):
    tx, mesh = CASES[name][0], jax.make_mesh((4,), ("x",), (AxisType.Explicit,))
    params = jax.device_put(PARAMS, NamedSharding(mesh, P()))
    place = functools.partial(jax.device_put, device=NamedSharding(mesh, P("x")))
    new, _ = two_steps(jax.jit(functools.partial(step, tx)), params, tx.init(params), place)
    assert_close(new, on_one_device(tx))


def test_two_processes_match_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [start_python(distributed.__file__, address, rank) for rank in range(2)]
    try:
        expected = distributed.train(jax.devices()[:1])
        for process in processes:
            assert_close(np.array(json.loads(finish(process).splitlines()[-1])), expected)
    finally:
        for process in processes:
            process.kill()
    assert np.all(expected[:, -1] < 0.8 * expected[:, 0])
