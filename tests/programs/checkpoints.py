"""Run the recipes of a folder, save them half way and be killed: `checkpoints.py FOLDER OUTPUT`.

Each folder under `tests/checkpoints` was written by this program from its own `recipes.py`, and
must load for ever. When a layout changes or is added, write a new folder beside them.
"""

import functools
import os
import runpy
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from flax import serialization

from tests.support import at, step, tree

GRADS = tree(1, steps=(6,))


@functools.cache
def recipes(folder):
    return runpy.run_path(str(folder / "recipes.py"))["RECIPES"]


def start(name, tx):
    params = tree(0, jnp.bfloat16 if name == "bfloat16" else jnp.float32)
    return {"params": params, "state": tx.init(params)}


@functools.partial(jax.jit, static_argnums=0)
def _step(tx, run, grads):
    return dict(zip(run, step(tx, run["params"], run["state"], grads), strict=True))


def advance(tx, run, steps):
    return functools.reduce(lambda run, index: _step(tx, run, at(GRADS, index)), steps, run)


def load(folder, library, txs):
    target = {name: start(name, tx) for name, tx in txs.items()}
    if library == "flax":
        return serialization.from_bytes(target, (folder / "flax.msgpack").read_bytes())
    placed = ocp.checkpoint_utils.construct_restore_args(target)
    some = ocp.args.PyTreeRestore(target, placed, partial_restore=True)
    return ocp.PyTreeCheckpointer().restore(folder / "orbax", args=some)


if __name__ == "__main__":
    source, output = (Path(argument).resolve() for argument in sys.argv[1:])
    runs = {name: advance(tx, start(name, tx), range(3)) for name, tx in recipes(source).items()}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(output / "orbax", runs)
    (output / "flax.msgpack").write_bytes(serialization.to_bytes(runs))
    os.kill(os.getpid(), signal.SIGKILL)
