"""Short runs of one layer, for `convert` to continue."""

import functools

import jax
import optax
from flax import serialization

import gradxform as gx
from tests.support import assert_close, assert_same, at, step, tree

PARAMS, GRADS = tree(0), tree(1, steps=(8,))
RATE = optax.linear_schedule(0.02, 0.005, 8)
ADAM, BIAS = optax.adam(RATE), "dense/bias"
LABELS = {"dense": {"kernel": "a", "bias": "b"}}
KERNEL = {"dense": {"kernel": True, "bias": False}}
jitted_step = jax.jit(step, static_argnums=0)


def run(tx, steps, params=PARAMS, state=None):
    state = tx.init(params) if state is None else state
    for index in steps:
        params, state = jitted_step(tx, params, state, at(GRADS, index))
    return params, state


@functools.cache
def saved_by(tx, steps=3):
    return run(tx, range(steps))[1]


def untyped(state):
    return serialization.msgpack_restore(serialization.to_bytes(state))


def assert_continues(old, new, steps=3, **keywords):
    params, saved = run(old, range(steps))
    state = gx.convert(saved, new, params, **keywords)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, new.init(params))
    assert_same(gx.convert(untyped(saved), new, params, **keywords), state)
    rest = range(steps, 8)
    assert_close(run(new, rest, params, state)[0], run(old, rest, params, saved)[0], atol=1e-5)
