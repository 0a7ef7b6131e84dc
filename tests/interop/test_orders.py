"""Orders that would climb the loss are refused, in either library's chain, and sound ones run."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform.interop.call_stack import surroundings
from tests.support import assert_close, step

ONES = {"a": np.ones(2, np.float32), "b": np.ones((2, 2), np.float32)}
A, B = {"a": True, "b": False}, {"a": False, "b": True}


def named_chain(*txs):
    return optax.named_chain(*((str(index), tx) for index, tx in enumerate(txs)))


chains = pytest.mark.parametrize("chain", [gx.chain, optax.chain, named_chain])


def first_update(tx, **extras):
    return tx.update(ONES, tx.init(ONES), ONES, **extras)[0]


def seen_from_inside(wrap, params=ONES):
    seen = []

    def update(updates, state, params=None, **extras):
        seen.append(surroundings())
        return updates, state

    tx = wrap(optax.GradientTransformationExtraArgs(optax.identity().init, update))
    jax.eval_shape(lambda: tx.update(ONES, tx.init(params), params))
    return seen[-1]


@pytest.mark.parametrize(
    ("name", "alters", "wrap"),
    [
        ("chain", False, optax.chain),
        ("named_chain", False, named_chain),
        ("masked", False, lambda tx: optax.masked(tx, A)),
        ("partition", False, lambda tx: optax.partition({True: tx, False: tx}, A)),
        ("MultiSteps", False, lambda tx: optax.MultiSteps(tx, 2)),
        ("apply_if_finite", False, lambda tx: optax.apply_if_finite(tx, 1)),
        ("flatten", False, optax.flatten),
        ("conditionally_mask", False, lambda tx: optax.conditionally_mask(tx, lambda n: n > 0)),
        (
            "conditionally_transform",
            False,
            lambda tx: optax.conditionally_transform(tx, lambda n: n > 0),
        ),
        ("inject_hyperparams", False, lambda tx: optax.inject_hyperparams(lambda: tx)()),
        ("lookahead", True, lambda tx: optax.lookahead(tx, 2, 0.5)),
        ("schedule_free", True, lambda tx: optax.contrib.schedule_free(tx, 0.1)),
        ("mechanize", True, optax.contrib.mechanize),
        ("sam", True, lambda tx: optax.contrib.sam(tx, optax.sgd(0.1))),
    ],
)
def test_the_stack_shows_each_of_optaxs_wrappers(name, alters, wrap):
    params = optax.LookaheadParams.init_synced(ONES) if name == "lookahead" else ONES
    around = seen_from_inside(wrap, params)
    assert name in around.wrappers and bool(around.altering) == alters
    assert (around.injections is not None) == (name == "inject_hyperparams")


def test_wrappers_outside_a_gradxform_transform_do_not_count_inside_it():
    assert not seen_from_inside(lambda tx: optax.masked(gx.chain(tx), A)).wrappers


@pytest.mark.parametrize("chain", [optax.chain, named_chain])
def test_the_stack_shows_the_neighbours_in_order(chain):
    a, b, c, d = optax.trace(0.5), optax.ema(0.5), optax.scale_by_rms(), optax.scale_by_adam()
    around = seen_from_inside(lambda tx: chain(a, chain(b, tx, c), d))
    for found, expected in (around.before, (a, b)), (around.after, (c, d)):
        assert [type(n.state) for n in found] == [type(tx.init(ONES)) for tx in expected]
        assert all(callable(n.update) and n.tree.keys() == ONES.keys() for n in found)


@chains
@pytest.mark.parametrize(
    ("message", "txs"),
    [
        ("climb", (gx.adam(), gx.scale_by_learning_rate(0.5))),
        ("climb", (gx.adam(), optax.scale_by_learning_rate(0.5))),
        ("climb", (optax.sgd(1.0), gx.sgd(0.5))),
        ("climb", (optax.lamb(0.1, weight_decay=0.1), gx.sgd(0.5))),
        ("climb", (gx.sgd(0.1), gx.sgd(0.5), optax.contrib.reduce_on_plateau())),
        ("climb", (optax.masked(gx.sgd(0.1), A), optax.masked(optax.adam(0.1), lambda _: True))),
        ("grow", (gx.adam(), optax.add_decayed_weights(0.1))),
        ("grow", (gx.adam(), optax.add_decayed_weights(0.1, B))),
        ("grow", (gx.adam(), optax.add_decayed_weights(optax.linear_schedule(0.0, 0.1, 5)))),
        ("grow", (gx.adam(), optax.inject_hyperparams(optax.add_decayed_weights)(0.1))),
        ("grow", (gx.adam(), gx.weight_decay(0.1))),
        ("grow", (optax.adam(0.1), gx.l1_penalty(0.1))),
        ("grow", (optax.inject_hyperparams(gx.sgd)(0.1), optax.add_decayed_weights(0.1))),
    ],
)
def test_unsound_orders(chain, message, txs):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: first_update(chain(*txs), value=1.0))


@chains
@pytest.mark.parametrize(
    ("txs", "a", "b"),
    [
        ((optax.masked(gx.sgd(0.5), A), optax.masked(gx.sgd(0.25), B)), -0.5, -0.25),
        ((optax.scale(-1), gx.sgd(0.5)), 0.5, 0.5),
        ((gx.sgd(0.5), optax.scale(-1)), 0.5, 0.5),
        ((optax.masked(optax.scale(-1), A), gx.sgd(0.5)), 0.5, -0.5),
        ((gx.sgd(0.5), optax.scale(-1), gx.sgd(0.5)), -0.25, -0.25),
        ((gx.sgd(0.5), optax.add_decayed_weights(-0.25)), -0.75, -0.75),
        ((gx.sgd(0.5), gx.scale_by_learning_rate(0.5, flip_sign=False)), -0.25, -0.25),
        ((optax.masked(gx.sgd(1.0), A), optax.add_decayed_weights(1.0, B)), -1, 2),
        ((optax.clip(0.5), optax.inject_hyperparams(gx.sgd)(lambda n: n + 0.5)), -0.25, -0.25),
    ],
)
def test_sound_orders(chain, txs, a, b):
    assert_close(first_update(chain(*txs)), {"a": a, "b": b})


@pytest.mark.parametrize(
    "txs",
    [
        (gx.chain(optax.masked(optax.clip(9.0), A)), gx.sgd(1.0)),
        (gx.chain(optax.masked(optax.sgd(1.0), A)), gx.chain(optax.masked(optax.sgd(1.0), B))),
        (gx.chain(optax.masked(optax.sgd(1.0), A)), optax.masked(optax.sgd(1.0), B)),
        (optax.masked(gx.sgd(1.0), A), optax.masked(optax.sgd(1.0), B)),
        (optax.partition({True: gx.sgd(1.0), False: optax.sgd(1.0)}, A),),
        (gx.sgd(1.0), optax.scale(-1), gx.sgd(1.0)),
        (gx.sgd(1.0), gx.chain(optax.contrib.reduce_on_plateau())),
    ],
)
def test_lr_scale_applies_once_or_is_refused(txs):
    with pytest.raises(ValueError, match=r"gx\.chain"):
        first_update(optax.chain(*txs), lr_scale=0.1, value=1.0)
    assert_close(first_update(gx.chain(*txs), lr_scale=0.1, value=1.0), {"a": -0.1, "b": -0.1})


def test_lr_scale_reaches_optimizers_of_separate_leaves():
    tx = optax.chain(*(optax.masked(gx.sgd(1.0), mask) for mask in (A, B)), optax.scale(2))
    assert_close(first_update(tx, lr_scale=0.1), {"a": -0.2, "b": -0.2})
    tx = optax.partition({True: gx.sgd(1.0), False: optax.set_to_zero()}, A)
    assert_close(first_update(tx, lr_scale=0.1), {"a": -0.1, "b": 0})


def test_an_average_must_follow_the_final_step():
    with pytest.raises(ValueError, match="around the whole optimizer"):
        first_update(optax.chain(gx.average(gx.sgd(1.0), 0.9), optax.scale(0.5)))


@pytest.mark.parametrize("chain", [gx.chain, optax.chain])
@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.checkpoint, jax.jacfwd])
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_probe_runs_under_transformations_and_meshes(chain, transform, kind):
    def run(x):
        tx = chain(optax.apply_if_finite(optax.adam(0.1), 1), gx.sgd(1.0))
        return tx.update(x, tx.init(x), x)

    with (
        jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,))),
        pytest.raises(ValueError, match="climb"),
    ):
        transform(run)(jnp.ones(4))


@pytest.mark.parametrize(
    "build",
    [
        lambda spy: gx.chain(spy, gx.sgd(0.1)),
        lambda spy: optax.chain(spy, gx.sgd(0.1)),
        lambda spy: optax.chain(spy, optax.inject_hyperparams(gx.sgd, hyperparam_dtype=float)(0.1)),
        lambda spy: optax.inject_hyperparams(lambda: optax.chain(spy, gx.sgd(0.1)))(),
    ],
)
def test_later_eager_steps_probe_nothing(build):
    calls, ones = [], jnp.ones(2, jnp.bfloat16)
    tx = build(optax.stateless(lambda updates, _: calls.append(0) or updates))
    state = step(tx, ones, tx.init(ones), ones)[1]
    calls.clear()
    step(tx, ones, state, ones)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "tx",
    [
        gx.accumulate(gx.accumulate(gx.sgd(1.0), 2), 2),
        gx.accumulate(optax.MultiSteps(gx.sgd(1.0), 2), 2),
        gx.chain(optax.MultiSteps(optax.sgd(1.0), 4)),
    ],
)
def test_accumulation_keeps_an_early_gradient(tx):
    state = tx.init(ONES)
    for grad in (ONES["a"], ONES["a"], None, None):
        updates, state = tx.update(ONES | {"a": grad}, state, ONES)
    assert_close(updates, {"a": -0.5, "b": -1})


def test_a_leaf_with_no_gradient_does_not_decay_after_accumulation():
    tx = gx.chain(gx.accumulate(gx.chain(), 1), gx.weight_decay(1.0), gx.sgd(1.0))
    assert_close(tx.update(ONES | {"a": None}, tx.init(ONES), ONES)[0], {"a": 0, "b": -2})


def test_shapes_are_checked_with_chex_turned_off():
    tx, params = gx.sgd(0.3), jnp.ones((3, 1))
    chex.disable_asserts()
    try:
        with pytest.raises(ValueError, match="shape"):
            tx.update(jnp.ones(3), tx.init(params), params)
        with pytest.raises(ValueError, match="shape"):
            gx.apply_updates(params, jnp.ones(3))
    finally:
        chex.enable_asserts()


@pytest.mark.parametrize(
    ("pattern", "frozen"), [("w[0]", "w[0]"), ("*[0]", "w[0]"), ("w[01]", "w0")]
)
def test_brackets_in_a_path(pattern, frozen):
    tx, ones = gx.freeze(gx.sgd(1.0), pattern), {"w[0]": 1.0, "w0": 1.0}
    assert tx.update(ones, tx.init(ones))[0] == {"w[0]": -1, "w0": -1} | {frozen: 0}


@pytest.mark.parametrize("rank", [0, 2])
def test_an_injected_mask_function_must_be_static(rank):
    def mask(params):
        return jax.tree.map(lambda x: x.ndim >= rank, params)

    with pytest.raises(TypeError, match="static_args='mask'"):
        optax.inject_hyperparams(gx.adamw)(mask=mask).init(ONES)
    ours, theirs = (
        first_update(optax.inject_hyperparams(adamw, "mask")(1.0, weight_decay=0.5, mask=mask))
        for adamw in (gx.adamw, optax.adamw)
    )
    assert_close(ours, theirs)


def test_flatten_may_not_hide_half_precision():
    params = {"a": jnp.full(4096, 1.5, jnp.bfloat16), "b": jnp.ones(2)}
    grads, tx = optax.tree.ones_like(params), optax.flatten(gx.sgd(1e-3))
    with pytest.raises(ValueError, match=r"optax\.flatten.*gx\.chain"):
        tx.update(grads, tx.init(params), params)
    tx = gx.chain(tx)
    new = optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    assert 1.5 - np.float64(new["a"]).mean() == pytest.approx(1e-3, rel=0.15)
    clip = optax.flatten(gx.clip_by_global_norm(100.0))
    assert_close(clip.update(grads, clip.init(params))[0]["b"], np.ones(2))


def test_a_boolean_mask_needs_no_static_args():
    tx = optax.inject_hyperparams(gx.adamw)(1.0, weight_decay=0.5, mask=True)
    assert_close(first_update(tx), {"a": -1.5, "b": -1.5}, atol=1e-4)
