"""Programs that run with optax run with gradxform, and mean the same."""

import dataclasses
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import gradxform as gx
from tests.support import assert_close, assert_same, import_nnx, scan, step

PARAMS = {"b": np.float32([0.5, -1]), "w": np.float32([[1, -2], [3, 0.5]])}
GRADS = jax.tree.map(
    lambda x: np.float32(np.random.default_rng(0).normal(size=(4, *x.shape))), PARAMS
)
# `optax.monitor` is another kind of thing: a stage that records measures of the updates.
NAMESAKES = sorted(set(gx.__all__) & set(dir(optax)) - {"chain", "monitor"})
DIFFERENT_DEFAULTS = {"decay", "eps", "eps_in_sqrt", "initial_accumulator_value"}


def arguments(library, name):
    return inspect.signature(getattr(library, name)).parameters


@pytest.mark.parametrize("name", NAMESAKES)
def test_a_namesake_takes_all_of_optaxs_keywords(name):
    assert arguments(optax, name).keys() <= arguments(gx, name).keys()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("adam", {"eps_root": 0.5, "eps": 0.0, "nesterov": True}),
        ("adamw", {"eps_root": 0.5, "weight_decay": 0.5, "mask": {"b": False, "w": True}}),
        ("scale_by_adam", {"eps_root": 0.5, "mu_dtype": jnp.float32}),
        ("adadelta", {"weight_decay": 0.5, "weight_decay_mask": {"b": False, "w": True}}),
        ("adadelta", {"learning_rate": None}),
        ("rmsprop", {"initial_scale": 2.0, "momentum": 0.5, "nesterov": True}),
        ("rmsprop", {"initial_scale": 2.0, "centered": True, "bias_correction": True}),
        ("rmsprop", {"initial_scale": 2.0, "centered": True, "eps_in_sqrt": False}),
        ("scale_by_rms", {"initial_scale": 2.0, "bias_correction": True}),
        ("scale_by_lion", {"mode": "smooth", "smooth_beta": 3.0}),
        ("scale_by_lion", {"mode": "refined", "b1": 0.1}),
        ("scale_by_learning_rate", {"flip_sign": False}),
        ("sgd", {"nesterov": True, "accumulator_dtype": jnp.bfloat16}),
    ],
)
def test_a_keyword_means_what_it_does_in_optax(name, settings):
    theirs = arguments(optax, name)
    shared = {key: theirs[key].default for key in DIFFERENT_DEFAULTS & theirs.keys()}
    shared |= {"learning_rate": 0.1} if "learning_rate" in theirs else {}
    ours, expected = (
        scan(getattr(library, name)(**shared | settings), PARAMS, GRADS)[0]
        for library in (gx, optax)
    )
    assert_close(ours, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "slot"),
    [
        (lambda dtype: gx.adam(mu_dtype=dtype), "mu"),
        (lambda dtype: gx.lion(0.1, b2=0.9, mu_dtype=dtype), "mu"),
        (lambda dtype: gx.sgd(0.1, 0.9, accumulator_dtype=dtype), "trace"),
    ],
)
def test_a_slot_keeps_its_dtype_and_does_not_stall(make, slot):
    ones = np.ones((100, 512), np.float32)
    state = scan(make(jnp.bfloat16), ones[0], ones)[1]
    assert jax.tree.structure(state) == jax.tree.structure(make(None).init(ones[0]))
    assert getattr(state, slot).dtype == jnp.bfloat16
    assert_close(np.float64(getattr(state, slot)).mean(), 10 if slot == "trace" else 1, rtol=2e-3)


