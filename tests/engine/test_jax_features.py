"""Optimizers under JAX's export, debugging modes and mutable arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import gradxform as gx
from tests.support import assert_close, assert_same, import_nnx, step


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
