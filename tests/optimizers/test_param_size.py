"""`scale_by_param_size`: each kind of leaf's size, and when it is read."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from tests.support import assert_close


def factors(params, state=None, tx=gx.scale_by_param_size()):  # noqa: B008
    """What a direction of ones is multiplied by, and the new state."""
    state = tx.init(params) if state is None else state
    return tx.update(jax.tree.map(jnp.ones_like, params), state, params)


@pytest.mark.parametrize(
    ("name", "shape", "value", "size"),
    [
        ("kernel", (25, 4), 0.3, 0.3),
        ("kernel", (25, 4), 0.0, 0.5 / 5),
        ("kernel", (3, 3, 4, 8), 0.0, 0.5 / 6),
        ("embed", (100, 64), 0.5, 0.5),
        ("embed", (100, 64), 0.0, 1 / 8),
        ("embed", (100, 1), 0.0, 1 / 4),
        ("scale", (8,), 1.0, 0.2**0.5),
        ("bias", (8,), 0.0, 0.1),
        ("temperature", (), 0.0, 0.1),
    ],
)
def test_the_first_size(name, shape, value, size):
    result, _ = factors({name: jnp.full(shape, value)})
    assert_close(result[name], np.full(shape, size))


def test_the_first_size_is_read_at_the_first_real_update_and_then_kept():
    tx = gx.skip_nonfinite(gx.scale_by_param_size())

    def kernel(value):
        return {"kernel": jnp.full((25, 4), value)}

    state = tx.init(kernel(7.0))
    _, state = tx.update(kernel(np.nan), state, kernel(5.0))
    for now, size in (1.0, 1.0), (9.0, 3.0), (0.25, 1.0):
        result, state = factors(kernel(now), state, tx)
        assert_close(result, kernel(size))


def test_each_layer_of_a_stack_and_each_row_of_a_table_has_its_own_size():
    sizes = jnp.array([0.5, 2.0, 8.0])
    params = {
        "layers": {"kernel": sizes[:, None, None] * jnp.ones((3, 16, 16))},
        "embed": jnp.arange(1.0, 6.0)[:, None] * jnp.ones((5, 16)),
    }
    assert_close(factors(params)[0], params)


def test_compress_leaves_the_first_size_exact():
    params = {"kernel": jnp.full((25, 4), 0.3217)}
    _, state = factors(params, tx=gx.compress(gx.scale_by_param_size(), 8))
    assert_close(state.first_size["kernel"], 0.3217)


@pytest.mark.parametrize(("name", "sizes"), [("embed", [4.0, 1.0]), ("users", [1.0, 0.5])])
def test_rows_are_sized_one_by_one(name, sizes):
    """A leaf that is not known as a table saves no size for a row, and starts from the floor."""
    params = {name: jnp.ones((10, 16)).at[3].set(4.0)}
    tx, rows = gx.scale_by_param_size(), gx.Rows(jnp.array([3, 5]), jnp.ones((2, 16)))
    updates, _ = tx.update({name: rows}, tx.init(params), params)
    moved = gx.apply_updates(params, updates)[name] - params[name]
    assert_close(moved[:, 0], jnp.zeros(10).at[rows.indices].set(sizes))
