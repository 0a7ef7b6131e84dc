"""`value_and_sparse_grad` against `jax.grad`, and its cost against the size of the table."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import gradxform as gx
from tests.support import assert_close, import_nnx

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(12, 4)).astype(np.float32)
IDS = np.array([[3, 0, 3, 11], [-1, 12, -13, 40]], np.int32)  # repeated, negative, out of range
VALID = IDS % 12


def score(x):
    """A loss that gives each entry another gradient, and is finite where a lookup fills in NaN."""
    x = jnp.nan_to_num(x.astype(jnp.promote_types(x.dtype, jnp.float32)))
    return jnp.sum(jnp.sin(x + np.arange(x.size, dtype=np.float32).reshape(x.shape)))


def is_rows(x):
    return isinstance(x, gx.Rows)


def densify(params, grads):
    def dense(grad, param):
        if not is_rows(grad):
            return grad
        assert grad.values.dtype == param.dtype
        rows = gx.Rows(np.asarray(grad.indices), np.asarray(grad.values))
        return np.asarray(jnp.zeros(param.shape, param.dtype) + rows)

    return jax.tree.map(dense, grads, params, is_leaf=is_rows)


def check(loss, params, *args, pattern="*", wrap=jax.jit, tolerance=1e-5):
    value, grads = wrap(gx.value_and_sparse_grad(loss, pattern))(params, *args)
    expected = jax.jit(jax.value_and_grad(loss))(params, *args)
    assert any(map(is_rows, jax.tree.leaves(grads, is_leaf=is_rows)))
    actual = value, densify(params, grads)
    actual, expected = jax.tree.map(lambda x: np.asarray(x, np.complex128), (actual, expected))
    assert_close(actual, expected, tolerance, tolerance)
    return grads


def scanned(t, ids, wrap=lambda f: f, **options):
    def body(h, i):
        return jnp.tanh(h + t[i]), h

    return lax.scan(wrap(body), t[0], ids.ravel(), **options)[1]


def carried(t, ids):
    @jax.checkpoint
    def body(carry, i):
        t, h = carry
        return (t, jnp.tanh(h + t[i])), None

    (t, h), _ = lax.scan(jax.jit(body), (t, t[1]), ids.ravel())
    return h * t[2]


def delayed(t, ids):
    """The rows reach the loss only through two turns of the carry."""
    zero = jnp.zeros_like(t[0])
    return lax.scan(lambda c, i: ((t[i], c[0], c[1]), None), (zero,) * 3, ids.ravel())[0][2]


def branches(t, ids):
    options = [lambda i: t[i] * t[1], lambda i: jnp.ones_like(t[0]), lambda i: t[ids[0] + i].sum(0)]
    return lax.map(lambda i: lax.switch(i % 3, options, i), ids.ravel())


def through_a_ref(t, ids):
    ref = jax.new_ref(t[0])
    ref[...] += t[ids[0, 0]]
    return ref[...]


@jax.custom_vjp
def reverse_gradient(x):
    return x


reverse_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))

LOOKUPS = {
    "index": lambda t, ids: t[ids],
    "take": lambda t, ids: jnp.take(t, ids, axis=0),
    "take, clip": lambda t, ids: jnp.take(t, ids, axis=0, mode="clip"),
    "take, wrap": lambda t, ids: jnp.take(t, ids, axis=0, mode="wrap"),
    "take, fill": lambda t, ids: jnp.take(t, ids, axis=0, fill_value=2.0),
    "no wrapping": lambda t, ids: t.at[ids].get(mode="fill", wrap_negative_indices=False),
    "narrow ids": lambda t, ids: jnp.take(t, ids.astype(jnp.uint8), axis=0),
    "no ids": lambda t, ids: t[ids[:0]],
    "static": lambda t, ids: t[3] * t[-1] + t[1:8:3, 1:].sum(),
    "scalars": lambda t, ids: jnp.stack([t[i] for i in ids[1]]),
    "columns": lambda t, ids: t[ids, 1:3] + t[ids[0, 0], 2:],
    "entries": lambda t, ids: t[ids, ids[::-1] % 6],
    "along axis": lambda t, ids: jnp.take_along_axis(t, ids, axis=0),
    "windows": lambda t, ids: jax.vmap(lambda i: lax.dynamic_slice_in_dim(t, i, 3))(ids[1]),
    "vmap": lambda t, ids: jax.vmap(jax.vmap(lambda i: t[i]), 1, 2)(ids),
    "several": lambda t, ids: t[ids] * jax.jit(lambda t: jnp.array(t))(t)[ids[::-1]],
    "cast": lambda t, ids: jnp.take(t.astype(jnp.float16).astype(t.dtype), ids[0, 1:], axis=0),
    "scan": functools.partial(scanned, reverse=True, unroll=2),
    "scan of remat": functools.partial(scanned, wrap=jax.checkpoint),
    "nested scans": lambda t, ids: lax.map(functools.partial(scanned, t), ids),
    "carried": carried,
    "delayed": delayed,
    "empty scan": lambda t, ids: lax.scan(lambda _, i: (t[i], None), t[2], ids[0, :0])[0],
    "ref": through_a_ref,
    "fori_loop": lambda t, ids: lax.fori_loop(0, 3, lambda i, h: h * t[i], t[5]),
    "remat": jax.checkpoint(lambda t, ids: jnp.tanh(t[ids])),
    "cond": branches,
    "custom derivatives": lambda t, ids: reverse_gradient(jax.nn.relu(t[ids])),
    "inner gradient": lambda t, ids: jax.grad(lambda x: score(x * t[ids]))(t[ids[::-1]]),
    "stopped": lambda t, ids: t[ids] * lax.stop_gradient(t.astype(jnp.float16))[ids] * len(t),
}
HARMLESS = {
    "stopped input": lambda t, ids: t[ids] / jnp.linalg.norm(lax.stop_gradient(t)),
    "stopped result": lambda t, ids: t[ids] / lax.stop_gradient(jnp.linalg.norm(t)),
    "nearest row": lambda t, ids: t[jnp.argmax(t[ids] @ t.T, axis=-1)],
    "shape": lambda t, ids: t[ids] + jnp.ones_like(t).sum(),
    "unused carry": lambda t, ids: lax.scan(lambda c, i: (c + t.sum(), t[i]), 0.0, ids)[1],
}
DENSE = {
    "transpose": lambda t, ids: t[ids] @ t.T,
    "integer_pow": lambda t, ids: t[ids] + jnp.sum(t**2),
    "slice": lambda t, ids: t[:, 0],
    "gather": lambda t, ids: t[:, ids],
    "scan": lambda t, ids: lax.map(jnp.sin, t),
    "mul": lambda t, ids: lax.scan(lambda t, i: (2 * t, t[i]), t, ids)[1],
    "cond": lambda t, ids: lax.cond(ids[0, 0] > 0, lambda: t, lambda: jnp.ones_like(t))[ids],
    "custom_vjp_call": lambda t, ids: reverse_gradient(t)[ids],
}


def loss_of(lookup):
    return lambda params, ids: score(lookup(params["table"], ids)) * params["scale"]


def parameters(table=TABLE):
    return {"table": table, "scale": np.float32(0.5)}


def assert_flat_cost(loss, params, *args, pattern):
    """A program's scratch is far smaller than one column of a table of 10 million rows."""
    function = jax.jit(gx.value_and_sparse_grad(loss, pattern))
    memory = function.lower(params, *args).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 100_000


