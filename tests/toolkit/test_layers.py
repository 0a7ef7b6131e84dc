import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

from gradxform import layers

X = np.random.default_rng(0).normal(1, 2, (6, 5, 3)).astype(np.float32)


def test_dropout_matches_flax():
    key, rates = jax.random.key(0), [0.0, 0.3, 1.0]
    expected = [linen.Dropout(rate, deterministic=False).apply({}, X, rng=key) for rate in rates]
    found = jax.jit(jax.vmap(lambda rate: layers.dropout(key, X, rate)))(np.array(rates))
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    np.testing.assert_array_equal(layers.dropout(key, X, 0.3, training=False), X)


def test_dropping_everything_has_a_zero_gradient():
    assert not jax.jit(jax.grad(lambda x: layers.dropout(0, x, 1.0).sum()))(X).any()


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_and_its_gradient_match_flax(training):
    params, stats = {"scale": X[0, 0], "bias": X[0, 1]}, {"mean": X[0, 2], "var": X[0, 3] ** 2}

    def ours(x):
        return layers.batch_norm(x, params, stats, training=training)

    def theirs(x):
        layer = linen.BatchNorm(use_running_average=not training, momentum=0.9)
        y, new = layer.apply({"params": params, "batch_stats": stats}, x, mutable="batch_stats")
        return y, new["batch_stats"]

    def with_gradient(norm):
        return jax.jit(lambda x: (norm(x), jax.grad(lambda x: jnp.sin(norm(x)[0]).sum())(x)))(X)

    chex.assert_trees_all_close(with_gradient(ours), with_gradient(theirs), rtol=1e-4, atol=1e-5)


def test_batch_norm_does_not_overflow_in_half_precision():
    norm = jax.jit(lambda x: layers.batch_norm(x, *layers.init_batch_norm(1), training=True))
    y, stats = norm(np.float16([[0], [2000]]))
    np.testing.assert_array_equal(y, np.float16([[-1], [1]]), strict=True)
    np.testing.assert_allclose(stats["var"], 0.9 + 0.1 * 1000**2, rtol=1e-6)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="rate"):
        layers.dropout(0, X, 1.5)
    with pytest.raises(ValueError, match="two or more"):
        layers.batch_norm(X[0, :1], *layers.init_batch_norm(3), training=True)
    with pytest.raises(ValueError, match="features last"):
        layers.batch_norm(X, *layers.init_batch_norm(1), training=True)


def test_half_precision_statistics_serve_but_do_not_train():
    params, stats = jax.tree.map(jnp.bfloat16, layers.init_batch_norm(3))
    np.testing.assert_allclose(layers.batch_norm(X, params, stats, training=False)[0], X, 1e-4)
    with pytest.raises(TypeError, match="at least float32"):
        layers.batch_norm(X, params, stats, training=True)
