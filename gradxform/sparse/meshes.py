"""Giving rows and indices the types that an explicit mesh or `shard_map` demands."""

from collections.abc import Iterable

import jax
from jax import lax

from gradxform.numerics.sharding import varying_axes


def replicated(x: jax.Array) -> jax.Array:
    """`x` whole on each device of the current mesh, where an explicit mesh types its sharding."""
    own, current = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
    mesh = own if current.empty else current
    if not own.explicit_axes and not mesh.explicit_axes:
        return x
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P()))


def varying(x: jax.Array, axes: Iterable[str]) -> jax.Array:
    """`x`, typed as differing between devices along these axes of a `shard_map`."""
    return lax.pcast(x, tuple(sorted({*axes} - {*varying_axes(x)})), to="varying")
