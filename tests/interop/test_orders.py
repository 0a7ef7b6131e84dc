"""Orders that would climb the loss are refused, in either library's chain, and sound ones run."""

import jax
import jax.numpy as jnp
import optax
import pytest

import gradxform as gx
from tests.interop.support import A, B, chains, first_update
from tests.support import assert_close


@chains
@pytest.mark.parametrize(
    ("message", "txs"),
    [
        ("climb", (gx.adam(), gx.scale_by_learning_rate(0.5))),
        ("climb", (gx.sgd(0.1), gx.adam())),
        ("grow", (gx.adam(), gx.weight_decay(0.1))),
        ("grow", (optax.clip(1.0), gx.adam(), gx.weight_decay(0.1, B))),
        ("do nothing", (gx.scale_by_path({"a": 0.1}), gx.adam())),
        ("do nothing", (gx.scale_by_path({"a": [1.0, 2.0]}), gx.accumulate(gx.rmsprop(0.1), 2))),
        ("do nothing", (gx.scale_by_path({"b": 0.1}), gx.record_norm(), gx.muon(0.1))),
        ("do nothing", (gx.scale_by_path({"b": 0.1}), gx.soap(0.1))),
        ("do nothing", (gx.scale_by_path({"b": 0.1}), gx.lion(0.1))),
        ("do nothing", (gx.scale_by_path({"b": 0.1}), gx.adagrad(0.1))),
        ("do nothing", (gx.scale_by_path({"b": 0.1}), gx.adafactor(0.1))),
    ],
)
def test_unsound_orders_of_our_transforms(chain, message, txs):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: first_update(chain(*txs)))


@pytest.mark.parametrize(
    ("message", "txs"),
    [
        ("climb", (gx.adam(), optax.scale_by_learning_rate(0.5))),
        ("climb", (optax.sgd(1.0), gx.sgd(0.5))),
        ("climb", (optax.lamb(0.1, weight_decay=0.1), gx.sgd(0.5))),
        ("climb", (optax.adam(1.0), gx.adam())),
        ("climb", (gx.sgd(0.1), gx.sgd(0.5), optax.contrib.reduce_on_plateau())),
        ("climb", (optax.masked(gx.sgd(0.1), A), optax.masked(optax.adam(0.1), lambda _: True))),
        ("grow", (gx.adam(), optax.add_decayed_weights(0.1))),
        ("grow", (gx.adam(), optax.add_decayed_weights(0.1, B))),
        ("grow", (gx.adam(), optax.add_decayed_weights(optax.linear_schedule(0.0, 0.1, 5)))),
        ("grow", (gx.adam(), optax.inject_hyperparams(optax.add_decayed_weights)(0.1))),
        ("grow", (optax.adam(0.1), gx.l1_penalty(0.1))),
        ("grow", (optax.inject_hyperparams(gx.sgd)(0.1), optax.add_decayed_weights(0.1))),
        ("do nothing", (gx.scale_by_path({"a": 0.1}), optax.adamw(0.1))),
    ],
)
def test_unsound_orders_with_optaxs_transforms_in_our_chain(message, txs):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: first_update(gx.chain(*txs), value=1.0))


@chains
@pytest.mark.parametrize(
    ("txs", "a", "b"),
    [
        ((optax.masked(gx.sgd(0.5), A), optax.masked(gx.sgd(0.25), B)), -0.5, -0.25),
        ((optax.scale(-1), gx.sgd(0.5)), 0.5, 0.5),
        ((gx.scale_by_path({"a": 0.5}), gx.sgd(1.0, 0.9)), -0.5, -1),
        ((gx.scale_by_path({"a": 0.5}), optax.sgd(1.0, 0.9)), -0.5, -1),
        ((gx.scale_by_path({"a": 0.0, "*": 1.0}), gx.lion(0.5, weight_decay=0.0)), 0, -0.5),
        (
            (gx.scale_by_path({"a": 0.5}), gx.groups({"a": gx.sgd(1.0), "*": gx.adam(1.0)})),
            -0.5,
            -1,
        ),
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


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.checkpoint, jax.jacfwd])
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_trial_runs_under_transformations_and_meshes(transform, kind):
    def run(x):
        tx = gx.chain(optax.apply_if_finite(optax.adam(0.1), 1), gx.sgd(1.0))
        return tx.update(x, tx.init(x), x)

    with (
        jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,))),
        pytest.raises(ValueError, match="climb"),
    ):
        transform(run)(jnp.ones(4))
