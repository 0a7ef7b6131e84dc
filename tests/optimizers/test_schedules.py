"""Schedules in place of a rate, a momentum or a decay."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, scan, tree

PARAMS, GRADS = tree(0), tree(1, steps=(6,))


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


def test_schedules_that_hold_arrays_are_told_apart():
    @dataclasses.dataclass(frozen=True)
    class Table:
        rates: jax.Array

        def __call__(self, count):
            return self.rates[count]

    for rate in (1.0, 2.0):
        tx = gx.sgd(Table(jnp.full(2, rate)))
        assert tx.update(1.0, tx.init(0.0))[0] == -rate
