"""Groups, freezing, accumulation, the guard, metrics and `lr_scale`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, assert_same, at, scan, step, tree

PARAMS, GRADS = tree(0), tree(1, steps=(6,))
SCHEDULE = optax.linear_schedule(0.1, 0.0, 10)
ADAMW = {"learning_rate": SCHEDULE, "b2": 0.875, "weight_decay": 0.5}  # exact in float32
REFERENCE = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(**ADAMW))
OURS = gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(**ADAMW))
either = pytest.mark.parametrize("inner", [OURS, REFERENCE], ids=["gradxform", "optax"])


def spoil(grads, index, value=np.nan, name="kernel"):
    return {"dense": grads["dense"] | {name: grads["dense"][name].at[index, 0].set(value)}}


def kernel(tree):
    return tree["dense"]["kernel"]


@either
def test_the_first_matching_group_takes_a_leaf(inner):
    new, state = scan(gx.groups({"*/bias": gx.sgd(0.5), "*": inner}), PARAMS, GRADS)
    assert_close(kernel(new), scan(REFERENCE, kernel(PARAMS), kernel(GRADS))[0])
    bias = PARAMS["dense"]["bias"] - 0.5 * GRADS["dense"]["bias"].sum(0)
    assert_close(new["dense"]["bias"], bias)
    report = gx.metrics(state)
    assert report["step"] == report["groups"]["*"]["step"] == 6
    assert report["groups"]["*/bias"] == {"step": 6, "learning_rate": 0.5}


@pytest.mark.parametrize(
    "tx",
    [
        gx.freeze(OURS, "*/bias"),
        gx.freeze(REFERENCE, "*/bias"),
        gx.chain(gx.freeze(gx.clip_by_global_norm(1.0), "*/bias"), gx.adamw(**ADAMW)),
    ],
)
def test_a_frozen_leaf_has_no_update_slots_or_share_of_the_norm(tx):
    new, state = scan(tx, PARAMS, spoil(GRADS, 1, name="bias"))
    assert_same(new["dense"]["bias"], PARAMS["dense"]["bias"])
    assert_close(kernel(new), scan(REFERENCE, kernel(PARAMS), kernel(GRADS))[0])
    assert all(leaf.shape != (32,) for leaf in jax.tree.leaves(state))


@either
def test_accumulating_equals_large_batches(inner):
    weights = np.array([1, 9, 0, 3, 3, 2])
    shares = weights.reshape(2, 3) / weights.reshape(2, 3).sum(1, keepdims=True)
    large = jax.tree.map(
        lambda g: jnp.einsum("wm,wm...->w...", shares, g.reshape(2, 3, *g.shape[1:])), GRADS
    )
    new, state = scan(gx.accumulate(inner, 3), PARAMS, spoil(GRADS, 2), weight=weights)
    assert_close(new, scan(REFERENCE, PARAMS, large)[0])
    assert gx.metrics(state)["step"] == 2


@either
def test_a_window_of_zero_weight_changes_nothing(inner):
    tx = gx.accumulate(inner, 3)
    warm = scan(tx, PARAMS, GRADS, weight=np.ones(6))
    new, state = scan(tx, warm[0], GRADS, warm[1], weight=np.zeros(6))
    assert_same((new, state.inner), (warm[0], warm[1].inner))


def test_nested_accumulation_keeps_the_weights():
    tx = gx.accumulate(gx.accumulate(gx.sgd(1.0), 2), 2)
    assert_close(scan(tx, jnp.zeros(()), jnp.array([10.0, 0, 0, 0]), weight=np.arange(1, 5))[0], -1)


def test_a_gradient_missing_from_some_micro_batches():
    tx, params = gx.accumulate(gx.momentum(1.0, 0.5), 2), {"a": jnp.zeros(()), "b": jnp.zeros(())}
    state, path = tx.init(params), []
    for b in [4.0, None, None, None, None, 8.0]:
        params, state = step(tx, params, state, {"a": 1.0, "b": b})
        path.append(float(params["b"]))
    assert path == [0, -2, -2, -2, -2, -7]


@either
@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_nonfinite_step_changes_nothing_and_is_counted(inner, jit):
    tx = gx.skip_nonfinite(inner)
    run = jit(functools.partial(step, tx))
    warm, state = run(PARAMS, tx.init(PARAMS), at(GRADS, 0))
    for skipped, bad in enumerate([np.nan, np.inf, -np.inf], 1):
        new, after = run(warm, state, at(spoil(GRADS, 0, bad), 0))
        assert_same((new, after.inner), (warm, state.inner))
        state = after
        assert gx.metrics(state)["skipped_steps"] == skipped
    _, state = run(warm, state, jax.tree.map(lambda p: np.full_like(p, 3e38), PARAMS))
    assert (gx.metrics(state)["step"], gx.metrics(state)["skipped_steps"]) == (2, 3)


WRAPPERS = {
    "guard": gx.skip_nonfinite,
    "accumulate": lambda tx: gx.accumulate(tx, 2),
    "freeze": lambda tx: gx.freeze(tx, "*/bias"),
    "groups": lambda tx: gx.groups({"*": tx}),
}


@pytest.mark.parametrize("order", list(itertools.permutations(WRAPPERS)), ids="-".join)
def test_wrappers_nest_in_any_order(order):
    """A guard outside the accumulator loses a micro-batch, and one inside loses a window."""
    inner = OURS if order[0] in ("guard", "freeze") else REFERENCE
    tx = functools.reduce(lambda tx, name: WRAPPERS[name](tx), reversed(order), inner)
    new, state = scan(tx, PARAMS, spoil(GRADS, 2), lr_scale=np.full(6, 0.5))
    kept = [0, 1, 3, 4] if order.index("guard") < order.index("accumulate") else [0, 1, 4, 5]
    assert_close(kernel(new), two_halved_windows(np.asarray(kernel(GRADS))[kept]))
    assert_same(new["dense"]["bias"], PARAMS["dense"]["bias"])
    assert all(leaf.shape != (32,) for leaf in jax.tree.leaves(state))
    report = gx.metrics(state)
    assert (report["step"], (report | report["groups"]["*"])["skipped_steps"]) == (2, 1)


@jax.jit
def two_halved_windows(grads):
    tx = optax.chain(REFERENCE, optax.scale(0.5))
    return scan(tx, kernel(PARAMS), grads.reshape(2, 2, 16, 32).mean(1))[0]


def test_metrics_under_jit_and_through_optax():
    tx = optax.chain(
        gx.clip_by_global_norm(1.0), optax.identity(), gx.skip_nonfinite(gx.sgd(SCHEDULE))
    )
    assert gx.metrics(tx.init(PARAMS)) == {"step": 0, "learning_rate": 0, "skipped_steps": 0}
    report = jax.jit(gx.metrics)(scan(tx, PARAMS, spoil(GRADS, 3))[1])
    assert_close(report, {"step": 5, "learning_rate": 0.06, "skipped_steps": 1})


@pytest.mark.parametrize(
    "tx",
    [
        gx.sgd(1.0),
        gx.chain(gx.clip_by_global_norm(9.0), optax.sgd(1.0)),
        gx.chain(optax.clip(9.0), gx.sgd(0.5), optax.scale(2.0)),
        gx.skip_nonfinite(optax.chain(gx.clip_by_global_norm(9.0), gx.sgd(1.0))),
        optax.chain(optax.clip(9.0), gx.sgd(1.0)),
    ],
)
def test_lr_scale_applies_exactly_once(tx):
    assert tx.update(2.0, tx.init(0.0), lr_scale=0.25)[0] == -0.5


def test_lr_scale_is_reported():
    tx = gx.sgd(0.5)
    assert gx.metrics(tx.update(1.0, tx.init(0.0), lr_scale=0.5)[1])["learning_rate"] == 0.25
    tx = gx.skip_nonfinite(optax.inject_hyperparams(gx.sgd)(0.5))
    assert gx.metrics(tx.update(1.0, tx.init(0.0), lr_scale=0.5)[1])["learning_rate"] == 0.25


@pytest.mark.parametrize("first", [gx.clip_by_global_norm(1.0), gx.skip_nonfinite(optax.clip(1.0))])
@pytest.mark.parametrize("second", [optax.adam(1.0), gx.sgd(1.0)])
def test_lr_scale_is_refused_by_a_transform_that_makes_no_step(first, second):
    hidden = optax.chain(first, second)
    with pytest.raises(ValueError, match=r"gx\.chain"):
        hidden.update(1.0, hidden.init(0.0), lr_scale=0.5)


def test_the_step_of_an_accumulated_optax_optimizer_in_a_chain():
    tx = gx.chain(gx.accumulate(optax.adam(0.1), 3), optax.scale(0.5))
    assert gx.metrics(scan(tx, PARAMS, GRADS)[1]) == {"step": 2}


def test_new_numbers_do_not_recompile():
    def run(x):
        tx = gx.accumulate(gx.chain(gx.scale_by_path({"*": x}), gx.sgd(x)), 1)
        assert tx.update(1.0, tx.init(0.0), lr_scale=x, weight=x, note=lambda: 0)[0] == -(x**3)

    run(1.0)
    with jax.no_tracing():
        run(2.0)


def test_the_first_matching_pattern_scales_a_leaf_and_a_vector_scales_its_layers():
    ones = {"a": {"w": np.ones((3, 2)), "b": np.ones(3)}, "c": np.ones(3), "d": np.ones(3)}
    factors = {"a/b": 0.0, "a/*": np.array([1, 2, 4]), "c": lambda count: count + 0.5}
    tx = gx.scale_by_path(factors)
    expected = {"a": {"w": np.array([[1, 1], [2, 2], [4, 4]]), "b": 0}, "c": 0.5, "d": 1}
    assert_close(tx.update(ones, tx.init(ones))[0], expected)
    with pytest.raises(ValueError, match="first axis"):
        scan(gx.scale_by_path({"*": [1.0, 2.0]}), PARAMS, GRADS)
    with pytest.raises(ValueError, match="`factor` must be in"):
        gx.scale_by_path({"*": [1.0, -2.0]})


def test_norms_are_recorded_at_real_steps_and_change_nothing():
    inner = gx.chain(
        gx.record_norm(), gx.clip_by_global_norm(1.0), gx.sgd(0.5), gx.record_norm("update")
    )
    tx, grads = gx.skip_nonfinite(inner), np.float32([[3e30, 4e30], [np.nan, 0]])
    new, state = scan(tx, np.zeros(2), grads, lr_scale=np.full(2, 0.5))
    assert_close(new, np.array([-0.15, -0.2]))
    assert_close([gx.metrics(state)[name] for name in ("grad_norm", "update")], [5e30, 0.25])
    with pytest.raises(ValueError, match="its own `name`"):
        gx.chain(gx.record_norm(), tx)
    with pytest.raises(ValueError, match="its own `name`"):
        gx.metrics(optax.chain(gx.record_norm(), tx).init(1.0))


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("sgd", "momentum"),
        ("adam", "b1"),
        ("adam", "b2"),
        ("lion", "b2"),
        ("adadelta", "rho"),
        ("rmsprop", "decay"),
    ],
)
def test_momentum_and_decay_take_schedules(name, argument):
    settings = {"learning_rate": 0.1, argument: optax.linear_schedule(0.0, 0.9, 4)}
    settings |= {"eps_in_sqrt": True} if name == "rmsprop" else {}
    theirs = optax.inject_hyperparams(getattr(optax, name))(**settings)
    assert_close(
        scan(getattr(gx, name)(**settings), PARAMS, GRADS)[0],
        scan(theirs, PARAMS, GRADS)[0],
        atol=1e-5,
    )


@pytest.mark.parametrize("inner", [gx.sgd(0.1), gx.skip_nonfinite(gx.sgd(0.1)), optax.sgd(0.1)])
def test_the_recorded_norm_of_a_step_includes_lr_scale(inner):
    tx, grads = gx.chain(gx.record_norm(), inner, gx.record_norm("step_norm")), [3.0, 4.0]
    report = gx.metrics(tx.update(grads, tx.init(grads), grads, lr_scale=0.5)[1])
    assert_close((report["grad_norm"], report["step_norm"]), (5.0, 0.25))
