"""Bad input gets an error that names the cause."""

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import EVERYTHING, tree

PARAMS = tree()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gx.adam(b2=1.0), r"`b2` must be in \[0, 1\)"),
        (lambda: gx.adam(b2=1 - 1e-9), "`b2`"),
        (lambda: gx.adam(-0.1), "`learning_rate`"),
        (lambda: gx.adam(float("nan")), "`learning_rate`"),
        (lambda: gx.adam("0.1"), "`learning_rate` must be a number"),
        (lambda: gx.adam(jnp.ones(2)), "`learning_rate` must be a scalar"),
        (lambda: gx.adam(eps=0), "`eps`"),
        (lambda: gx.adam(b1=jnp.bfloat16(0.9)), "`b1` is bfloat16"),
        (lambda: gx.adam(nesterov=0.9), "`nesterov` must be True or False"),
        (lambda: gx.adamw(weight_decay=-1), "`weight_decay`"),
        (lambda: gx.muon(0.1, beta=1), "`beta`"),
        (lambda: gx.clip_by_global_norm(0), "`max_norm`"),
        (lambda: gx.gradient_noise(0.1, key=0.5), "`key`"),
        (lambda: gx.accumulate(gx.adam(), every=0), "`every`"),
        (lambda: gx.accumulate(gx.adam(), every=2.5), "`every`"),
        (lambda: gx.compress(gx.adam(), bits=4), "`bits`"),
        (lambda: gx.compress(optax.adam(0.1), bits=8), "optax transformation"),
        (lambda: gx.chain(gx.adam), "Call the factory"),
        (lambda: gx.chain([gx.adam()]), "its own argument"),
        (lambda: gx.chain(gx.adam(), gx.weight_decay(0.1)), "before the optimizer.*AdamW"),
        (lambda: gx.chain(gx.adam(), optax.identity(), gx.l1_penalty(0.1)), "grow the weights"),
        (lambda: gx.chain(gx.skip_nonfinite(gx.adam()), gx.weight_decay(0.1)), "grow the weights"),
        (lambda: gx.freeze(gx.adam(), 3), "must be a pattern"),
        (lambda: gx.freeze(gx.adam()), "Tell `freeze` the leaves"),
        (lambda: gx.groups({3: gx.adam()}), "A pattern is a glob"),
        (lambda: gx.weight_decay(0.1, mask={"dense": 1.0}), "`mask` must be"),
        (lambda: gx.adamw(mask="*/kernal").init(PARAMS), "matches no leaf.*dense/kernel"),
        (lambda: gx.adamw(mask=["*/bias", "x"]).init(PARAMS), "'x' matches no leaf"),
        (lambda: gx.adamw(mask={"other": True}).init(PARAMS), "nothing of leaf 'dense/bias'"),
        (lambda: gx.freeze(gx.adam(), "dense").init(PARAMS), "matches no leaf.*dense/bias"),
        (lambda: gx.groups({"*/bias": gx.adam()}).init(PARAMS), "No group.*dense/kernel"),
        (lambda: gx.groups({"*": gx.adam(), "*/bias": gx.adam()}).init(PARAMS), "takes no leaf"),
        (lambda: gx.compress(gx.adam(), 8).init(tree(0, np.complex64)), "complex"),
        (lambda: gx.adam().init(jnp.ones(2, jnp.float8_e4m3fn)), "float8"),
        (lambda: gx.metrics(PARAMS), "no gradxform state"),
    ],
)
def test_bad_settings(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("make", EVERYTHING.values(), ids=EVERYTHING)
def test_a_gradient_never_broadcasts(make):
    tx, params = make(0.1), {"w": np.ones((3, 1)), "bias": 1.0}
    with pytest.raises(ValueError, match=r"'w' has shape \(3,\).*shape \(3, 1\)"):
        tx.update({"w": np.ones(3), "bias": 1.0}, tx.init(params), params)


ONE = {"w": jnp.ones(3)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tx, s: tx.update({"v": ONE["w"]}, s, ONE), "gradients lack leaf 'w'"),
        (lambda tx, s: tx.update(ONE | {"v": 1.0}, s, ONE), "parameters lack leaf 'v'"),
        (lambda tx, s: tx.update({"w": jnp.ones(3, int)}, s, ONE), "'w' is int32"),
        (lambda tx, s: tx.update({"w": jnp.ones(3, complex)}, s, ONE), "'w' is complex64"),
        (lambda tx, s: tx.update({"w": jnp.ones(1)}, s), r"`mu` for leaf 'w' has shape \(3,\)"),
        (lambda tx, s: tx.update({"v": jnp.ones(3)}, s), "no `mu` for leaf 'v'"),
        (lambda tx, s: tx.update({}, s), "`mu` for leaf 'w', which the gradients lack"),
        (lambda tx, s: tx.update(ONE, ONE, s), r"`update\(grads, state, params\)`"),
        (lambda tx, s: tx.update(ONE, optax.adam(0.1).init(ONE)), "order of arguments"),
        (lambda tx, s: gx.adamw().update(ONE, s), "needs the parameters"),
        (lambda tx, s: tx.update(ONE, s, weights=1), "Did you mean `weight`"),
        (lambda tx, s: tx.update(ONE, s, lr_scaling=1), "Did you mean `lr_scale`"),
        (lambda tx, s: tx.update(ONE, s, lr_scale=-1), "`lr_scale`"),
        (lambda tx, s: tx.update(ONE, s, weight=jnp.ones(3)), "`weight` must be a scalar"),
        (lambda tx, s: gx.adam(lambda t: jnp.ones(3)).update(ONE, s), "must be a scalar"),
        (lambda tx, s: gx.apply_updates(ONE, {"w": jnp.ones((3, 1))}), "update of leaf 'w'"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(gx.adam(), gx.adam().init(ONE))


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda self, grad, slots, *_: (grad, {}), "returns only the update"),
        (lambda self, grad, slots, *_: grad.sum(), r"must return one array of shape \(3,\)"),
        (lambda self, grad, slots, *_: slots["mu"], "no slot 'mu'"),
        (lambda self, grad, slots, *_: slots.update(m=grad[:1]), "must set slot 'm' to"),
        (lambda self, grad, slots, param, step: step.normal(grad), "field named `key`"),
    ],
)
def test_mistakes_in_a_rule(update, message):
    tx = gx.chain(type("Mine", (gx.Rule,), {"update": update, "slots": {"m": gx.Slot()}})())
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        tx.update(ONE, tx.init(ONE))


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"role": "step"}, "`role` must be one of"),
        ({"reach": "rows"}, "`reach` must be one of"),
        ({"rms_of": "grads"}, "`rms_of` must be one of"),
        ({"rms_of": "grad", "stacked": True}, "no `step.rms`"),
        ({"rms_of": "param"}, "needs the parameters"),
    ],
)
def test_mistakes_in_a_rules_declarations(declared, message):
    rule = type("Mine", (gx.Rule,), {"update": lambda self, grad, *_: grad, **declared})
    with pytest.raises(ValueError, match=message):
        tx = gx.chain(rule())
        tx.update(ONE, tx.init(ONE))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(optax.linear_schedule(0.0, 0.1, 10)),
        optax.inject_hyperparams(gx.sgd)(0.1),
        optax.MultiSteps(gx.sgd(0.1), 2),
    ],
)
def test_decay_after_an_optimizer_that_optax_hides(optimizer):
    with pytest.raises(ValueError, match="grow the weights"):
        gx.chain(optimizer, gx.weight_decay(0.1)).init(ONE)


def test_decay_after_a_change_of_sign_that_is_no_optimizer():
    ascent = gx.chain(optax.scale(-1.0), gx.weight_decay(0.5), gx.sgd(1.0))
    assert ascent.update(3.0, ascent.init(2.0), 2.0)[0] == 2


def test_freezing_a_leaf_of_another_group():
    tx = gx.groups({"a": gx.freeze(gx.sgd(0.1), "b"), "*": gx.sgd(0.1)})
    with pytest.raises(ValueError, match="only leaves of other groups"):
        tx.init({"a": 1.0, "b": 1.0})


def test_a_slots_axes_are_a_tuple():
    with pytest.raises(TypeError, match="must be a tuple"):
        gx.Slot(axes=0)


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
