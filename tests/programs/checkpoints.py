"""A run of every state layout that saves itself half way and is killed: `checkpoints.py FOLDER`.

The folders under `tests/checkpoints` were written by this program, and must load for ever. When a
layout changes or is added, write a new folder beside them.
"""

import functools
import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import serialization

import gradxform as gx
from tests.support import OPTIMIZERS, at, step, tree

NOISY = gx.chain(gx.clip_by_global_norm(1.0), gx.gradient_noise(0.01, key=0), gx.adamw(0.01))
LAYOUTS = {
    **{name: make(0.01) for name, make in OPTIMIZERS.items() if name not in ("nesterov", "adamw")},
    "no_learning_rate": gx.chain(gx.scale_by_momentum(0.5), gx.scale_by_momentum(0.25)),
    "optax_stage": gx.chain(optax.trace(0.5), gx.sgd(0.01)),
    "groups": gx.groups({"*/bias": gx.sgd(0.01), "*": gx.momentum(0.01)}),
    "wrappers": gx.skip_nonfinite(gx.accumulate(gx.freeze(NOISY, "*/bias"), 2)),
    "16bit": gx.compress(NOISY, 16),
    "8bit": gx.compress(NOISY, 8),
    "bfloat16": NOISY,
}
GRADS = tree(1, steps=(6,))


def start(name):
    params = tree(0, jnp.bfloat16 if name == "bfloat16" else jnp.float32)
    return {"params": params, "state": LAYOUTS[name].init(params)}


@functools.partial(jax.jit, static_argnums=0)
def _step(name, run, grads):
    return dict(zip(run, step(LAYOUTS[name], run["params"], run["state"], grads), strict=True))


def advance(name, run, steps):
    return functools.reduce(lambda run, index: _step(name, run, at(GRADS, index)), steps, run)


def load(folder, library):
    target = {name: start(name) for name in LAYOUTS}
    if library == "flax":
        return serialization.from_bytes(target, (folder / "flax.msgpack").read_bytes())
    return ocp.StandardCheckpointer().restore(folder / "orbax", target)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    runs = {name: advance(name, start(name), range(3)) for name in LAYOUTS}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", runs)
    (folder / "flax.msgpack").write_bytes(serialization.to_bytes(runs))
    os.kill(os.getpid(), signal.SIGKILL)
