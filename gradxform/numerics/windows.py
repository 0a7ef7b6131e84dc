"""Windows: parts of a leaf along its first axis, which can be updated without the rest.

A window knows where it lies in the leaf. It therefore gets the noise and the rounding that the same
elements would get as part of the whole.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from gradxform.numerics.rows import zero_rows_unless
from gradxform.numerics.sharding import explicit_sharding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowWindow:
    """Some rows of a table of `length` rows. An index equal to `length` is padding."""

    indices: jax.Array
    length: int = dataclasses.field(metadata={"static": True})

    def take(self, x: jax.Array) -> jax.Array:
        """Padding gets the table's last row, which is faster than filling in zeros."""
        sharding = explicit_sharding(x)
        replicated = sharding and sharding.update(spec=jax.P())
        rows = x.at[self.indices]
        return rows.get(mode="clip", wrap_negative_indices=False, out_sharding=replicated)

    def put(self, x: jax.Array, part: jax.Array) -> jax.Array:
        rows, sharding = x.at[self.indices], explicit_sharding(x)
        return rows.set(part, mode="drop", wrap_negative_indices=False, out_sharding=sharding)

    def positions(self, part: jax.Array) -> jax.Array | None:
        """The index in the whole of each row of `part`, if it has this window's rows."""
        return self.indices if part.shape[:1] == self.indices.shape else None

    def zero_padding(self, part: jax.Array) -> jax.Array:
        return zero_rows_unless(self.indices < self.length, part)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerWindow:
    """One of a stack of `length` layers. Its arrays keep their first axis.

    An array may have several entries for each layer, such as one for each expert's matrix.
    """

    index: jax.Array
    length: int = dataclasses.field(metadata={"static": True})

    def take(self, x: jax.Array) -> jax.Array:
        size = len(x) // self.length
        if not size:  # all layers share it by broadcasting
            return x
        return lax.dynamic_slice_in_dim(x, self.index * size, size, allow_negative_indices=False)

    def put(self, x: jax.Array, part: jax.Array) -> jax.Array:
        start = self.index * len(part)
        return lax.dynamic_update_slice_in_dim(x, part, start, 0, allow_negative_indices=False)

    def positions(self, part: jax.Array) -> jax.Array | None:
        """The index in the whole of each entry along the first axis of `part`."""
        return self.index * len(part) + lax.iota(jnp.int32, len(part)) if part.ndim else None

    def zero_padding(self, part: jax.Array) -> jax.Array:
        return part


Window = RowWindow | LayerWindow
