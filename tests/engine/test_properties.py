"""Seeded properties over random trees."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import gradxform as gx
from tests.support import OPTIMIZERS, assert_close

quick = settings(max_examples=15, deadline=None, derandomize=True, database=None)
arrays = hnp.arrays(
    np.float32,
    st.sampled_from([(), (0,), (3,), (2, 1, 2)]),
    elements=st.floats(-(2.0**100), 2.0**100, width=32, allow_subnormal=False),
)
keys = st.sampled_from(["a", "b", "a/b", "value", "", "*"])
trees = st.recursive(
    arrays,
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(keys, inner),
    max_leaves=5,
)


def norm(tree):
    return np.sqrt(sum(np.sum(np.float64(x) ** 2) for x in jax.tree.leaves(tree)))


@quick
@given(trees)
def test_clipping_keeps_the_direction_and_bounds_the_norm(grads):
    tx = gx.clip_by_global_norm(2.0)
    expected = jax.tree.map(lambda g: np.float64(g) * 2 / max(2, norm(grads)), grads)
    assert_close(tx.update(grads, tx.init(grads))[0], expected)
    assert_close(gx.global_norm(grads), norm(grads), atol=0)


@quick
@given(trees, st.sampled_from(sorted(OPTIMIZERS)))
def test_a_leaf_moves_as_it_would_alone_and_never_uphill(grads, name):
    tx = OPTIMIZERS[name](0.01, **({"matrices": []} if name in ("muon", "soap") else {}))
    params = jax.tree.map(np.zeros_like, grads)
    updates, _ = tx.update(grads, tx.init(params), params)
    assert jax.tree.structure(updates) == jax.tree.structure(grads)
    for grad, update in zip(jax.tree.leaves(grads), jax.tree.leaves(updates), strict=True):
        assert_close(update, tx.update(grad, tx.init(grad), 0 * grad)[0])
        assert np.all(np.isfinite(update)) and np.all(np.float64(update) * grad <= 0)
