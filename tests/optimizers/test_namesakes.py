"""A transform that shares a name with optax's takes its arguments, and they mean the same."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, scan

PARAMS = {"b": np.float32([0.5, -1]), "w": np.float32([[1, -2], [3, 0.5]])}
GRADS = jax.tree.map(
    lambda x: np.float32(np.random.default_rng(0).normal(size=(4, *x.shape))), PARAMS
)
# `optax.monitor` is another kind of thing: a stage that records measures of the updates.
NAMESAKES = sorted(set(gx.__all__) & set(dir(optax)) - {"chain", "monitor"})
DIFFERENT_DEFAULTS = {"decay", "eps", "eps_in_sqrt", "initial_accumulator_value"}


def arguments(library, name):
    return inspect.signature(getattr(library, name)).parameters


@pytest.mark.parametrize("name", NAMESAKES)
def test_a_namesake_takes_all_of_optaxs_keywords(name):
    assert arguments(optax, name).keys() <= arguments(gx, name).keys()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("adam", {"eps_root": 0.5, "eps": 0.0, "nesterov": True}),
        ("adamw", {"eps_root": 0.5, "weight_decay": 0.5, "mask": {"b": False, "w": True}}),
        ("scale_by_adam", {"eps_root": 0.5, "mu_dtype": jnp.float32}),
        ("adadelta", {"weight_decay": 0.5, "weight_decay_mask": {"b": False, "w": True}}),
        ("adadelta", {"learning_rate": None}),
        ("rmsprop", {"initial_scale": 2.0, "momentum": 0.5, "nesterov": True}),
        ("rmsprop", {"initial_scale": 2.0, "centered": True, "bias_correction": True}),
        ("rmsprop", {"initial_scale": 2.0, "centered": True, "eps_in_sqrt": False}),
        ("scale_by_rms", {"initial_scale": 2.0, "bias_correction": True}),
        ("scale_by_lion", {"mode": "smooth", "smooth_beta": 3.0}),
        ("scale_by_lion", {"mode": "refined", "b1": 0.1}),
        ("scale_by_learning_rate", {"flip_sign": False}),
        ("sgd", {"nesterov": True, "accumulator_dtype": jnp.bfloat16}),
    ],
)
def test_a_keyword_means_what_it_does_in_optax(name, settings):
    theirs = arguments(optax, name)
    shared = {key: theirs[key].default for key in DIFFERENT_DEFAULTS & theirs.keys()}
    shared |= {"learning_rate": 0.1} if "learning_rate" in theirs else {}
    ours, expected = (
        scan(getattr(library, name)(**shared | settings), PARAMS, GRADS)[0]
        for library in (gx, optax)
    )
    assert_close(ours, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "slot"),
    [
        (lambda dtype: gx.adam(mu_dtype=dtype), "mu"),
        (lambda dtype: gx.lion(0.1, b2=0.9, mu_dtype=dtype), "mu"),
        (lambda dtype: gx.sgd(0.1, 0.9, accumulator_dtype=dtype), "trace"),
    ],
)
def test_a_slot_keeps_its_dtype_and_does_not_stall(make, slot):
    ones = np.ones((100, 512), np.float32)
    state = scan(make(jnp.bfloat16), ones[0], ones)[1]
    assert jax.tree.structure(state) == jax.tree.structure(make(None).init(ones[0]))
    assert getattr(state, slot).dtype == jnp.bfloat16
    assert_close(np.float64(getattr(state, slot)).mean(), 10 if slot == "trace" else 1, rtol=2e-3)


@pytest.mark.parametrize("name", [n for n in NAMESAKES if n != "freeze"])
def test_optaxs_positional_order_holds_or_fails_by_type(name):
    def positional(library):
        return [p for p in arguments(library, name).values() if p.kind == p.POSITIONAL_OR_KEYWORD]

    ours, values = [p.name for p in positional(gx)], []
    for index, argument in enumerate(positional(optax)):
        values.append(0.1 if argument.default is argument.empty else argument.default)
        if [argument.name] != ours[index : index + 1]:
            for value in [values[-1], *[jnp.bfloat16] * ("dtype" in argument.name)]:
                with pytest.raises(TypeError):
                    getattr(gx, name)(*values[:-1], value)
            break
    else:
        assert [p.name for p in positional(optax)] == ours[: len(values)]


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("adam", "b1 b2 eps"),
        ("adamw", "b1 b2 eps weight_decay"),
        ("rmsprop", "decay eps"),
        ("adadelta", "rho eps"),
        ("lion", "b1 b2 weight_decay"),
    ],
)
def test_injected_hyperparameters_are_those_that_the_first_release_saved(name, saved):
    state = optax.inject_hyperparams(getattr(gx, name))(0.1).init(PARAMS)
    assert set(state.hyperparams) == {"learning_rate", *saved.split()}


def test_adafactor_takes_a_negative_offset_and_names_what_cannot_be_injected():
    grads = np.float32(np.random.default_rng(0).normal(size=(4, 6)))
    ours, theirs = (
        scan(lib.adafactor(0.1, decay_offset=-3), grads[0], grads) for lib in (gx, optax)
    )
    assert_close(ours[0], theirs[0])
    with pytest.raises(TypeError, match="static_args='min_dim_size_to_factor'"):
        optax.inject_hyperparams(gx.adafactor)(0.1).init(grads)
