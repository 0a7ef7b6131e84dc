"""16- and 8-bit state against optax's float32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import OPTIMIZERS, all_updates, assert_close, assert_same, scan, step, tree

both = pytest.mark.parametrize("bits", [16, 8])
NORMAL = np.random.default_rng(0).normal(size=(5000, 4, 256)).astype(np.float32)
TIME = np.arange(5000)[:, None, None]
ROW = np.arange(4)[:, None]
SCALES = {
    **{f"{size:g}": size for size in (1e-9, 1e-4, 1, 1e5)},
    "tenfold fall": np.where(TIME < 1000, 1, 0.1),
    "thousandfold fall": np.where(TIME < 1000, 1, 1e-3),
    "a fall in some rows": np.where((TIME < 500) | (ROW == 0), 1, 10.0**-ROW),
    "millionfold rise": np.where(TIME < 1000, 1e-3, 1e3),
    "thousandfold between rows": 10.0**-ROW,
    "rows asleep from the start": (ROW < 2) | (TIME >= 4000),
    "rows that fall asleep": (ROW < 2) | (TIME < 500) | (TIME >= 4500),
}


def sizes(updates):
    """The root mean square step of each row, in windows of 50 steps."""
    return np.sqrt((updates.reshape(100, 50, 4, 256) ** 2).mean(axis=(1, 3)))


@both
@pytest.mark.parametrize("case", SCALES)
def test_adams_step_follows_float32s(case, bits):
    grads = np.float32(NORMAL * SCALES[case])
    ours = all_updates(gx.compress(gx.adam(1.0), bits), grads)
    exact = all_updates(optax.adam(1.0), grads)
    assert_close(sizes(ours), sizes(exact), rtol=0.1, atol=1e-6)
    assert np.abs(ours).max() < 1.5 * np.abs(exact).max()


@both
def test_no_step_blows_up_across_any_range_in_one_leaf(bits):
    grads = np.float32(NORMAL[:500].reshape(500, -1) * np.logspace(-15, 15, 1024))
    updates = all_updates(gx.compress(gx.adam(1.0, eps=1e-30), bits), grads)
    assert np.abs(updates).max() < 2


@pytest.mark.parametrize(
    ("shape", "narrow_rows"),
    [
        ((10_007,), 0),
        ((101, 103), 103),
        ((3, 3, 1, 1201), 1201),
        ((10_000, 1), 10_000),
        ((3, 256, 300), 0),
    ],
)
def test_bytes_per_parameter(shape, narrow_rows):
    def state_bytes(bits):
        state = jax.eval_shape(gx.compress(gx.adamw(), bits).init, jnp.ones(shape))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))

    assert state_bytes(16) <= 4.001 * np.prod(shape)
    scales = 2 * narrow_rows + 8 if narrow_rows else 0.04 * np.prod(shape)
    assert state_bytes(8) <= 2 * np.prod(shape) + scales


class Yogi(gx.Rule):
    slots = {"nu": gx.Slot(nonnegative=True, initial=1.0)}

    def update(self, grad, slots, param, step):
        slots["nu"] -= 0.01 * jnp.sign(slots["nu"] - grad**2) * grad**2
        return grad / jnp.sqrt(slots["nu"])


@both
@pytest.mark.parametrize("name", [*OPTIMIZERS, "a user's rule"])
def test_every_rule_compresses(name, bits):
    tx, grads = OPTIMIZERS.get(name, lambda _: gx.chain(Yogi()))(0.1), NORMAL[:300] + 0.5
    ours, exact = (all_updates(t, grads).sum(0) for t in (gx.compress(tx, bits), tx))
    assert_close(ours.mean(), exact.mean(), rtol=0.02)
    assert np.linalg.norm(ours - exact) < 0.15 * np.linalg.norm(exact)


@both
def test_inside_and_around_the_wrappers(bits):
    def wrap(tx):
        return gx.skip_nonfinite(gx.accumulate(gx.freeze(gx.groups({"*": tx}), "*/bias"), 2))

    params, grads = tree(0), tree(1, steps=(6,))
    new, state = scan(wrap(gx.compress(gx.adam(), bits)), params, grads)
    assert_same(scan(gx.compress(wrap(gx.adam()), bits), params, grads), (new, state))
    assert_close(new, scan(wrap(optax.adam(1e-3)), params, grads)[0], atol=5e-4)

    tx = gx.skip_nonfinite(gx.compress(gx.adam(), bits))
    params, state = scan(tx, params, grads)
    new, after = step(tx, params, state, jax.tree.map(lambda p: p * np.nan, params))
    assert_same((new, after.inner), (params, state.inner))


@both
def test_a_derivative_through_the_state_is_refused(bits):
    tx, ones = gx.compress(gx.adam(), bits), jnp.ones(256)
    with pytest.raises(TypeError, match="derivative"):
        jax.grad(lambda g: tx.update(g, tx.init(ones))[0].sum())(ones)


def test_state_of_another_width_is_refused():
    ones = jnp.ones(256)
    with pytest.raises(TypeError, match=r"mu_16bit.*gx\.convert"):
        gx.compress(gx.adam(), 16).update(ones, gx.adam().init(ones))


def update_error(grads, make=gx.adam, reference=optax.adam):
    """Each element's error in the last 50 updates, and their size."""
    ours = all_updates(gx.compress(make(1.0), 8), np.float32(grads))[-50:]
    exact = all_updates(reference(1.0), np.float32(grads))[-50:]
    return ours - exact, exact


