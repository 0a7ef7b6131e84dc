"""Sums and scalar factors of `Rows`, and how their duplicates are added."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform.numerics import rows
from tests.support import assert_close

A, B = ([2, 0, 2], [[1.0], [5.0], [1.0]]), ([-1, 1], [[4.0], [8.0]])
DENSE_A, DENSE_B = np.array([[5.0], [0], [2]]), np.array([[0.0], [8], [4]])


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: (a + b) / 2,
        lambda a, b: sum([a, b, a]),
        lambda a, b: 3 * a - b * np.float32(0.5),
        lambda a, b: jnp.float32(2) * -a,
        lambda a, b: np.ones((3, 1)) - a + b,
    ],
)
def test_arithmetic_is_that_of_the_dense_arrays(combine):
    for run in combine, jax.jit(combine):
        assert_close(jnp.zeros((3, 1)) + run(gx.Rows(*A), gx.Rows(*B)), combine(DENSE_A, DENSE_B))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda a: a * np.ones(3),
        lambda a: a * a,
        lambda a: a + 1.0,
        lambda a: a + gx.Rows([0], [[1.0, 2.0]]),
        lambda a: jax.tree.map(jnp.add, a, a),
        lambda a: optax.scale(2.0).update(a, ()),
        lambda a: jax.vmap(lambda _: jax.lax.pmean(a, "i"), axis_name="i")(np.ones(2)),
        lambda a: jax.shard_map(
            lambda a: jax.lax.pmean(a, "x"),
            mesh=jax.make_mesh((3,), ("x",), (jax.sharding.AxisType.Auto,)),
            in_specs=jax.P("x"),
            out_specs=jax.P(),
        )(a),
    ],
)
def test_errors_name_rows(misuse):
    with pytest.raises((TypeError, ValueError), match="Rows"):
        misuse(gx.Rows(*A))


def test_rows_pickle():
    assert_close(jnp.zeros((3, 1)) + pickle.loads(pickle.dumps(gx.Rows(*A))), DENSE_A)


@pytest.mark.parametrize("size", [1, 37])
def test_accelerators_add_duplicates_to_the_same_sums(accelerator_paths, size):
    rng = np.random.default_rng(0)
    indices, values = rng.integers(-8, 9, size), np.float32(rng.normal(size=(size, 2)))
    inside = (indices >= -6) & (indices < 6)
    values[~inside] = np.nan
    expected = np.zeros((7, 2))
    np.add.at(expected, indices[inside] % 6, values[inside])
    found, sums = map(np.asarray, rows.merged(indices, values, 6))
    assert sorted(found[found < 6]) == sorted(set(indices[inside] % 6))
    assert_close(sums, expected[found])
