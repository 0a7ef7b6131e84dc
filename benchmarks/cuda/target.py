"""Compiling for H100s that need not exist."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import NamedSharding, P
from jax.experimental import topologies
from jax.sharding import Mesh
from jax.stages import Compiled

import gradxform as gx

# The SXM model, as a `GpuTargetConfigProto`.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 22 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 85049802752  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
}
"""


@functools.cache
def h100s(count: int) -> Mesh:
    """An automatic mesh with the axis "data". Each call for a topology makes other devices."""
    node = topologies.get_topology_desc(
        platform="cuda", target_config=H100, topology=f"1x1x{count}"
    )
    return Mesh(node.devices, ("data",))


def place(tree: Any, devices: int = 1, spec: P = P()) -> Any:  # noqa: B008
    """Abstract arrays of these shapes and dtypes, on H100s."""
    sharding = NamedSharding(h100s(devices), spec)
    return jax.tree.map(lambda x: _abstract(x, sharding), tree)


def compile_for(function: Callable[..., Any], *args: Any, **jit_options: Any) -> Compiled:
    """Compile for the devices of `args`. Autotuning is off, since it would run kernels."""
    mesh = jax.tree.leaves(args)[0].sharding.mesh
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(function, **jit_options).lower(*args)
    return lowered.compile({"xla_gpu_autotune_level": 0})


def first_state(tx: Any, params: Any) -> Any:
    """The abstract state, sharded as a jitted `init` leaves it, or else like the parameters.

    A jitted `init` of optax's replicates its zeros, so its users name the state's shardings.
    """
    if jax.tree.leaves(params)[0].sharding.num_devices == 1:
        return place(jax.eval_shape(tx.init, params))
    init = compile_for(tx.init, params, keep_unused=True)
    by_shape = {x.shape: x.sharding for x in jax.tree.leaves(params)}

    def placed(x: Any, sharding: Any) -> Any:
        return _abstract(
            x, by_shape.get(x.shape, sharding) if sharding.is_fully_replicated else sharding
        )

    return jax.tree.map(placed, init.out_info, init.output_shardings)


def is_offloaded(tx: Any, params: Any) -> Any:
    """For each array of the state, whether it lives in host memory."""
    traced, state = jax.make_jaxpr(tx.init, return_shape=True)(params)
    flags = [x.memory_space == jax.memory.Space.Host for x in traced.out_avals]
    return jax.tree.unflatten(jax.tree.structure(state), flags)


def compile_step(tx: Any, params: Any, batch: Any, grad: Callable[..., Any]) -> Compiled:
    """A plain step on the gradient `grad(params, batch)`."""

    def step(params: Any, state: Any, batch: Any) -> Any:
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    return compile_donated(step, tx, params, batch)


def compile_fused(tx: Any, params: Any, batch: Any, loss: Callable[..., Any]) -> Compiled:
    """A `fused_step` on `loss(params, batch)`."""
    return compile_donated(lambda *args: gx.fused_step(loss, tx)(*args)[:2], tx, params, batch)


def compile_donated(train: Callable[..., Any], tx: Any, params: Any, batch: Any) -> Compiled:
    """`train(params, state, batch)`, which returns new parameters and state in their buffers."""
    state, on_host = first_state(tx, params), is_offloaded(tx, params)
    offloads = any(jax.tree.leaves(on_host))

    def step(params: Any, state: Any, batch: Any) -> Any:
        if offloads:  # these devices take no arguments in host memory, so start by going there
            state = jax.tree.map(_send, state, on_host)
            params, state, batch = jax.lax.optimization_barrier((params, state, batch))
        return train(params, state, batch)

    shardings = jax.tree.map(lambda x: x.sharding, (params, state))
    donated = 0 if offloads else (0, 1)
    return compile_for(step, params, state, batch, donate_argnums=donated, out_shardings=shardings)


def compile_update(tx: Any, params: Any) -> Compiled:
    """A step whose gradient is an argument."""
    return compile_step(tx, params, params, lambda _, grads: grads)


def _abstract(x: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _send(x: jax.Array, to_host: bool) -> jax.Array:
    """XLA refuses to slice on the host what is still an argument, so send a new array."""
    return jax.device_put(x + 1, jax.memory.Space.Host) if to_host else x
