"""The storage policy: in how many bits, on which devices and in which memory a slot is kept."""

from typing import Any

import jax

from gradxform.numerics.sharding import mesh_of, split, split_spec
from gradxform.storage.formats import Stored
from gradxform.storage.slot import Slot
from gradxform.trees.boxes import Names
from gradxform.trees.settings import Settings


class Storage(Settings):
    """What `compress`, `shard_state` and `offload` set."""

    bits: int = 32
    axis: str | None = None
    on_host: bool = False
    # The first dimension that replicas may split. It is 1 for a stack of layers, so that every
    # replica has a share of each layer when they are updated one at a time.
    first_split: int = 0

    def bits_of(self, slot: Slot) -> int:
        return self.bits if slot.compress else 32

    def split(self, x: jax.Array) -> jax.Array:
        """Shard a new array of state over the replicas."""
        if self.axis is None:
            return x
        self._check_mesh(mesh_of(x))
        return split(x, self.axis, self.first_split)

    def send(self, x: jax.Array) -> jax.Array:
        """Put an array of state in the memory where it lives."""
        return jax.device_put(x, jax.memory.Space.Host) if self.on_host and x.ndim else x

    def fetch(self, x: jax.Array) -> jax.Array:
        """Bring an array of state to the device."""
        return jax.device_put(x, jax.memory.Space.Device) if self.on_host and x.ndim else x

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
        return split(x, self.axis, self.first_split) if is_known else x

    def names(self, x: jax.Array, names: Names) -> Names:
        """The names in the Flax box of an array of state, given those that it has when whole."""
        if self.axis is None:
            return names
        return split_spec(x.shape, names, mesh_of(x), self.axis, self.first_split)

    def _check_mesh(self, mesh: Any) -> None:
        if self.axis not in mesh.axis_names:
            raise ValueError(
                f"`shard_state` was given the axis '{self.axis}', but the mesh has the axes "
                f"{list(mesh.axis_names)}. Name one of those, and put the parameters on the mesh "
                "or call `init` and `update` under `jax.set_mesh`."
            )
        if self.axis in mesh.manual_axes:
            raise ValueError(f"Call `shard_state` outside the `shard_map` over '{self.axis}'.")
