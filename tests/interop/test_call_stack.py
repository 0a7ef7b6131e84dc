"""The look at optax's wrappers: what it finds, and what happens when optax changes."""

import inspect

import jax
import jax.numpy as jnp
import optax
import pytest

import gradxform as gx
from gradxform.interop import call_stack
from tests.interop.support import ONES, A, first_update, named_chain
from tests.support import assert_close


def seen_from_inside(wrap, params=ONES):
    seen = []

    def update(updates, state, params=None, **extras):
        seen.append(call_stack.surroundings())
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
    assert around.is_readable and name in around.wrappers and bool(around.altering) == alters


def test_wrappers_outside_a_gradxform_transform_do_not_count_inside_it():
    assert not seen_from_inside(lambda tx: optax.masked(gx.chain(tx), A)).wrappers


@pytest.mark.parametrize("chain", [optax.chain, named_chain])
def test_the_stack_shows_the_neighbours_in_order(chain):
    a, b, c, d = optax.trace(0.5), optax.ema(0.5), optax.scale_by_rms(), optax.scale_by_adam()
    around = seen_from_inside(lambda tx: chain(a, chain(b, tx, c), optax.masked(d, A)))
    assert [x.maker for x in around.before] == ["trace", "ema"]
    assert [x.maker for x in around.after] == ["scale_by_rms", "scale_by_adam"]
    assert [list(x.flat.masked) for x in around.after] == [[], ["b"]]


CHANGES = {
    "a variable": ("new_state", "collected"),
    "a closure": ("update_fns", "steps"),
    "the function": ("update_fn(", "apply(", "update_fn)", "apply)"),
    "a meaning": ("new_state = []", "new_state = [None]", "(new_state)", "(new_state[1:])"),
}


@pytest.fixture(params=["before the self-test", "after the self-test"])
def change_chain(request, monkeypatch):
    """Replace `optax.chain` by a copy with some words of its source replaced."""

    def change(name):
        source, words = inspect.getsource(optax.chain), CHANGES[name]
        for old, new in zip(words[::2], words[1::2], strict=True):
            assert old in source
            source = source.replace(old, new)
        namespace = dict(optax.chain.__globals__)
        exec(source, namespace)
        assert call_stack._can_read_optax()
        if request.param == "before the self-test" or name == "a meaning":
            call_stack._can_read_optax.cache_clear()
        monkeypatch.setattr(optax, "chain", namespace["chain"])

    yield change
    call_stack._can_read_optax.cache_clear()


@pytest.mark.parametrize("name", CHANGES)
def test_after_a_change_to_optax_float32_runs_and_half_precision_is_safe(change_chain, name):
    change_chain(name)
    assert_close(first_update(optax.chain(optax.clip(0.5), gx.sgd(0.5))), {"a": -0.25, "b": -0.25})
    ones, tx = jnp.ones(2, jnp.bfloat16), optax.chain(gx.sgd(0.5), optax.scale(0.5))
    with pytest.raises(ValueError, match=r"gx\.chain"):
        tx.update(ones, tx.init(ones), ones)
    tx = gx.chain(tx)
    assert tx.update(ones, tx.init(ones), ones)[0].tolist() == [-0.25, -0.25]
