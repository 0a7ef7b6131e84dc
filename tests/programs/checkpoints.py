"""Run the recipes of a folder, save them half way and be killed.

    python -m tests.programs.checkpoints FOLDER OUTPUT [NAME ...]

Each folder under `tests/checkpoints` was written by this program from its own `recipes.py`, and
must load for ever. When a layout changes or is added, write a new folder beside them.
"""

import functools
import os
import pickle
import runpy
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization, traverse_util

from tests.support import at, step, tree


@functools.cache
def definitions(folder):
    return {"SHAPES": {}} | runpy.run_path(str(folder / "recipes.py"))


def recipes(folder):
    return definitions(folder)["RECIPES"]


def sample(folder, name, seed, steps=()):
    """A recipe's parameters, or a stack of gradients for them."""
    if shapes := definitions(folder)["SHAPES"].get(name):
        normal = np.random.default_rng(seed).normal
        leaves = {path: jnp.float32(normal(size=steps + shape)) for path, shape in shapes.items()}
        return traverse_util.unflatten_dict(leaves, sep="/")
    return tree(seed, jnp.bfloat16 if name == "bfloat16" and not steps else jnp.float32, steps)


def start(folder, name, tx=None):
    params = sample(folder, name, 0)
    return {"params": params, "state": (tx or recipes(folder)[name]).init(params)}


@functools.partial(jax.jit, static_argnums=0)
def _step(tx, run, grads):
    return dict(zip(run, step(tx, run["params"], run["state"], grads), strict=True))


def advance(folder, name, run, steps, tx=None):
    tx, grads = tx or recipes(folder)[name], sample(folder, name, 1, (6,))
    return functools.reduce(lambda run, index: _step(tx, run, at(grads, index)), steps, run)


def load(folder, library, target=None):
    """The runs that `target` names, or without it all of them, as nested dicts."""
    if library == "pickle":
        runs = pickle.loads((folder / "runs.pickle").read_bytes())
        return {name: runs[name] for name in target or runs}
    if library == "flax":
        saved = serialization.msgpack_restore((folder / "flax.msgpack").read_bytes())
        return saved if target is None else serialization.from_state_dict(target, saved)
    checkpointer = ocp.PyTreeCheckpointer()
    if target is None:  # as NumPy arrays, since the devices that saved them may be gone
        whole = checkpointer.metadata(folder / "orbax").item_metadata.tree
        on_host = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), whole)
        return checkpointer.restore(folder / "orbax", restore_args=on_host)
    placed = ocp.checkpoint_utils.construct_restore_args(target)
    some = ocp.args.PyTreeRestore(target, placed, partial_restore=True)
    return checkpointer.restore(folder / "orbax", args=some)


if __name__ == "__main__":
    source, output = (Path(argument).resolve() for argument in sys.argv[1:3])
    names = sys.argv[3:] or recipes(source)
    runs = {name: advance(source, name, start(source, name), range(3)) for name in names}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(output / "orbax", runs, force=True)
    (output / "orbax/commit_success.txt").unlink(missing_ok=True)  # it holds an absolute path
    (output / "flax.msgpack").write_bytes(serialization.to_bytes(runs))
    (output / "runs.pickle").write_bytes(pickle.dumps(jax.device_get(runs)))
    os.kill(os.getpid(), signal.SIGKILL)