@pytest.mark.parametrize("name", [n for n in NAMESAKES if n != "freeze"])
def test_optaxs_positional_order_holds_or_fails_by_type(name):
    def positional(library):
        return [p for p in arguments(library, name).values() if p.kind == p.POSITIONAL_OR_KEYWORD]

    ours, values = [p.name for p in positional(gx)], []
    for index, argument in enumerate(positional(optax)):
        values.append(0.1 if argument.default is argument.empty else argument.default)
        if [argument.name] != ours[index : index + 1]:
            for value in [values[-1], *[jnp.bfloat16] * ("dtype" in argument.name)]:
                with pytest.raises(TypeError):
                    getattr(gx, name)(*values[:-1], value)
            break
    else:
        assert [p.name for p in positional(optax)] == ours[: len(values)]


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("adam", "b1 b2 eps"),
        ("adamw", "b1 b2 eps weight_decay"),
        ("rmsprop", "decay eps"),
        ("adadelta", "rho eps"),
        ("lion", "b1 b2 weight_decay"),
    ],
)
def test_injected_hyperparameters_are_those_that_the_first_release_saved(name, saved):
    state = optax.inject_hyperparams(getattr(gx, name))(0.1).init(PARAMS)
    assert set(state.hyperparams) == {"learning_rate", *saved.split()}


@pytest.mark.parametrize("state", [None, optax.EmptyState()])
def test_a_piece_that_never_counts_takes_any_state(state):
    assert gx.clip_by_global_norm(1.0).update(4.0, state) == (1, state)
    assert gx.clip_by_global_norm(1.0).init(0.0)._fields == ("count",)
    for counting in gx.sgd(lambda count: 0.1), gx.gradient_noise(0.1, key=0), gx.adam():
        with pytest.raises((TypeError, ValueError), match="init"):
            counting.update(4.0, state)


@pytest.mark.parametrize("chain", [gx.chain, optax.chain])
@pytest.mark.parametrize("keyword", ["weights", "loss_scale", "ema_params"])
def test_a_neighbours_keyword(chain, keyword):
    def update(updates, state, params=None, **extras):
        return updates * extras[keyword], state

    tx = chain(optax.GradientTransformationExtraArgs(optax.identity().init, update), gx.sgd(0.5))
    assert tx.update(1.0, tx.init(0.0), **{keyword: 4.0})[0] == -2


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("is_current", [False, True])
def test_init_on_sharded_shapes(kind, is_current):
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    shape = jax.ShapeDtypeStruct((8, 2), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P("x")))
    with jax.set_mesh(mesh if is_current else None):
        mu = gx.adam().init({"w": shape}).mu["w"]
    assert (mu.dtype, mu.sharding.shard_shape(mu.shape)) == (jnp.float32, (2, 2))


@pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (gx.chain(gx.clip_by_global_norm(1.0), gx.gradient_noise(0.1, key=0)), jnp.float32),
        (gx.accumulate(gx.chain(optax.clip(1.0), gx.adam()), 1), jnp.bfloat16),
        (gx.compress(gx.adam(), 16), jnp.float32),
        (gx.compress(gx.adam(), 8), jnp.float32),
    ],
)
def test_export_with_symbolic_shapes(tx, dtype):
    run = jax.jit(lambda x: step(tx, x, tx.init(x), x)[0])
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, columns"), dtype)
    x = np.linspace(1, 2, 256 * 256).reshape(256, 256).astype(dtype)
    assert_close(np.float32(jax.export.export(run)(shape).call(x)), np.float32(run(x)))


def test_a_treedef_pickles():
    tx = gx.skip_nonfinite(gx.accumulate(gx.chain(optax.trace(0.5), gx.adam()), 2))
    structure = jax.tree.structure(jax.eval_shape(tx.init, PARAMS))
    assert pickle.loads(pickle.dumps(structure)) == structure


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    b: jax.Array
    w: jax.Array

    def __post_init__(self):
        assert self.w.shape[1:] == self.b.shape


@pytest.mark.parametrize("wrap", [gx.chain, lambda tx: gx.skip_nonfinite(gx.accumulate(tx, 1))])
@pytest.mark.parametrize("first", [gx.chain(), optax.trace(0.0)])
def test_a_dataclass_that_checks_its_shapes(wrap, first):
    tx, layer = wrap(gx.chain(first, gx.adamw(0.5, weight_decay=0.0))), Layer(**PARAMS)
    new = gx.apply_updates(layer, tx.update(layer, tx.init(layer), layer)[0])
    assert_close(vars(new), jax.tree.map(lambda x: x - np.sign(x) / 2, PARAMS), atol=1e-4)


