"""One of two processes that train a sharded model: `distributed.py ADDRESS RANK`."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

import gradxform as gx


def train(devices):
    """The loss at each step, with the weights' rows spread over `devices`."""
    x, w = np.float32(np.random.default_rng(0).normal(size=(2, 32, 32)))
    rows = NamedSharding(Mesh(np.array(devices), "rows"), jax.P("rows"))
    params = jax.make_array_from_callback(w.shape, rows, lambda index: w[index])
    tx = gx.skip_nonfinite(
        gx.chain(gx.clip_by_global_norm(1.0), gx.gradient_noise(1e-3, key=0), gx.adamw(0.05))
    )

    @jax.jit
    def step(params, state):
        loss, grads = jax.value_and_grad(lambda w: jnp.mean((x @ w) ** 2))(params)
        updates, state = tx.update(grads, state, params)
        return gx.apply_updates(params, updates), state, loss

    state, losses = tx.init(params), []
    for _ in range(10):
        params, state, loss = step(params, state)
        losses.append(float(loss))
    assert state.inner.nu.sharding.is_equivalent_to(rows, 2)
    return np.array(losses)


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
