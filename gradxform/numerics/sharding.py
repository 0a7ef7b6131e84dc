"""Arrays that span devices: on automatic and explicit meshes, and under `shard_map`."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import NamedSharding, P, lax


def mesh_of(x: Any) -> Any:
    """The abstract mesh of `x`, or else the current one. It is empty if there is neither."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.sharding.get_abstract_mesh() if mesh.empty else mesh


def spans_devices(x: jax.Array) -> bool:
    return mesh_of(x).size > 1


def is_on_host(x: Any) -> bool:
    return jax.typeof(x).memory_space == jax.memory.Space.Host


def varying_axes(x: jax.Array) -> tuple[str, ...]:
    """The `shard_map` axes along which `x` differs between devices."""
    return tuple(sorted(jax.typeof(x).manual_axis_type.varying))


def across_shards(collective: Callable[..., jax.Array], x: jax.Array, like: Any = 0) -> jax.Array:
    """Finish a local reduction with `lax.psum` or `lax.pmax`, where `x` varies but `like` not."""
    axes = tuple(axis for axis in varying_axes(x) if axis not in varying_axes(like))
    return collective(x, axes) if axes else x


def require_whole(x: jax.Array, what: str) -> None:
    """Refuse one device's piece of an array where only the whole array gives the right result."""
    if axes := varying_axes(x):
        raise ValueError(
            f"{what} needs whole arrays, but under `shard_map` this leaf varies along {axes}. "
            "Average the gradients with `lax.pmean` first, or update outside `shard_map`."
        )


def explicit_sharding(x: Any) -> NamedSharding | None:
    """The sharding in the type of `x`, if an explicit mesh splits it."""
    sharding = jax.typeof(x).sharding
    return sharding if any(sharding.spec) else None


def sharded_like(x: jax.Array, other: Any) -> jax.Array:
    """`x` with the sharding of `other`, which an explicit mesh makes part of an array's type."""
    if jax.typeof(x).sharding.spec == jax.typeof(other).sharding.spec:
        return x
    return jax.sharding.reshard(x, explicit_sharding(other) or NamedSharding(mesh_of(x), P()))


def without_repeats(spec: Sequence[Any]) -> tuple[Any, ...]:
    """`spec` with each entry kept only where it first occurs, as a square factor needs."""
    return tuple(None if entry in spec[:dim] else entry for dim, entry in enumerate(spec))


def with_spec(x: jax.Array, spec: Sequence[Any]) -> jax.Array:
    """`x` with this sharding in its type."""
    if tuple(jax.typeof(x).sharding.spec) == tuple(spec):
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh_of(x), P(*spec)))


def unsharded(x: jax.Array) -> jax.Array:
    """`x` replicated on an explicit mesh, which refuses to reshape or contract a sharded axis."""
    return jax.sharding.reshard(x, NamedSharding(mesh_of(x), P())) if explicit_sharding(x) else x


def replicated(x: jax.Array) -> jax.Array:
    """Like `unsharded`, but it also moves `x` from its own mesh, or none, to the current one."""
    own, current = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
    mesh = own if current.empty else current
    if not own.explicit_axes and not mesh.explicit_axes:
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, P()))


def varying(x: jax.Array, axes: Iterable[str]) -> jax.Array:
    """`x`, typed as differing between devices along these axes of a `shard_map`."""
    return lax.pcast(x, tuple(sorted({*axes} - {*varying_axes(x)})), to="varying")


def on_mesh(x: jax.Array) -> jax.Array:
    """`x` on the current explicit mesh, if there is one. A loop's carry cannot join it later."""
    is_off = jax.typeof(x).sharding.mesh.empty and mesh_of(x).explicit_axes
    return jax.sharding.reshard(x, P()) if is_off else x


def full_like(x: jax.Array, value: jax.Array) -> jax.Array:
    """`value` in the shape of `x` and on its devices, which `jnp.full_like` forgets under `jit`."""
    value = sharded_like(jnp.broadcast_to(value, x.shape), x) if value.ndim else value
    # Without the barrier, the GPU compiler folds the select away before it propagates shardings.
    return jnp.where(lax.optimization_barrier(False), jnp.real(x).astype(value.dtype), value)


@functools.partial(jax.jit, static_argnames="dtype")
def zero_beside(x: jax.Array, dtype: Any) -> jax.Array:
    """A scalar on the mesh of `x`. One that starts off the mesh makes the step trace twice."""
    return full_like(across_shards(lax.psum, jnp.sum(x)), jnp.zeros((), dtype))