@pytest.mark.parametrize("width", [16, 256], ids=["narrow", "wide"])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)], ids=["table", "output layer"])
def test_rows_or_columns_that_span_twelve_decades(axes, width):
    sizes = np.random.default_rng(0).permutation(np.logspace(-12, 0, 300))[:, None]
    grads = np.random.default_rng(0).normal(size=(150, 300, width)) * sizes
    error, exact = (
        np.linalg.norm(x.transpose(axes), axis=(0, 2)) for x in update_error(grads.transpose(axes))
    )
    assert (error < 0.15 * exact).all()


def test_the_bias_of_such_a_layer():
    params = {"kernel": jnp.zeros((64, 300)), "bias": jnp.zeros(300)}
    grads = {
        "kernel": jnp.zeros((100, 64, 300)),
        "bias": np.float32(
            NORMAL[:100].reshape(100, -1)[:, :300] * np.logspace(-12, 0, 300)
            + np.logspace(-12, 0, 300)
        ),
    }
    ours, exact = (
        scan(t, params, grads)[0]["bias"] for t in (gx.compress(gx.adam(1.0), 8), optax.adam(1.0))
    )
    assert_close(ours, exact, rtol=0.3, atol=0)


@pytest.mark.parametrize("width", [16, 256], ids=["narrow", "wide"])
def test_one_huge_gradient_touches_only_its_row(width):
    grads = np.ones((60, 300, width))
    grads[2, 7, 3] = 1e15
    error, _ = update_error(grads)
    assert np.abs(np.delete(error, 7, axis=1).mean(axis=(0, 2))).max() < 0.1


@pytest.mark.parametrize("period", [144, 233, 377])
def test_gradients_at_a_fixed_period_do_not_resonate_with_the_dither(period):
    tx, ones = gx.compress(gx.adagrad(1.0), 8), jnp.ones((4, 256))

    def visit(state, count):  # the steps in between, with no gradient, change nothing
        return tx.update(ones, state._replace(count=count))[::-1]

    updates = jax.lax.scan(visit, tx.init(ones), period * jnp.arange(300))[1]
    ratios = -updates[-1] * np.sqrt(300)
    assert (
        abs(ratios.mean() - 1) < 0.05
        and 0.75 < np.quantile(ratios, 0.02) < np.quantile(ratios, 0.98) < 1.25
    )


def test_a_rule_with_no_bound_does_not_saturate():
    class Doubling(gx.Rule):
        slots = {"x": gx.Slot(initial=1.0)}

        def update(self, grad, slots, param, step):
            slots["x"] *= 64
            return slots["x"]

    updates = all_updates(gx.compress(Doubling(), 8), jnp.zeros((10, 4, 256)))
    assert_close(updates[:, 0, 0], 64.0 ** np.arange(1, 11))
