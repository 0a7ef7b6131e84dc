"""What the engine must do differently for arrays that span devices."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def varying_axes(x: jax.Array) -> tuple[str, ...]:
    """The `shard_map` axes along which `x` differs between devices."""
    return tuple(sorted(jax.typeof(x).manual_axis_type.varying))


def across_shards(collective: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    """Finish a local reduction with `lax.psum` or `lax.pmax`, if `x` differs between devices."""
    axes = varying_axes(x)
    return collective(x, axes) if axes else x


def require_whole(x: jax.Array, what: str) -> None:
    """Refuse one device's piece of an array where only the whole array gives the right result."""
    if axes := varying_axes(x):
        raise ValueError(
            f"{what} needs whole arrays, but under `shard_map` this leaf varies along {axes}. "
            "Average the gradients with `lax.pmean` first, or update outside `shard_map`."
        )


def sharded_like(x: jax.Array, other: jax.Array) -> jax.Array:
    """`x` with the sharding of `other`, which an explicit mesh makes part of an array's type."""
    sharding = jax.typeof(other).sharding
    return x if jax.typeof(x).sharding.spec == sharding.spec else jax.sharding.reshard(x, sharding)


def full_like(x: jax.Array, value: jax.Array) -> jax.Array:
    """`value` in the shape of `x` and on its devices, which `jnp.full_like` forgets under `jit`."""
    return jnp.where(False, jnp.real(x).astype(value.dtype), value)


def scalar_beside(x: jax.Array, value: jax.Array) -> jax.Array:
    """A scalar on the mesh of `x`. One that starts off the mesh makes the step trace twice."""
    return full_like(across_shards(lax.psum, jnp.sum(x)), value)
