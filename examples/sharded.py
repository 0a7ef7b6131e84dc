"""Weights, 8-bit state and batches spread over a mesh: `python -m examples.sharded`.

Without an accelerator, it simulates four devices.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import P

import gradxform as gx
from examples import digits

tx = gx.chain(gx.clip_by_global_norm(1.0), gx.compress(gx.adamw(0.01), bits=8))


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params: digits.Params, state: Any, batch: digits.Data) -> Any:
    updates, state = tx.update(jax.grad(digits.loss)(params, batch), state, params)
    return gx.apply_updates(params, updates), state


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    train, _, test = digits.load(train_size=1024)
    params = optax.tree.cast(digits.init(jax.random.key(0), (64, 128, 10)), jnp.bfloat16)

    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh):
        specs = jax.tree.map(lambda p: P("data") if p.ndim == 2 else P(), params)
        params, train = jax.device_put(params, specs), jax.device_put(train, P("data"))
        state = tx.init(params)
        for _ in range(150):
            params, state = jax.block_until_ready(train_step(params, state, train))

    nu = state.nu["layer0"]["kernel"]
    shard = nu.addressable_data(0)
    print(f"Each of {mesh.size} devices holds {shard.shape} of a {nu.shape} {nu.dtype} slot.")
    print(f"Test accuracy: {digits.accuracy(jax.device_get(params), test):.1%}")


if __name__ == "__main__":
    main()