@pytest.mark.parametrize("name", LOOKUPS | HARMLESS)
def test_rows_add_up_to_the_dense_gradient(name):
    check(loss_of((LOOKUPS | HARMLESS)[name]), parameters(), IDS, pattern="table")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "name",
    ["take", "static", "vmap", "cast", "nested scans", "carried", "remat", "cond", "stopped"],
)
def test_nothing_has_the_size_of_the_table(name, dtype):
    params = parameters(jax.ShapeDtypeStruct((10**7, 4), dtype))
    assert_flat_cost(loss_of(LOOKUPS[name]), params, IDS, pattern="table")


@pytest.mark.parametrize("name", ["cast", "several", "stopped", "carried"])
def test_no_operation_returns_a_table_so_an_eager_call_makes_none(name):
    loss = loss_of(LOOKUPS[name])
    check(loss, parameters(), IDS, pattern="table", wrap=lambda f: f)
    jaxpr = jax.make_jaxpr(gx.value_and_sparse_grad(loss, "table"))(parameters(), IDS)
    assert TABLE.shape not in {v.aval.shape for eqn in jaxpr.eqns for v in eqn.outvars}


@pytest.mark.parametrize("operation", DENSE)
def test_a_dense_gradient_is_refused(operation):
    message = f"leaf 'table' is dense.*`{operation}` at .*test_sparse_grad.py.*out of the pattern"
    with pytest.raises(ValueError, match=message):
        gx.value_and_sparse_grad(loss_of(DENSE[operation]), "table")(parameters(), IDS)


