"""`shard_state` and `offload` move the state, and change nothing else."""

import functools
import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen
from flax.training.train_state import TrainState
from jax import P
from jax.sharding import AxisType, NamedSharding

import gradxform as gx
from benchmarks.trees import random_tree
from tests.support import assert_close, import_nnx, scan, step

pytestmark = pytest.mark.slow

# Three matrices of one shape make a stack that no mesh here divides. Nothing divides `odd`.
SHAPES = {"up": (16, 32), "gate": (16, 32), "down": (16, 32), "bias": (32,), "odd": (5,)}
TENSOR_PARALLEL = {"up": P(None, "model"), "gate": P(None, "model"), "down": P("model")}
CLIPPED = gx.chain(gx.clip_by_global_norm(0.1), gx.adamw(0.01))
CASES = {
    "8bit": gx.skip_nonfinite(gx.accumulate(gx.compress(CLIPPED, 8), 2)),
    "adafactor": gx.average(gx.adafactor(0.01, min_dim_size_to_factor=16), 0.9),
    "muon": gx.muon(0.01),
    "soap": gx.soap(0.01),
    "optax": gx.skip_nonfinite(optax.adamw(0.01)),
}
MESHES = {
    "auto": ((4,), AxisType.Auto),
    "explicit": ((4,), AxisType.Explicit),
    "auto-2d": ((2, 2), AxisType.Auto),
    "explicit-2d": ((2, 2), AxisType.Explicit),
}


def mesh_of(sizes, kind=AxisType.Auto):
    return jax.make_mesh(sizes, ("data", "model")[: len(sizes)], (kind,) * len(sizes))


def arrays(seed, name, mesh=None):
    """Parameters or gradients, replicated along "data"."""
    tree = random_tree(SHAPES, seed, jnp.bfloat16 if name == "8bit" else jnp.float32)
    if mesh is None:
        return tree
    specs = TENSOR_PARALLEL if "model" in mesh.shape else {}
    return {k: jax.device_put(x, NamedSharding(mesh, specs.get(k, P()))) for k, x in tree.items()}


def train(run, params, state, name, mesh=None, seeds=(1, 2)):
    for seed in seeds:
        params, state = jax.block_until_ready(run(params, state, arrays(seed, name, mesh)))
    return params, state


@functools.cache
def plain_step(name):
    return jax.jit(functools.partial(step, CASES[name]))


def assert_as_on_one_device(params, name, seeds=(1, 2)):
    first = arrays(0, name)
    expected, _ = train(plain_step(name), first, CASES[name].init(first), name, seeds=seeds)
    assert_close(*jax.tree.map(np.float32, (params, expected)), atol=1e-5)


