"""Statistics of the generator. Seeds are fixed; bounds are about five standard errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gradxform as gx
from tests.independence import assert_independent
from tests.support import all_updates, assert_same

N = 2**18


def noise(key=0, tree=None, count=0):
    tx, tree = gx.gradient_noise(1.0, 0.0, key=key), jnp.zeros((512, 512)) if tree is None else tree
    return tx.update(tree, tx.init(tree)._replace(count=jnp.array(count)))[0]


def test_distribution_and_tails():
    z = np.float64(noise(tree=jnp.zeros(2**24)))
    assert stats.kstest(z[: 2**21], "norm").pvalue > 1e-3
    for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs(np.prod([z] * power, axis=0).mean() - mean) < 5 * np.sqrt(variance / z.size)
    for edge in (1, 2, 3, 4, 4.5):
        expected = z.size * stats.norm.sf(edge)
        for count in (np.sum(z > edge), np.sum(z < -edge)):
            assert abs(count - expected) < 5 * np.sqrt(expected)


def test_positions_leaves_steps_and_keys_are_independent():
    z = noise()
    assert_independent(z, z)
    assert_independent(*noise(tree=[0 * z, 0 * z]))
    for other in (noise(count=1), noise(count=2**20), noise(key=1), noise(key=2**16)):
        assert_independent(z, other)
    assert_independent(noise(key=1, count=0), noise(key=0, count=1))


def test_one_element_is_white_across_steps_and_keys():
    over_steps = all_updates(gx.gradient_noise(1.0, 0.0, key=3), jnp.zeros(N))
    over_keys = jax.vmap(lambda key: noise(key, 0.0))(jnp.arange(N))
    for z in (over_steps, over_keys):
        assert stats.kstest(np.float64(z), "norm").pvalue > 1e-3
        assert_independent(z, z)


def test_the_variance_is_eta_over_t_to_the_gamma():
    variance = all_updates(gx.gradient_noise(0.3, key=0), jnp.zeros((5, N))).var(axis=1)
    np.testing.assert_allclose(variance, 0.3 / np.arange(1, 6) ** 0.55, rtol=5 * np.sqrt(2 / N))


def test_complex_noise_splits_its_variance():
    z = noise(tree=jnp.zeros(N, complex))
    np.testing.assert_allclose([z.real.var(), z.imag.var()], 0.5, rtol=5 * np.sqrt(2 / N))
    assert_independent(z.real, z.imag)


def test_a_stream_depends_only_on_the_key_the_step_and_the_path():
    x = jnp.zeros(4)
    for key in (7, jax.random.key(7), jax.random.PRNGKey(7)):
        assert_same(noise(key, {"a": x, "w": x})["w"], noise(7, {"w": x})["w"])


@pytest.mark.parametrize("shape", [(2**13, 2**20), (2**33,)])
def test_a_leaf_of_more_than_2_to_the_32_elements_does_not_repeat(shape):
    @jax.jit
    def two_runs(zero):
        z = noise(tree=jnp.broadcast_to(zero, shape))
        if z.ndim == 2:
            return z[0, :N], z[2**12, :N]
        return z[:N], jax.lax.slice(z, [2**32], [2**32 + N])

    compiled = two_runs.lower(0.0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**26
    assert_independent(*compiled(0.0))
