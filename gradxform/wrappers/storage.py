"""Optimizer state that takes less of a device's memory: compressed, sharded or on the host."""

from typing import Any

from gradxform.engine.stage import Stage
from gradxform.interop.optax_stage import CANNOT_COMPRESS, OptaxStage
from gradxform.interop.transformation import Transform, as_stage, transformation
from gradxform.numerics.arguments import check_count
from gradxform.storage.policy import Storage
from gradxform.trees.paths import map_nodes


@transformation
def compress(tx: Transform, bits: int) -> Stage:
    """Store every slot of `tx` in 16 or 8 bits. Arithmetic stays in float32.

    Leaves of fewer than 256 elements, and the buffer of `accumulate`, stay in float32.

    >>> gx.compress(gx.adamw(), bits=8).init(jnp.ones(1000)).nu.nbytes
    1000
    """
    check_count("bits", bits)
    if bits not in (8, 16):
        raise ValueError(f"`bits` must be 16 or 8, but is {bits}.")
    if isinstance(as_stage(tx), OptaxStage):
        raise TypeError(CANNOT_COMPRESS)
    return _stored(tx, bits=int(bits))


@transformation
def shard_state(tx: Transform, axis: str) -> Stage:
    """Split every slot of `tx` over the replicas along a mesh axis (ZeRO-1).

    Each replica updates its share, and its share of Muon's and SOAP's matrices. Parameters and
    updates keep their sharding, and a leaf that does not divide stays whole.

    >>> with jax.set_mesh(jax.make_mesh((4,), ("data",))):
    ...     state = gx.shard_state(gx.adam(), "data").init(jnp.ones((8, 2)))
    >>> state.mu.addressable_data(0).shape
    (2, 2)
    """
    if not isinstance(axis, str):
        raise TypeError(f"`axis` must be the name of one mesh axis, but is {axis!r}.")
    return _stored(tx, axis=axis)


@transformation
def offload(tx: Transform) -> Stage:
    """Keep every slot of `tx` in the host's memory. Slots visit the device a leaf at a time.

    >>> gx.offload(gx.adam()).init(jnp.ones(4)).mu.sharding.memory_kind
    'pinned_host'
    """
    return _stored(tx, on_host=True)


def _stored(tx: Any, **policy: Any) -> Stage:
    return map_nodes(lambda x: x.replace(**policy), lambda x: isinstance(x, Storage), as_stage(tx))
