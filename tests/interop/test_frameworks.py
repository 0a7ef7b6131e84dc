"""gradxform inside Flax, Equinox and optax's wrappers, against optax in the same place."""

import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState

import gradxform as gx
from tests.support import assert_close, assert_same, at, import_nnx, scan, step, tree

X = np.float32(np.random.default_rng(0).normal(size=(8, 16)))
PARAMS, GRADS = tree(0), tree(1, steps=(4,))


def ours(mask="*/kernel"):
    return gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(0.01, weight_decay=0.5, mask=mask))


def matrices(params):
    return jax.tree.map(lambda p: p.ndim == 2, params)


THEIRS = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adamw(0.01, weight_decay=0.5, mask=matrices)
)
# Each of these takes the steps of THEIRS, to within its tolerance.
EQUIVALENTS = pytest.mark.parametrize(
    ("tx", "atol"),
    [
        (ours(), 1e-6),
        (gx.skip_nonfinite(gx.accumulate(gx.groups({"*": ours()}), 1)), 1e-6),
        (gx.skip_nonfinite(THEIRS), 1e-6),
        (gx.compress(ours(), 16), 3e-4),
        (gx.compress(ours(), 8), 5e-3),
    ],
    ids=["plain", "wrapped", "wrapped optax", "16bit", "8bit"],
)


def linen_state(tx, **settings):
    model = linen.Dense(32, **settings)
    return TrainState.create(apply_fn=None, params=model.init(jax.random.key(0), X), tx=tx)


def linen_step(state):
    def loss(params):
        return jnp.sum(linen.Dense(32).apply(params, X) ** 2)

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


def train(state, step):
    return functools.reduce(lambda state, _: step(state), range(3), state)


@EQUIVALENTS
@pytest.mark.parametrize("boxed", [False, True])
def test_linen(tx, atol, boxed):
    init = linen.initializers.lecun_normal()
    init = linen.with_partitioning(init, ("rows", None)) if boxed else init
    run = jax.jit(linen_step)
    new, expected = (train(linen_state(t, kernel_init=init), run) for t in (tx, THEIRS))
    assert_close(new.params, expected.params, atol=atol)


@pytest.mark.parametrize("bits", [32, 16, 8])
def test_linen_partitions_slots_like_their_parameters(bits):
    tx = ours() if bits == 32 else gx.compress(ours(), bits)
    init = linen.with_partitioning(linen.initializers.lecun_normal(), ("rows", None))
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,))
    make = functools.partial(linen_state, tx, kernel_init=init)
    shardings = linen.get_sharding(jax.eval_shape(make), mesh)
    state = jax.jit(linen_step)(jax.jit(make, out_shardings=shardings)())
    assert state.opt_state.nu["params"]["kernel"].value.sharding.shard_shape((16, 32)) == (4, 32)


def test_equal_optimizers_compile_a_train_state_once():
    chex.clear_trace_counter()
    run = jax.jit(chex.assert_max_traces(linen_step, n=1))
    first, second = (run(linen_state(gx.skip_nonfinite(ours()))) for _ in range(2))
    assert_same(first.params, second.params)


@EQUIVALENTS
def test_nnx(tx, atol):
    nnx = import_nnx()

    @nnx.jit
    def run(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.sum(model(X) ** 2))(model))

    def trained(tx):
        model = nnx.Sequential(nnx.Linear(16, 32, rngs=nnx.Rngs(0)))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(3):
            run(model, optimizer)
        return jax.tree.leaves(nnx.state(model)), optimizer

    new, optimizer = trained(tx)
    assert_close(new, trained(THEIRS)[0], atol=atol)
    assert gx.metrics(optimizer.opt_state)["step"] == 3


def test_nnx_with_sharded_half_precision_parameters_and_8_bit_state():
    nnx = import_nnx()
    init = nnx.with_partitioning(nnx.initializers.ones, ("rows", None))
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,))):
        model = nnx.Linear(64, 64, kernel_init=init, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        tx = gx.compress(gx.freeze(gx.adam(1e-3), "bias"), 8)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        run = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m.kernel[...].sum())(m)))
        for _ in range(20):
            run(model, optimizer)
    assert_close(np.float64(model.kernel[...]).mean(), 0.98, atol=1e-3)
    assert optimizer.opt_state.mu["kernel"][...].sharding.shard_shape((64, 64)) == (16, 64)


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: gx.chain(optax.trace(0.0), tx)])
@pytest.mark.parametrize("mask", ["pattern", "module"])
def test_equinox(mask, wrap):
    mlp = eqx.nn.MLP(16, 2, 8, 1, key=jax.random.key(0))
    model = eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.25, inference=True)])
    arrays = eqx.filter(model, eqx.is_array)

    def trained(tx, see):
        @eqx.filter_jit
        def run(carry):
            model, state = carry
            grads = eqx.filter_grad(lambda model: jnp.sum(jax.vmap(model)(X) ** 2))(model)
            updates, state = tx.update(grads, state, see(model))
            return eqx.apply_updates(model, updates), state

        return train((model, tx.init(arrays)), run)[0]

    new = trained(wrap(ours("*/weight" if mask == "pattern" else matrices(arrays))), lambda m: m)
    expected = trained(THEIRS, lambda model: eqx.filter(model, eqx.is_array))
    assert_close(*(eqx.filter(m, eqx.is_array) for m in (new, expected)))
    assert type(new[1].p) is float and new[1].p == 0.25


