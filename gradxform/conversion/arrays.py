"""Moving one slot into the format and onto the devices that the new state has for it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.conversion.records import Entry
from gradxform.numerics.sharding import is_on_host
from gradxform.storage import codes
from gradxform.storage.formats import Stored
from gradxform.trees.paths import describe

_decode, _minifloats = jax.jit(lambda x: x.format.decode(x)), jax.jit(codes.minifloats)


def outline(x: Any) -> jax.ShapeDtypeStruct:
    """An array's shape, dtype and sharding. An uncommitted array gets no sharding."""
    is_free = isinstance(x, jax.Array) and not x.committed and not is_on_host(x)
    sharding = None if is_free else getattr(x, "sharding", None)
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def move(source: Entry, like: Stored) -> Stored:
    """A saved slot in the form of the outline `like`, bit for bit if its format is the same."""
    if source.get().format != like.format or "scales" in source.record.fields:
        return store(load(source, like.data.sharding), like)
    return jax.tree.map(lambda x, y: place(x, y.sharding), source.get(), like)


def load(source: Entry, sharding: Any) -> jax.Array:
    """A slot's values, in device memory with the sharding of the slot that they are for."""
    sharding = sharding and sharding.with_memory_kind("device")
    data, scale = source.get()
    if scale is None and data.dtype.itemsize == 1:
        raise ValueError(
            f"The saved `{source.field}` of {describe(source.path)} holds 8-bit codes, but their "
            "scales are missing. Restore the whole checkpoint, with no template."
        )
    data = place(data, sharding)
    scale = None if scale is None else place(scale, replicated(sharding))
    if scale is not None and "scales" in source.record.fields:
        return _minifloats(data) * scale  # Release 0.1.0 had one factor for all of a leaf's codes.
    return _decode(Stored(data, scale))


def store(value: jax.Array, like: Stored) -> Stored:
    """Encode `value` in the format of `like`, and put it on the same devices."""
    is_complex = like.data.dtype.kind == "c"  # optax's squares may be complex where ours are real.
    packed = like.format.pack(value if is_complex else jnp.real(value))
    # Without waiting here, the float32 values of many leaves would pile up in memory.
    return jax.block_until_ready(jax.tree.map(lambda x, y: place(x, y.sharding), packed, like))


def set_to(like: Any, value: Any) -> jax.Array:
    """`value`, with the dtype and on the devices of the array that it replaces."""
    is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
    return place(value if is_key else np.array(value, like.dtype), outline(like).sharding)


def replicated(sharding: Any) -> Any:
    return sharding.update(spec=jax.P()) if isinstance(sharding, jax.NamedSharding) else sharding


def place(x: Any, sharding: Any) -> jax.Array:
    if sharding is None and isinstance(x, jax.Array) and x.sharding.num_devices > 1:
        x = jax.device_get(x)  # Otherwise it would stay on its mesh, and pull the parameters there.
    stays_on_host = sharding is not None and sharding.memory_kind == "pinned_host"
    if isinstance(x, jax.Array) and is_on_host(x) and not stays_on_host:
        x = jax.device_put(x, jax.memory.Space.Device)  # On a CPU, a sharding cannot move it.
    return jax.device_put(x, sharding)
