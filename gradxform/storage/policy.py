"""The storage policy: in how many bits, on which devices and in which memory a slot is kept."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.numerics import xla
from gradxform.numerics.dtypes import is_float, is_smaller, sizes, working_dtype
from gradxform.numerics.sharding import full_like, mesh_of, split, split_spec
from gradxform.storage import formats
from gradxform.storage.formats import Stored
from gradxform.storage.slot import Slot
from gradxform.trees.boxes import Names
from gradxform.trees.paths import FlatTree
from gradxform.trees.settings import Settings

SMALLEST_COMPRESSED_LEAF = 256


class Storage(Settings):
    """What `compress`, `shard_state` and `offload` set."""

    bits: int = 32
    axis: str | None = None
    on_host: bool = False

    def bits_of(self, slot: Slot) -> int:
        return self.bits if slot.compress else 32

    def dtype(self, slot: Slot, value: Any) -> Any:
        """The dtype that holds `slot`, for values of this shape and dtype."""
        dtype, bits = working_dtype(value), self.bits_of(slot)
        if jnp.issubdtype(dtype, jnp.complexfloating) and bits < 32:
            raise TypeError(
                "`compress` cannot store the state of complex parameters. "
                "Give them an uncompressed optimizer with `groups`."
            )
        if bits < 32 and not is_smaller(value.shape, SMALLEST_COMPRESSED_LEAF):
            return jnp.dtype(
                jnp.uint16 if bits == 16 else jnp.uint8 if slot.nonnegative else jnp.int8
            )
        if slot.dtype is None or bits < 32:
            return dtype
        if (dtype.kind == "c") != (slot.dtype.kind == "c"):
            raise TypeError(
                f"A {dtype} slot cannot be stored as {slot.dtype}. Leave its dtype out."
            )
        return slot.dtype

    def pack(self, slot: Slot, value: jax.Array, flat: FlatTree, fill: Any = None) -> Stored:
        """Store a slot's first value, or `fill` in the shape and sharding of `value`."""
        like = value if fill is None else jax.ShapeDtypeStruct(value.shape, fill.dtype)
        dtype = self.dtype(slot, like)
        split_vectors = dtype.itemsize == value.ndim == 1 and flat.cached(_has_few_vectors)
        return jax.tree.map(self.send, pack_array(self.split(value), dtype, split_vectors, fill))

    def split(self, x: jax.Array) -> jax.Array:
        """Shard a new array of state over the replicas."""
        if self.axis is None:
            return x
        self._check_mesh(mesh_of(x))
        return split(x, self.axis)

    def send(self, x: jax.Array) -> jax.Array:
        """Put an array of state in the memory where it lives."""
        return jax.device_put(x, jax.memory.Space.Host) if self.on_host and x.ndim else x

    def fetch(self, x: jax.Array) -> jax.Array:
        """Bring an array of state to the device."""
        return jax.device_put(x, jax.memory.Space.Device) if self.on_host and x.ndim else x

    def after(self, earlier: Any, slots: Any) -> Any:
        """Keep slots on the host until `earlier` ones are back, or XLA fetches all at once."""
        must_wait = self.on_host and slots and earlier
        return xla.after(earlier, slots) if must_wait else slots

    def put_back(self, stored: Stored) -> Stored:
        """Return an updated slot to where it lives. Its scale follows its data's sharding."""
        return jax.tree.map(self.send, stored._replace(data=self.share(stored.data)))

    def share(self, x: jax.Array) -> jax.Array:
        """The part of a gradient, parameter or slot that each replica works on.

        Types do not show how other automatic axes shard `x`, and a constraint would override them.
        On such a mesh the compiler propagates the sharding that `split` gave the state.
        """
        mesh = mesh_of(x)
        if self.axis is None or mesh.empty:
            return x
        self._check_mesh(mesh)
        is_known = self.axis in mesh.explicit_axes or mesh.size == mesh.shape[self.axis]
        return split(x, self.axis) if is_known else x

    def names(self, x: jax.Array, names: Names) -> Names:
        """The names in the Flax box of an array of state, given those that it has when whole."""
        return names if self.axis is None else split_spec(x.shape, names, mesh_of(x), self.axis)

    def _check_mesh(self, mesh: Any) -> None:
        if self.axis not in mesh.axis_names:
            raise ValueError(
                f"`shard_state` was given the axis '{self.axis}', but the mesh has the axes "
                f"{list(mesh.axis_names)}. Name one of those, and put the parameters on the mesh "
                "or call `init` and `update` under `jax.set_mesh`."
            )
        if self.axis in mesh.manual_axes:
            raise ValueError(f"Call `shard_state` outside the `shard_map` over '{self.axis}'.")


def _has_few_vectors(flat: FlatTree) -> bool:
    """Whether a scale for each element of each vector, such as a bias, costs under 2% in all."""
    shapes = [sizes(x) for x in flat.leaves.values() if is_float(x)]
    return 50 * sum(shape[0] for shape in shapes if len(shape) == 1) < sum(map(math.prod, shapes))


@jax.jit(static_argnames=("dtype", "split_vectors"))
def pack_array(value: jax.Array, dtype: Any, split_vectors: bool, fill: Any = None) -> Stored:
    """The nearest values that a format has. Filling here keeps a float32 copy out of memory."""
    value = value if fill is None else full_like(value, fill)
    stored = formats.encode(value, formats.blank(value, dtype, split_vectors), formats.TO_NEAREST)
    if dtype == jnp.uint8:  # squares round relative to their old codes, and from zeros 4% too high
        stored = formats.encode(value, stored, formats.TO_NEAREST)
    return stored._replace(data=full_like(value, stored.data))