@pytest.mark.parametrize("mask", [lambda p: jax.tree.map(lambda x: x.ndim == 2, p), "w"])
def test_a_mask_that_selects_nothing_in_one_group(mask):
    tx = gx.chain(gx.weight_decay(1.0, mask), gx.sgd(1.0))
    tx = optax.partition({"b": tx, "w": tx}, {"b": "b", "w": "w"})
    expected = {"b": -PARAMS["b"], "w": -2 * PARAMS["w"]}
    assert_close(tx.update(PARAMS, tx.init(PARAMS), PARAMS)[0], expected)


LOOPS = pytest.mark.parametrize(
    "tx",
    [
        gx.chain(gx.clip_by_global_norm(1.0), gx.adam(0.5)),
        gx.skip_nonfinite(gx.accumulate(gx.adam(0.5), 1)),
    ],
)


@LOOPS
def test_debugging_finds_no_false_nan(tx):
    x = jnp.array([0.0, 2.0])
    with jax.disable_jit(), jax.debug_nans():
        assert_close(tx.update(x, tx.init(x), x)[0], np.array([0, -0.5]), atol=1e-4)
        assert_same(tx.update(0 * x, tx.init(x), x)[0], 0 * x)


@LOOPS
def test_checkify_of_a_batch_of_optimizers(tx):
    run = jax.vmap(lambda x: tx.update(x, tx.init(x), x)[0])
    error, updates = checkify.checkify(run, checkify.float_checks)(jnp.array([[0.0, 0], [0, 2]]))
    assert error.get() is None
    assert_close(updates, np.array([[0, 0], [0, -0.5]]), atol=1e-4)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("tx", [gx.adam(0.5), gx.skip_nonfinite(optax.adam(0.5))])
def test_state_that_is_sharded_unlike_the_parameters(tx, dtype):
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))):
        params = jnp.ones((8, 2), dtype)
        state = tx.init(jax.device_put(params, jax.P("x")))
        new, after = jax.jit(lambda *args: step(tx, *args))(params, state, params)
    assert jax.tree.map(jax.typeof, (new, after)) == jax.tree.map(jax.typeof, (params, state))
    assert_close(np.float32(new), 0.5, rtol=0.01)


def test_compress_around_a_stateless_optax_stage():
    ones = jnp.ones(256)
    tx = gx.compress(gx.chain(optax.scale_by_schedule(lambda _: 2), gx.momentum(0.25)), 8)
    assert_close(tx.update(ones, tx.init(ones))[0], -0.5, rtol=0.1)
    with pytest.raises(TypeError, match="optax transformation"):
        gx.compress(gx.chain(optax.ema(0.9), gx.adam()), 8).init(ones)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
@pytest.mark.parametrize("tx", [gx.adamw(0.5, weight_decay=1.0), gx.chain(optax.sgd(1.0))])
def test_references_train(tx, transform):
    params = {"w": jax.new_ref(jnp.ones(2))}

    @transform
    def run(params, state):
        gx.apply_updates(params, tx.update({"w": jnp.ones(2)}, state, params)[0])

    run(params, tx.init(params))
    assert_close(params["w"][...], 0, atol=1e-4)


@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_nnx_variables_that_are_references_train(kind):
    nnx = import_nnx()

    def trained(tx):
        with nnx.var_defaults(**{kind: True}):
            model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
            optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        plain = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        grads = nnx.grad(lambda model: model(jnp.ones(2)).sum())(plain)
        for _ in range(2):
            optimizer.update(model, grads)
        return model.kernel[...], model.bias[...]

    assert_close(trained(gx.adamw(0.1)), trained(optax.adamw(0.1)), atol=1e-5)


def test_adafactor_takes_a_negative_offset_and_names_what_cannot_be_injected():
    grads = np.float32(np.random.default_rng(0).normal(size=(4, 6)))
    ours, theirs = (
        scan(lib.adafactor(0.1, decay_offset=-3), grads[0], grads) for lib in (gx, optax)
    )
    assert_close(ours[0], theirs[0])
    with pytest.raises(TypeError, match="static_args='min_dim_size_to_factor'"):
        optax.inject_hyperparams(gx.adafactor)(0.1).init(grads)
