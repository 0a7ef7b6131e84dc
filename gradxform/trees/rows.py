"""The gradient or the update of a table that is zero outside a few rows."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.numerics.sharding import explicit_sharding


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Rows:
    """Stands for `jnp.zeros_like(table).at[indices].add(values)`, without the zeros.

    `values` has the shape of `table[indices]`. Duplicate indices add up, negative ones count from
    the end, and those out of range are dropped. `table + rows` is the sum as an array.

    >>> jnp.zeros((3, 1)) + gx.Rows([2, 0, 2], [[1.0], [5.0], [1.0]])
    Array([[5.],
           [0.],
           [2.]], dtype=float32)
    """

    # PRNG keys have no arithmetic. A tree map that scales gradients, as optax's stages do, thus
    # raises an error, where it would turn integer indices into other indices.
    _sealed: Any
    values: Any

    __array_ufunc__ = None  # or NumPy would broadcast this as an object, and never call __radd__

    def __init__(self, indices: Any, values: Any) -> None:
        indices, values = _as_int32(indices), jnp.asarray(values)
        if values.shape[: indices.ndim] != indices.shape:
            raise ValueError(
                f"`Rows` needs one row of values for each index, but the indices have shape "
                f"{indices.shape} and the values {values.shape}."
            )
        words = indices.ravel().view(jnp.uint32)
        sealed = jax.random.wrap_key_data(jnp.stack([words, words], -1), impl="threefry2x32")
        values = values.reshape(indices.size, *values.shape[indices.ndim :])
        vars(self).update(_sealed=sealed, values=values)

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def indices(self) -> jax.Array:
        return jax.random.key_data(self._sealed)[..., 0].view(jnp.int32)

    def __radd__(self, table: Any) -> jax.Array:
        table = jnp.asarray(table)
        values, sharding = self.values.astype(table.dtype), explicit_sharding(table)
        return table.at[self.indices].add(values, mode="drop", out_sharding=sharding)

    def __repr__(self) -> str:
        indices = self.indices if isinstance(self._sealed, jax.Array) else self._sealed
        return f"Rows(indices={indices!r}, values={self.values!r})"

    def tree_flatten_with_keys(self) -> tuple[Any, None]:
        key = jax.tree_util.GetAttrKey
        return ((key("indices"), self._sealed), (key("values"), self.values)), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> Self:
        self = object.__new__(cls)
        vars(self).update(zip(("_sealed", "values"), children, strict=True))
        return self


def _as_int32(indices: Any) -> jax.Array:
    """Indices too large for int32 stay out of range, and do not wrap around into it."""
    indices = indices if isinstance(indices, jax.Array) else np.asarray(indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        if indices.size:
            raise TypeError(f"The indices of `Rows` must be integers, but are {indices.dtype}.")
    elif not np.can_cast(indices.dtype, np.int32):
        limits = np.array([max(np.iinfo(indices.dtype).min, -(2**31)), 2**31 - 1], indices.dtype)
        indices = indices.clip(*limits)
    return jnp.asarray(indices.astype(np.int32))
