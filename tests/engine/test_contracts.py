"""Every transform crossed with every promise."""

import collections
import pickle
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import EVERYTHING, TRANSFORMS, assert_close, assert_same, at, scan, step, tree

everything = pytest.mark.parametrize("make", EVERYTHING.values(), ids=EVERYTHING)
uncompressed = pytest.mark.parametrize("make", TRANSFORMS.values(), ids=TRANSFORMS)
PARAMS, GRADS = tree(0), tree(1, steps=(4,))


def loop(tx, run):
    carry = jax.tree.map(jnp.copy, PARAMS), tx.init(PARAMS)
    for index in range(4):
        carry = run(*carry, at(GRADS, index))
    return carry


@everything
def test_pure_and_the_same_eager_jitted_donated_and_scanned(make):
    tx = make(0.01)
    assert isinstance(tx, optax.GradientTransformationExtraArgs)

    @chex.assert_max_traces(n=1)
    def once(params, state, grads):
        return step(tx, params, state, grads)

    chex.clear_trace_counter()
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        jitted = loop(tx, jax.jit(once, donate_argnums=(0, 1)))
    eager = loop(tx, lambda *args: step(tx, *args))
    assert_same(loop(tx, lambda *args: step(tx, *args)), eager)
    assert_close(jitted[0], eager[0])
    assert_close(scan(tx, PARAMS, GRADS)[0], eager[0])
    assert jax.tree.map(jax.typeof, eager[1]) == jax.tree.map(jax.typeof, tx.init(PARAMS))
    assert not np.allclose(eager[0]["dense"]["kernel"], PARAMS["dense"]["kernel"])


@everything
def test_vmap_over_a_hyperparameter(make):
    batch = jax.jit(jax.vmap(lambda x: scan(make(x), PARAMS, GRADS)[0]))(jnp.array([0.1, 0.01]))
    tx = make(0.01)
    assert_close(at(batch, 1), loop(tx, lambda *args: step(tx, *args))[0], atol=1e-5)


@uncompressed
def test_float64_derivatives_match_finite_differences(make):
    with jax.enable_x64():
        params, grads, direction = (tree(i, np.float64, s) for i, s in enumerate([(), (2,), (2,)]))

        @jax.jit
        @jax.value_and_grad
        def loss(t):
            moved = jax.tree.map(lambda g, d: g + t * d, grads, direction)
            new, state = scan(make(0.01 + t), params, moved)
            assert {x.dtype.name for x in jax.tree.leaves((new, state)) if x.ndim} == {"float64"}
            return sum(jnp.sum(jnp.sin(x)) for x in jax.tree.leaves(new))

        assert_close(loss(0.0)[1], (loss(1e-8)[0] - loss(-1e-8)[0]) / 2e-8, rtol=1e-4)


@everything
def test_state_keeps_its_types_for_any_dtype(make):
    tx = make(0.01)
    for param, grad in [(jnp.bfloat16, np.float32), (jnp.float16,) * 2, (np.float32, jnp.bfloat16)]:
        state = jax.eval_shape(tx.init, tree(0, param))
        updates, new = jax.eval_shape(tx.update, tree(1, grad), state, tree(0, param))
        chex.assert_trees_all_equal_shapes_and_dtypes(new, state)
        chex.assert_type(jax.tree.leaves(updates), jnp.promote_types(param, grad))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_complex_parameters_turn_with_their_gradients(name):
    """Real inputs turned by a phase give the real result turned by that phase."""
    tx, phase = TRANSFORMS[name](0.01), np.complex64(0.6 + 0.8j)
    turned, _ = scan(tx, *jax.tree.map(lambda x: np.asarray(x) * phase, (PARAMS, GRADS)))
    chex.assert_type(jax.tree.leaves(turned), np.complex64)
    if name != "noise":
        real, _ = loop(tx, lambda *args: step(tx, *args))
        assert_close(turned, jax.tree.map(lambda x: np.asarray(x) * phase, real), atol=2e-5)


@everything
@pytest.mark.parametrize("empty", [{}, (), {"a": []}])
def test_empty_trees(make, empty):
    tx = make(0.01)
    assert jax.eval_shape(tx.update, empty, tx.init(empty), empty)[0] == empty


Pair = collections.namedtuple("Pair", ["key", "value"])


@everything
def test_odd_leaves_in_a_nested_tree(make):
    """Python and NumPy numbers train. Integers, functions and leaves with no gradient do not."""
    tx, float0 = make(0.01), np.zeros((), jax.dtypes.float0)
    params = [Pair({"bias": np.ones(0)}, 1.0), jnp.array(100), np.ones(2), {"f": abs, "x": 2.0}]
    grads = [Pair({"bias": np.ones(0)}, 0.5), float0, None, None]
    state = first = tx.init(params)
    for _ in range(2):
        updates, state = tx.update(grads, state, params)
        params = gx.apply_updates(params, updates)
    assert params[0].value != 1.0
    assert_same(params[1], jnp.array(100))
    assert_close(params[2], np.ones(2), 0, 0)
    assert params[3] == {"f": abs, "x": 2.0}
    for old, new in zip(jax.tree.leaves(first), jax.tree.leaves(state), strict=True):
        assert old.shape != (2,) or np.array_equal(old, new)


@pytest.mark.parametrize("name", sorted(EVERYTHING.keys() - {"mixed_chain"}))
def test_equal_settings_compare_equal_and_pickle(name):
    make = EVERYTHING[name]
    tx, state = make(0.01), make(0.01).init(PARAMS)
    assert tx == make(0.01) != make(0.02)
    assert hash(tx) == hash(make(0.01))
    assert pickle.loads(pickle.dumps(tx)) == tx
    assert_same(pickle.loads(pickle.dumps(state)), state)


@everything
def test_lowers_for_cuda_and_tpu_without_callbacks(make):
    tx, params = make(0.01), tree(0, jnp.bfloat16)
    leaves, structure = jax.tree.flatten((params, jax.eval_shape(tx.init, params), params))
    flat = jax.jit(lambda *leaves: jax.tree.leaves(step(tx, *structure.unflatten(leaves))))
    exported = jax.export.export(flat, platforms=["cuda", "tpu"])(*leaves)
    assert exported.platforms == ("cuda", "tpu")
    assert not re.search(r"custom_call @\S*callback|is_host_transfer", exported.mlir_module())


def test_a_transform_prints_as_its_settings():
    tx = gx.chain(gx.clip_by_global_norm(1.0), gx.freeze(gx.nesterov(0.1), "*/bias"))
    assert repr(tx) == (
        "chain(clip_by_global_norm(max_norm=1.0), "
        "freeze(tx=nesterov(learning_rate=0.1, momentum=0.9), pattern='*/bias', "
        "until=None, except_for=None, mask=None))"
    )