def split_spec(
    shape: Sequence[int], spec: Sequence[Any], mesh: Any, axis: str, first: int
) -> tuple[Any, ...]:
    """`spec` with a mesh axis added to the earliest dimension from `first` on that it divides.

    A dimension that is not split yet is preferred. Early ones are better because a GPU needs two
    transposes to gather along a later one. A name that is not the mesh's, such as one of Flax's
    logical names, rules its dimension out.
    """
    spec = (*spec, *[None] * (len(shape) - len(spec)))
    names = [(*jax.tree.leaves(entry), axis) for entry in spec]

    def divides(dim: int) -> bool:
        sizes = [mesh.shape.get(name) for name in names[dim]]
        return all(sizes) and shape[dim] % math.prod(sizes) == 0

    dims = list(filter(divides, range(first, len(shape))))
    if not dims or axis in jax.tree.leaves(spec):
        return spec
    best = max(dims, key=lambda dim: spec[dim] is None)
    return (*spec[:best], names[best] if spec[best] else axis, *spec[best + 1 :])


def split(x: jax.Array, axis: str, first: int) -> jax.Array:
    """Give each device along a mesh axis its share of `x`. One that does not divide stays whole."""
    mesh = mesh_of(x)
    if not isinstance(x, jax.core.Tracer) and isinstance(getattr(x, "sharding", 0), NamedSharding):
        sharding: Any = x.sharding
        return jax.device_put(
            x, sharding.update(spec=P(*split_spec(x.shape, sharding.spec, mesh, axis, first)))
        )
    spec = split_spec(x.shape, jax.typeof(x).sharding.spec, mesh, axis, first)
    if axis in mesh.explicit_axes:
        return jax.sharding.reshard(x, NamedSharding(mesh, P(*spec)))
    if axis not in spec:
        return x
    if mesh.size > mesh.shape[axis] and x.ndim > 1:
        return _split_where_free(x, axis, first)
    spec = tuple(axis if entry == axis else P.UNCONSTRAINED for entry in spec)
    return _constrain(x, NamedSharding(mesh, P(*spec)))


def _split_where_free(x: jax.Array, axis: str, first: int) -> jax.Array:
    """Let the compiler add a mesh axis to a dimension that other automatic axes leave free.

    Types do not show which those are, and a constraint on the wrong one would replace its tensor
    parallelism. A sharded broadcast is only a hint, which XLA drops if the dimension is taken.
    """
    for dim, size in enumerate(x.shape[first:], first):
        if size % mesh_of(x).shape[axis] == 0:
            true = lax.optimization_barrier(jnp.ones(size, bool))
            true = _constrain(true, NamedSharding(mesh_of(x), P(axis)))
            x = lax.select(lax.broadcast_in_dim(true, x.shape, (dim,)), x, jnp.zeros_like(x))
    return x


def with_auto_axis(function: Callable[..., Any], axis: str | None, like: Any) -> Any:
    """Let the compiler shard a function, if `axis` is explicit. Its result is sharded as `like` is.

    On an explicit axis, code that did not ask for sharded arrays raises if it contracts them.
    """
    if not any(axis in mesh_of(x).explicit_axes for x in jax.tree.leaves(like)):
        return function
    mesh = next(mesh for x in jax.tree.leaves(like) if not (mesh := mesh_of(x)).empty)
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, jax.typeof(x).sharding.spec), like)
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)


def split_first_axis(x: jax.Array, axis: str) -> jax.Array:
    """Shard only the first dimension of `x`, whose length must divide."""
    sharding = NamedSharding(mesh_of(x), P(axis))
    is_explicit = axis in sharding.mesh.explicit_axes
    return (jax.sharding.reshard if is_explicit else _constrain)(x, sharding)


@functools.partial(jax.jit, static_argnames="axis")
def gathered(x: jax.Array, axis: str) -> jax.Array:
    """`x` replicated along one automatic mesh axis, and left to the compiler along the others.

    A sharding constraint cannot say that: it either fixes a dimension or frees it of every axis.
    """
    mesh = mesh_of(x)
    if axis not in mesh.auto_axes:
        return x
    return jax.shard_map(lambda x: x, mesh=mesh, in_specs=P(), out_specs=P(), axis_names={axis})(x)


_constrain = jax.jit(lax.with_sharding_constraint, static_argnums=1)
