"""A small Llama, trained in little memory: `python -m examples.llama`.

Each layer is updated inside the backward pass, and data-parallel replicas share Muon's state.
It reads Python's help pages, a byte at a time. Without an accelerator it simulates four devices.
"""

import argparse
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
from jax import P

import gradxform as gx
from examples.llama_model import Llama

MODEL = Llama(vocabulary=256, layers=4, width=64, hidden=176, heads=4, kv_heads=2)
CONTEXT, SEQUENCES_PER_DEVICE = 64, 4


def main(steps: int) -> None:
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)
    rng = np.random.default_rng(0)

    rate = optax.warmup_cosine_decay_schedule(0.0, 0.01, steps // 10, steps)
    tx = gx.shard_state(gx.muon(rate), "data")
    train_step = jax.jit(gx.fused_step(MODEL.loss, tx), donate_argnums=(0, 1))

    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh):
        params = jax.jit(MODEL.init, out_shardings=P())(jax.random.key(0))
        state = jax.jit(tx.init)(params)
        for step in range(1, steps + 1):
            batch = windows[rng.integers(len(windows), size=SEQUENCES_PER_DEVICE * mesh.size)]
            params, state, loss = train_step(params, state, jax.device_put(batch, P("data")))
            loss.block_until_ready()  # simulated devices can deadlock if many steps queue up
            if step == 1 or step % 20 == 0 or step == steps:
                print(f"step {step}: loss {loss:.3f}")

    share = sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(state))
    whole = sum(x.nbytes for x in jax.tree.leaves(state))
    print(f"Each of {mesh.size} devices holds {share / whole:.0%} of the optimizer's state.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    jax.config.update("jax_num_cpu_devices", 4)
    main(parser.parse_args().steps)
