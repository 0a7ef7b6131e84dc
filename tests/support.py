"""The list of transforms that every contract is tested on, and small training loops."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx

ROOT = Path(__file__).parent.parent

# Each takes one hyperparameter, so that contracts can batch it and differentiate by it.
OPTIMIZERS = {
    "sgd": gx.sgd,
    "momentum": gx.momentum,
    "nesterov": gx.nesterov,
    "adagrad": gx.adagrad,
    "adadelta": gx.adadelta,
    "rmsprop": gx.rmsprop,
    "centered": lambda lr: gx.rmsprop(lr, centered=True, momentum=0.5),
    "adam": gx.adam,
    "adamw": lambda lr: gx.adamw(lr, nesterov=True, weight_decay=0.1),
    "adafactor": lambda lr: gx.adafactor(lr, min_dim_size_to_factor=16),
    "lion": gx.lion,
    "muon": gx.muon,
    "soap": gx.soap,
}
TRANSFORMS = OPTIMIZERS | {
    "weight_decay": gx.weight_decay,
    "l1_penalty": gx.l1_penalty,
    "noise": lambda eta: gx.gradient_noise(eta, key=0),
    "clip": gx.clip_by_global_norm,
    "by_path": lambda x: gx.chain(gx.record_norm(), gx.scale_by_path({"*/bias": 0.5, "*": x})),
    "mixed_chain": lambda lr: gx.chain(optax.trace(0.5), gx.adam(lr), optax.scale(0.5)),
    "groups": lambda lr: gx.groups({"*/bias": gx.sgd(lr), "*": gx.adam(lr)}),
    "freeze": lambda lr: gx.freeze(gx.adamw(lr), "*/bias"),
    "unfreeze": lambda lr: gx.freeze(gx.adamw(lr), "*/bias", until=1),
    "accumulate": lambda lr: gx.accumulate(gx.momentum(lr), 2),
    "average": lambda lr: gx.average(gx.momentum(lr), 0.9),
    "schedule_free": lambda lr: gx.schedule_free(gx.adamw(lr, b1=0.0)),
    "skip_nonfinite": lambda lr: gx.skip_nonfinite(gx.adam(lr)),
}
COMPRESSED = {
    "16bit": lambda lr: gx.compress(gx.adamw(lr), 16),
    "8bit": lambda lr: gx.compress(gx.adamw(lr), 8),
}
EVERYTHING = TRANSFORMS | COMPRESSED


def tree(seed=0, dtype=np.float32, steps=()):
    """A layer's parameters, or with `steps=(n,)` a stack of n gradients for them."""
    rng = np.random.default_rng(seed)

    def normal(*shape):
        real, imaginary = rng.normal(size=(2, *steps, *shape))
        return jnp.asarray(
            (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)
        )

    return {"dense": {"kernel": normal(16, 32), "bias": normal(32)}}


def step(tx, params, state, grads, **extras):
    updates, state = tx.update(grads, state, params, **extras)
    return optax.apply_updates(params, updates), state


def scan(tx, params, grads, state=None, **extras):
    """Run over gradients, and any extras, stacked on a first axis. Return params and state."""

    def body(carry, inputs):
        return step(tx, *carry, inputs[0], **inputs[1]), None

    state = tx.init(params) if state is None else state
    return jax.lax.scan(body, (params, state), (grads, extras))[0]


def descend(tx, loss, params, steps):
    def body(_, carry):
        return step(tx, *carry, jax.grad(loss)(carry[0]))

    return jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))[0]


def all_updates(tx, grads):
    """The update at each step, for one leaf of zeros and gradients stacked on a first axis."""
    params = jnp.zeros_like(grads[0])

    def body(state, grad):
        return tx.update(grad, state, params)[::-1]

    return np.asarray(jax.lax.scan(body, tx.init(params), grads)[1], np.float64)


def at(stack, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], stack)


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol, atol, equal_nan=False), actual, expected
    )


def assert_same(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


def import_nnx():
    """Flax 0.12.12's NNX does not import on JAX 0.12.2. Any other failure is ours to see."""
    try:
        from flax import nnx
    except ImportError as error:
        if "cannot import name '_registry'" not in str(error):
            raise
        pytest.skip(f"flax.nnx does not import on this JAX: {error}")
    return nnx


def start_python(*arguments, cwd=ROOT):
    """A new interpreter that can import the tests and the examples."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "agg"}
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=cwd, env=environment, **pipes)


def finish(process, code=0):
    """Wait for a process to end with this exit code, and return what it printed."""
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == code, errors
    return output