def test_only_rows_with_a_gradient_are_listed():
    def loss(p, ids):
        taken = lax.cond(ids[0] > 0, lambda: p["a"][1], lambda: p["a"][2])
        return score(p["a"][ids] * lax.stop_gradient(p["a"][ids + 1]) + taken)

    grads = check(loss, {"a": TABLE, "unused": TABLE}, np.array([5, 7]))
    assert sorted(grads["a"].indices.tolist()) == [1, 5, 7, 12]
    assert grads["unused"].values.shape == (0, 4)


@pytest.mark.parametrize(
    "table",
    [TABLE[:, 0], TABLE.reshape(12, 2, 2), TABLE[:1], jnp.full((12, 4), 0.5)],
    ids=["vector", "three axes", "one row", "weak type"],
)
def test_other_tables(table):
    check(lambda t, ids: score(t[ids]) + score(scanned(t, ids)), table, IDS)


def test_other_dtypes():
    check(lambda t, ids: score(t[ids]), TABLE.astype(jnp.bfloat16), IDS, tolerance=1e-2)
    check(lambda t, ids: score(abs(t[ids])), TABLE + 1j * TABLE[::-1], IDS)
    with jax.enable_x64():
        ids = np.array([1, 2**32 + 2, -1])
        loss = lambda t, ids: score(jnp.take(t, ids, axis=0)) + score(scanned(t, ids))  # noqa: E731
        check(loss, TABLE.astype(np.float64), ids, tolerance=1e-12)


def test_a_fill_value_is_not_rounded_to_the_dtype_of_a_cast_table():
    def loss(t, ids):
        return jnp.take(t.astype(jnp.float32), ids, axis=0, fill_value=1e5 + 1).sum()

    check(loss, TABLE.astype(jnp.float16), np.array([1, 40]))


def test_under_vmap_each_model_gets_its_own_rows():
    loss, tables = lambda t, ids: score(scanned(t, ids)), np.stack([TABLE, -TABLE])
    _, rows = jax.jit(jax.vmap(gx.value_and_sparse_grad(loss, "*")))(tables, IDS)
    actual = jax.vmap(lambda rows: jnp.zeros_like(TABLE) + rows)(rows)
    assert_close(actual, jax.jit(jax.vmap(jax.grad(loss)))(tables, IDS))


def test_aux_may_hold_anything_and_arguments_stay_static():
    def loss(t, ids, *, mode):
        return t[ids].sum(), {"mode": mode, "norm": jnp.linalg.norm(t), "table": t}

    function = gx.value_and_sparse_grad(loss, "*", has_aux=True)
    with jax.checking_leaks():
        (value, aux), rows = function(TABLE, VALID, mode="train")
    assert aux.pop("mode") == "train"
    assert_close(value, TABLE[VALID].sum())
    assert_close(aux, {"norm": np.linalg.norm(TABLE), "table": TABLE})
    assert rows.indices.tolist() == VALID.ravel().tolist()


@pytest.mark.parametrize(
    ("loss", "pattern", "has_aux", "message"),
    [
        (lambda p: 0.0, "tabel", False, "matches no leaf.*'table'"),
        (lambda p: 0.0, "*", False, "leaf 'scale', which is not an array of floats with rows"),
        (lambda p: p["table"][0], "table", False, "scalar"),
        (lambda p: (p["scale"], 1), "table", False, "has_aux=True"),
        (lambda p: p["scale"], "table", True, "must return a pair"),
    ],
)
def test_bad_input(loss, pattern, has_aux, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gx.value_and_sparse_grad(loss, pattern, has_aux)(parameters())


class Model(nn.Module):
    rows: int = 12
    dtype: object = None
    tied: bool = False

    @nn.compact
    def __call__(self, ids):
        init = nn.with_partitioning(nn.initializers.normal(1.0), ("x", None))
        embed = nn.Embed(self.rows, 4, dtype=self.dtype, embedding_init=init)
        hidden = nn.Dense(4)(embed(ids))
        return score(embed.attend(hidden) if self.tied else hidden)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (jnp.bfloat16, 2e-2)])
