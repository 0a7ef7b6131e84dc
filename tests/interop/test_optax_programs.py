"""Programs that run with optax run with gradxform, and mean the same."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, step

PARAMS = {"b": np.float32([0.5, -1]), "w": np.float32([[1, -2], [3, 0.5]])}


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
