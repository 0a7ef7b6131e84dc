"""After a vocabulary grows, old rows continue and new ones take no larger steps than fresh ones."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P

import gradxform as gx
from tests.support import assert_close, assert_same, at, scan

pytestmark = pytest.mark.slow

OLD, NEW, WIDTH, STEPS = 5000, 5100, 8, 200


def model(seed, steps=()):
    def normal(*shape):
        return rng.standard_normal(steps + shape, np.float32)

    rng = np.random.default_rng(seed)
    head = {"kernel": normal(WIDTH, NEW), "bias": normal(NEW)}
    return {"embed": {"embedding": normal(NEW, WIDTH)}, "head": head}


def tokens(tree, part):
    def take(x):
        return x[..., part, :] if x.shape[-1] == WIDTH else x[..., part]

    return jax.tree.map(take, tree)


PARAMS, NOISE = model(0), model(1, (STEPS,))
STEADY = jax.tree.map(lambda x: np.stack([x] * 20), model(2))  # Steady gradients make long steps.
BEFORE, AFTER = slice(OLD), slice(OLD, None)


def grow(old, new):
    """The old run's end, and the grown parameters with their converted state."""
    params, saved = scan(old, tokens(PARAMS, BEFORE), tokens(NOISE, BEFORE))
    grown = jax.tree.map(
        lambda a, b: np.concatenate([a, b], a.shape.index(OLD)), params, tokens(PARAMS, AFTER)
    )
    return (params, saved), (grown, gx.convert(saved, new, grown))


def longest_steps(tx, params, state):
    """For each entry, the longest of its next steps."""

    def body(state, grads):
        return tx.update(grads, state, params)[::-1]

    return jax.tree.map(lambda x: abs(x).max(0), jax.lax.scan(body, state, STEADY)[1])


CENTERED = gx.rmsprop(0.01, centered=True, momentum=0.5)
ELEMENTWISE = {
    "adamw": (gx.adamw(0.01),) * 2,
    "from_optax": (optax.adam(0.01), gx.adam(0.01)),
    "in_optax": (optax.adam(0.01),) * 2,
    "centered": (CENTERED,) * 2,
    "adagrad": (gx.adagrad(0.01),) * 2,
    "adadelta": (gx.adadelta(),) * 2,
    "wrappers": (gx.average(gx.accumulate(gx.adam(0.01), 1), 0.9),) * 2,
    "schedule_free": (gx.schedule_free(gx.adamw(0.01, b1=0.0)),) * 2,
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_old_rows_continue_exactly_and_new_ones_step_no_further_than_fresh_ones(name):
    old, new = ELEMENTWISE[name]
    (params, saved), (grown, state) = grow(old, new)
    expected = scan(old, params, tokens(STEADY, BEFORE), saved)[0]
    assert_close(tokens(scan(new, grown, STEADY, state)[0], BEFORE), expected)

    ours, fresh = (tokens(longest_steps(new, grown, x), AFTER) for x in (state, new.init(grown)))
    for a, b in zip(*map(jax.tree.leaves, (ours, fresh)), strict=True):
        assert 0.02 * b.max() < a.max() <= 1.001 * b.max()


@pytest.mark.parametrize(
    "tx",
    [
        gx.adafactor(0.01, min_dim_size_to_factor=WIDTH),
        gx.compress(gx.adam(0.01), 8),
        gx.auto(1000, pretrained=False),
    ],
    ids=["adafactor", "8bit", "auto"],
)
def test_slots_that_rows_share_grow_too(tx):
    (params, saved), (grown, state) = grow(tx, tx)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, tx.init(grown))
    grads = at(NOISE, 0)
    steps = tx.update(grads, state, grown)[0]
    unbroken = tx.update(tokens(grads, BEFORE), saved, params)[0]
    for new, old, expected in zip(
        *map(jax.tree.leaves, (tokens(steps, AFTER), tokens(steps, BEFORE), unbroken)), strict=True
    ):
        assert np.linalg.norm(old - expected) < 0.1 * np.linalg.norm(expected)
        assert 0 < np.mean(new**2) < 1.1 * np.mean(old**2)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_table_grows(axis_type):
    tx, mesh = gx.adam(), jax.make_mesh((4,), ("model",), (axis_type,))
    old, new = (jax.device_put(jnp.ones((n, 4)), NamedSharding(mesh, P("model"))) for n in (8, 12))
    with jax.set_mesh(mesh):
        saved = tx.update(old, tx.init(old))[1]
        state = gx.convert(saved, tx, new)
    assert state.mu.sharding.is_equivalent_to(new.sharding, 2)
    assert_same(np.asarray(state.mu), np.pad(saved.mu, [(0, 4), (0, 0)]))


@pytest.mark.parametrize("shape", [(16, 31), (20, 32), (20, 40), (16, 32, 1)])
def test_other_changes_of_shape_are_refused(shape):
    saved = gx.adam().init({"dense": {"kernel": jnp.ones((16, 32))}})
    with pytest.raises(ValueError, match=r"has shape \(16, 32\)"):
        gx.convert(saved, gx.adam(), {"dense": {"kernel": jnp.ones(shape)}})