def test_linen(dtype, tolerance):
    model, huge = Model(dtype=dtype), Model(10**7, dtype)
    params = jax.jit(model.init)(jax.random.key(0), VALID)
    grads = check(model.apply, params, VALID, pattern="*/embedding", tolerance=tolerance)
    box = grads["params"]["Embed_0"]["embedding"]
    assert box.names == ("x", None) and is_rows(box.value)
    shapes = jax.eval_shape(huge.init, jax.random.key(0), VALID)
    assert_flat_cost(huge.apply, shapes, VALID, pattern="*/embedding")
    with pytest.raises(ValueError, match="leaf 'params/Embed_0/embedding' is dense"):
        gx.value_and_sparse_grad(Model(dtype=dtype, tied=True).apply, "*/embedding")(params, VALID)


def test_nnx():
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Embed(12, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs))
    graph, state = nnx.split(model)
    check(lambda s, ids: score(nnx.merge(graph, s)(ids)), state, VALID, pattern="*/embedding")
    check(lambda model, ids: score(model(ids)), model, VALID, pattern="*/embedding")


def test_equinox():
    def loss(model, ids):
        return score(jax.vmap(model)(ids))

    layers = [eqx.nn.Embedding(weight=jnp.asarray(TABLE)), eqx.nn.Lambda(jax.nn.relu)]
    model = eqx.nn.Sequential([*layers, eqx.nn.Dropout(0.5, inference=True)])
    _, grads = eqx.filter_jit(gx.value_and_sparse_grad(loss, "*/weight"))(model, IDS.ravel())
    expected = eqx.filter_jit(eqx.filter_grad(loss))(model, IDS.ravel())
    assert_close(densify(eqx.filter(model, eqx.is_array), grads), expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_table_sharded_by_row(kind):
    def lookup(t, ids):
        if kind == AxisType.Auto:
            return lax.with_sharding_constraint(t, P("x"))[ids]
        return t.at[ids].get(out_sharding=P("y"))

    def loss(t, ids):
        return score(lookup(t, ids)) + score(lax.map(functools.partial(lookup, t), ids.T))

    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
    by_row = NamedSharding(mesh, P("x"))
    with jax.set_mesh(mesh):
        table, ids = jax.device_put(TABLE, by_row), jax.device_put(IDS, P("y"))
        check(loss, table, ids)
        check(loss, table, ids, wrap=lambda f: f)
        huge = jax.ShapeDtypeStruct((10**7, 4), jnp.float32, sharding=by_row)
        assert_flat_cost(loss, huge, ids, pattern="*")


@pytest.mark.parametrize("spec", [P(), P("x")], ids=["shared table", "a table each"])
def test_under_shard_map(spec):
    def loss(t, ids):
        choice = lax.cond(ids[0, 0] > 0, lambda: t[ids[0, 2]], lambda: t[ids[0, 0]])
        return score(t[ids] * t[1] * choice) + score(lax.map(lambda i: t[i], ids))

    def gradient(t, ids):
        return jnp.zeros_like(t) + gx.value_and_sparse_grad(loss, "*")(t, ids)[1]

    def total(t):
        return sum(map(loss, jnp.split(t, 2) if spec == P("x") else [t, t], jnp.split(IDS, 2)))

    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    mapped = jax.shard_map(gradient, mesh=mesh, in_specs=(spec, P("x")), out_specs=spec)
    assert_close(jax.jit(mapped)(TABLE, IDS), jax.jit(jax.grad(total))(TABLE))


def test_an_nnx_modules_own_state_advances_or_is_refused():
    nnx = import_nnx()
    rngs, ids = nnx.Rngs(0), jnp.arange(6)
    model = nnx.Sequential(nnx.Embed(40, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
    with pytest.raises(ValueError, match=r"changed 'layers/1/mean.*nnx\.split"):
        gx.value_and_sparse_grad(lambda model: model(ids).sum(), "*/embedding")(model)
    looked_up = gx.value_and_sparse_grad(nnx.remat(lambda embed: embed(ids).sum()), "embedding")
    assert_close(looked_up(model.layers[0])[1].embedding.get_value().indices, ids)
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params):
        model = nnx.merge(graph, params, rest, copy=True)
        return model(ids).sum(), nnx.state(model, nnx.Not(nnx.Param))

    (_, new), _ = gx.value_and_sparse_grad(loss, "*/embedding", has_aux=True)(params)
    nnx.update(model, new)
    assert_close(model.layers[1].mean[...], 0.01 * model.layers[0].embedding[:6].mean(0))
