"""A saved state is read whatever its containers, its boxes and its leaves' names."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen

import gradxform as gx
from tests.conversion.support import ADAM, PARAMS, saved_by, untyped
from tests.support import assert_close, assert_same, import_nnx

pytestmark = pytest.mark.slow


def test_orbax_returns_a_tree_that_converts_though_leaves_are_named_like_fields(tmp_path):
    params = {"weight": jnp.ones(3), "mu": [jnp.ones(2)], "layer": {"value": jnp.ones(4)}}
    old = gx.skip_nonfinite(gx.accumulate(gx.groups({"mu*": gx.lion(0.1), "*": gx.adam()}), 2))
    saved = old.init(params)
    for _ in range(3):
        saved = old.update(params, saved, params)[1]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved)
        checkpointer.wait_until_finished()
        assert_same(gx.convert(checkpointer.restore(tmp_path / "state"), old, params), saved)


def test_linens_boxes_may_be_on_either_side():
    boxed = jax.tree.map(lambda x: linen.Partitioned(x, (None,) * x.ndim), PARAMS)
    tx = gx.compress(gx.adam(), 8)
    state = gx.convert(saved_by(ADAM), tx, boxed)
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(boxed))
    assert_same(gx.convert(untyped(state), tx, PARAMS), gx.convert(saved_by(ADAM), tx, PARAMS))


def test_the_state_of_an_nnx_optimizer_converts():
    nnx = import_nnx()
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    params = nnx.state(model, nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, params))
    state = gx.convert(nnx.state(optimizer)["opt_state"], gx.adam(), params)
    assert state.count == 1
    assert_close(jax.tree.leaves(state.mu), [np.full(3, 0.1), np.full((2, 3), 0.1)])


def test_groups_named_like_a_states_fields_carry_over():
    params = {"kernel": jnp.ones(3), "logit_scale": jnp.ones(2), "figures": jnp.ones(2)}
    tx = gx.groups({"*_scale": gx.adam(), "figures": gx.adam(), "*": gx.adam()})
    saved = tx.update(params, tx.init(params))[1]
    for form in saved, untyped(saved):
        assert_same(gx.convert(form, tx, params), saved)


@pytest.mark.parametrize(
    ("tx", "more"),
    [(optax.contrib.prodigy(), {}), (optax.MultiSteps(optax.sgd(0.1), 2), {"ids": jnp.arange(3)})],
    ids=["names_like_pytorchs", "integer_leaf"],
)
def test_any_state_of_optaxs_converts_to_itself(tx, more):
    params = PARAMS | more
    saved = jax.tree.map(lambda x: x + 1, tx.init(params))
    for form in saved, untyped(saved):
        assert_same(gx.convert(form, tx, params), saved)
