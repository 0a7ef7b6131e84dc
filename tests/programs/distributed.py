"""One of two processes that train a sharded model: `distributed.py ADDRESS RANK`."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

import gradxform as gx


def train(devices):
    """The losses with the weights sharded over `devices`, and with only the state sharded."""
    adamw = gx.skip_nonfinite(
        gx.chain(gx.clip_by_global_norm(1.0), gx.gradient_noise(1e-3, key=0), gx.adamw(0.05))
    )
    muon = gx.offload(gx.shard_state(gx.muon(0.1), "rows"))
    return np.array([losses(adamw, jax.P("rows"), devices), losses(muon, jax.P(), devices)])


def losses(tx, spec, devices):
    x, w = np.float32(np.random.default_rng(0).normal(size=(2, 32, 32)))
    sharding = NamedSharding(Mesh(np.array(devices), "rows"), spec)
    params = jax.make_array_from_callback(w.shape, sharding, lambda index: w[index])

    @jax.jit
    def step(params, state):
        loss, grads = jax.value_and_grad(lambda w: jnp.mean((x @ w) ** 2))(params)
        updates, state = tx.update(grads, state, params)
        return gx.apply_updates(params, updates), state, loss

    state, history = tx.init(params), []
    for _ in range(10):
        params, state, loss = jax.block_until_ready(step(params, state))
        history.append(float(loss))
    assert params.sharding.is_equivalent_to(sharding, 2)
    shards = {slot.addressable_data(0).shape for slot in jax.tree.leaves(state) if slot.ndim}
    assert shards == {(32 // len(devices), 32)}
    return history


if __name__ == "__main__":
    address, rank = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    assert len(jax.devices()) == 4
    print(json.dumps(train(jax.devices()).tolist()))