def shares(state):
    """The number of distinct pieces of each slot, by its path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): x.size
        // math.prod(x.sharding.shard_shape(x.shape))
        for path, x in jax.tree.leaves_with_path(state)
        if x.ndim
    }


def assert_split(state, mesh):
    for path, count in shares(state).items():
        if path.endswith("odd"):
            assert count == 1
        elif path.split("/")[-2] in ("mu", "nu", "trace", "mean", "average", "rotated_mu"):
            assert count >= (mesh.shape["data"] if path.endswith("bias") else mesh.size), path
        elif "_scale/" not in path:  # a row's scale is whole where the row is split
            assert count >= mesh.shape["data"], path


def memories(state):
    return {x.sharding.memory_kind for x in jax.tree.leaves(state) if x.ndim}


def assert_same_places(actual, expected):
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim), (path, a.sharding, b.sharding)


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        *((name, "explicit-2d") for name in CASES),
        *((name, "auto-2d") for name in ("8bit", "adafactor", "muon")),
        *((name, "auto") for name in ("soap", "optax")),
        ("muon", "explicit"),
        ("soap", "explicit"),
    ],
)
def test_sharded_state(name, mesh):
    tx, mesh = gx.shard_state(CASES[name], "data"), mesh_of(*MESHES[mesh])
    params = arrays(0, name, mesh)
    chex.clear_trace_counter()
    run = jax.jit(chex.assert_max_traces(lambda *args: step(tx, *args), n=1))
    for init in tx.init, jax.jit(tx.init):
        first = init(params)
        new, state = train(run, params, first, name, mesh)
        assert_as_on_one_device(new, name)
        assert_split(first, mesh)
        assert_same_places((new, state), (params, first))


@pytest.mark.parametrize(
    ("name", "mesh"), [("8bit", None), ("soap", None), ("optax", "auto"), ("adafactor", "explicit")]
)
def test_offloaded_state(name, mesh):
    mesh = mesh and mesh_of(*MESHES[mesh])
    tx = gx.offload(gx.shard_state(CASES[name], "data") if mesh else CASES[name])
    params = arrays(0, name, mesh)
    chex.clear_trace_counter()
    run = jax.jit(chex.assert_max_traces(lambda *args: step(tx, *args), n=1))
    for init in tx.init, jax.jit(tx.init):
        first = init(params)
        new, state = train(run, params, first, name, mesh)
        assert_as_on_one_device(new, name)
        assert_same_places((new, state), (params, first))
        assert memories(first.inner.inner if name == "8bit" else first) == {"pinned_host"}
        if mesh:
            assert_split(first, mesh)


def test_eager_steps_and_the_weights_to_evaluate():
    name, mesh = "adafactor", mesh_of((4,))
    tx, params = gx.shard_state(gx.offload(CASES[name]), "data"), arrays(0, name, mesh)
    new, state = train(functools.partial(step, tx), params, tx.init(params), name, mesh, [1])
    assert_as_on_one_device(new, name, [1])
    assert_split(state, mesh)
    assert memories(state) == {"pinned_host"}
    assert_close(gx.eval_params(state, new), new)  # the average of one step


@pytest.mark.parametrize(("name", "kind"), [("muon", "explicit"), ("soap", "auto")])
def test_each_replica_multiplies_its_share_of_the_matrices(name, kind):
    tx, mesh = gx.shard_state(CASES[name], "data"), mesh_of(*MESHES[kind])
    params = arrays(0, name, mesh)
    lowered = jax.jit(lambda *args: step(tx, *args)).lower(params, tx.init(params), params)
    products = re.findall(r"= f32\[([\d,]+)\]\S* dot\(", lowered.compile().as_text())
    assert {shape.count(",") for shape in products} == {1}  # one matrix each, and no batch of them


def test_a_checkpoint_of_four_devices_resumes_on_two_and_on_one(tmp_path):
    name = "8bit"

    def start(devices):
        mesh = mesh_of((devices,)) if devices > 1 else None
        tx = gx.shard_state(CASES[name], "data") if mesh else CASES[name]
        params = arrays(0, name, mesh)
        run = jax.jit(lambda *args: step(tx, *args)) if mesh else plain_step(name)
        return (params, tx.init(params)), functools.partial(train, run, name=name, mesh=mesh)

    first, advance = start(4)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", advance(*first, seeds=[1, 2, 3]))
        checkpointer.wait_until_finished()
        for devices in 2, 1:
            template, advance = start(devices)
            params, state = advance(*checkpointer.restore(tmp_path / "saved", template), seeds=[4])
            assert_as_on_one_device(params, name, [1, 2, 3, 4])
            assert max(shares(state).values()) == devices


def test_an_unknown_axis_is_an_error_that_lists_the_meshs():
    with pytest.raises(ValueError, match=r"'replica'.*\['data', 'model'\]"):
        gx.shard_state(gx.adam(), "replica").init(arrays(0, "muon", mesh_of((2, 2))))


X = np.float32(np.random.default_rng(0).normal(size=(8, 16)))
# Slots of the parameter's shape, scales, factored slots and square ones.
IN_FLAX = {
    "8bit": gx.compress(CLIPPED, 8),
    "adafactor": gx.adafactor(0.01, min_dim_size_to_factor=16),
    "soap": gx.soap(0.01, matrices="*kernel"),
    "optax": optax.adamw(0.01),
}


@pytest.mark.parametrize(
    ("name", "boxed"), [*((name, True) for name in IN_FLAX), ("8bit", False)], ids=str
)
def test_linen(name, boxed):
    init, mesh = linen.initializers.lecun_normal(), mesh_of((2, 2))
    init = linen.with_partitioning(init, ("model", None)) if boxed else init
    params = linen.Dense(32, kernel_init=init).init(jax.random.key(0), X)

    def create(tx):
        return TrainState.create(apply_fn=None, params=params, tx=tx)

    @jax.jit
    def run(state):
        return state.apply_gradients(grads=state.params)

    expected = run(create(IN_FLAX[name]))
    make = functools.partial(create, gx.shard_state(IN_FLAX[name], "data"))
    with jax.set_mesh(mesh):
        shardings = linen.get_sharding(jax.eval_shape(make), mesh) if boxed else None
        state = run(jax.jit(make, out_shardings=shardings)())
    assert_close(state.params, expected.params, atol=1e-5)
    assert_kernel_is_split(state.opt_state, 4 if boxed and name in ("8bit", "optax") else 2)


@pytest.mark.parametrize("name", IN_FLAX)
def test_nnx(name):
    nnx = import_nnx()

    @nnx.jit
    def run(model, optimizer):
        optimizer.update(model, nnx.state(model, nnx.Param))

    def trained(tx, **names):
        model = nnx.Linear(16, 32, kernel_metadata=names, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        run(model, optimizer)
        return model.kernel[...], nnx.state(optimizer)

    expected, _ = trained(IN_FLAX[name])
    with jax.set_mesh(mesh_of((2, 2))):
        kernel, state = trained(gx.shard_state(IN_FLAX[name], "data"), out_sharding=("model", None))
    assert_close(kernel, expected, atol=1e-5)
    assert kernel.sharding.shard_shape(kernel.shape) == (8, 32)
    assert_kernel_is_split(state, 4 if name in ("8bit", "optax") else 2)


def assert_kernel_is_split(state, pieces):
    counts = [n for path, n in shares(state).items() if "kernel" in path and "_scale" not in path]
    assert min(counts) >= pieces


@pytest.mark.parametrize(
    "tx",
    [
        optax.adafactor(0.01, min_dim_size_to_factor=4),
        optax.contrib.muon(0.01),
        optax.MultiSteps(optax.adam(0.01), 1),
    ],
)
def test_optaxs_transforms_take_sharded_state_on_an_explicit_mesh(tx):
    sharded, mesh = gx.shard_state(tx, "data"), mesh_of(*MESHES["explicit-2d"])
    params, grads = arrays(0, "optax", mesh), arrays(1, "optax", mesh)
    with jax.set_mesh(mesh):
        first = sharded.init(params)
        new, state = jax.jit(functools.partial(step, sharded))(params, first, grads)
    params, grads = jax.device_get((params, grads))
    assert_close(new, step(tx, params, tx.init(params), grads)[0], atol=1e-5)
    assert_same_places(state, first)


@pytest.mark.parametrize("paper", [False, True])
def test_soap_refreshes_under_set_mesh(paper):
    tx, grads = gx.soap(0.01, paper=paper, refresh_every=1), np.stack([X[:, :8], X[:, 8:]])
    expected = scan(tx, X[:, :8], grads)[0]
    with jax.set_mesh(mesh_of(*MESHES["explicit"])):
        assert_close(scan(gx.shard_state(tx, "data"), X[:, :8], grads)[0], expected, atol=1e-3)


def test_offload_inside_a_guarded_optax_chain_is_refused():
    tx, ones = gx.skip_nonfinite(optax.chain(gx.offload(gx.adam()))), jnp.ones(4)
    with pytest.raises(TypeError, match="`offload` around the whole"):
        tx.update(ones, tx.init(ones))
    tx = gx.offload(gx.skip_nonfinite(optax.chain(gx.adam(0.5))))
    assert_close(jax.jit(tx.update)(ones, tx.init(ones))[0], -0.5 * ones)