def labels(params):
    return jax.tree.map(lambda p: str(p.ndim), params)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda adamw: optax.chain(optax.clip(0.5), adamw(0.01), optax.scale(0.5)),
        lambda adamw: optax.masked(adamw(0.01), matrices),
        lambda adamw: optax.partition({"1": adamw(0.02), "2": adamw(0.01)}, labels),
        lambda adamw: optax.MultiSteps(adamw(0.01), 2),
        lambda adamw: optax.apply_if_finite(adamw(0.01), 3),
        lambda adamw: optax.inject_hyperparams(adamw)(optax.linear_schedule(0.01, 0.0, 4)),
    ],
    ids=["chain", "masked", "partition", "MultiSteps", "apply_if_finite", "inject_hyperparams"],
)
def test_inside_optax_wrappers(wrap):
    new, state = scan(wrap(gx.adamw), PARAMS, GRADS)
    assert_close(new, scan(wrap(optax.adamw), PARAMS, GRADS)[0])
    assert gx.metrics(state)["step"] in (2, 4)


def test_inside_lookahead():
    params = optax.LookaheadParams.init_synced(PARAMS)
    new, expected = (scan(optax.lookahead(t, 2, 0.5), params, GRADS)[0] for t in (ours(), THEIRS))
    assert_close(new, expected)


def test_injected_hyperparameters_change_between_eager_steps():
    tx = optax.inject_hyperparams(gx.sgd)(1.0)
    state = optax.tree.set(tx.init(0.0), learning_rate=jnp.float32(0.25))
    assert tx.update(2.0, state)[0] == -0.5


def test_a_line_search_gets_its_function():
    def loss(x):
        return jnp.sum(x**2)

    def searched(chain, sgd):
        tx, x = chain(sgd(4.0), optax.scale_by_backtracking_linesearch(10)), jnp.ones(2)
        return step(tx, x, tx.init(x), 2 * x, value=loss(x), grad=2 * x, value_fn=loss)[0]

    for chain in (gx.chain, optax.chain):
        assert_close(searched(chain, gx.sgd), searched(optax.chain, optax.sgd))


def covered(prefix, tree):
    return jax.tree.structure(prefix).flatten_up_to(tree)


@EQUIVALENTS
def test_tree_map_params_and_tree_get(tx, atol):
    state = step(tx, PARAMS, tx.init(PARAMS), at(GRADS, 0))[1]
    marked = optax.tree_map_params(
        tx, lambda _: "slot", state, transform_non_params=lambda _: "other"
    )
    for mark, part in zip(jax.tree.leaves(marked), covered(marked, state), strict=True):
        shapes = {leaf.shape for leaf in jax.tree.leaves(part)}
        assert {mark} == {"slot" if shape in [(16, 32), (32,)] else "other" for shape in shapes}
    assert optax.tree.get(state, "count") == 1
    assert jax.tree.structure(optax.tree.get(state, "nu")) == jax.tree.structure(PARAMS)


def test_a_line_search_over_the_leaves_that_are_not_frozen():
    def loss(p):
        return (p["a"] - p["b"]) ** 2

    tx, params = gx.freeze(optax.lbfgs(), "b"), {"a": jnp.zeros(()), "b": jnp.full((), 3.0)}
    state = tx.init(params)
    for _ in range(3):
        value, grad = jax.value_and_grad(loss)(params)
        params, state = step(tx, params, state, grad, value=value, grad=grad, value_fn=loss)
    assert_close(params, {"a": 3, "b": 3})


def test_the_toolkit_leaves_an_equinox_layers_settings_alone():
    model = eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=jax.random.key(0)), eqx.nn.Dropout(0.5)])
    stopper = gx.early_stopping(1)
    for new in (
        gx.perturb(0, model, 0.3),
        stopper.update(stopper.init(model), 1.0, model).best_params,
    ):
        assert type(new[1].p) is float and new[1].p == 0.5 and new[1].inference is False
    assert_close(gx.global_norm(model), np.linalg.norm(np.append(model[0].weight, model[0].bias)))
