"""The gradient or the update of a table that is zero outside a few rows."""

import dataclasses
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike

from gradxform.numerics.sharding import explicit_sharding


def _not_random(*_: Any) -> NoReturn:
    raise TypeError("The indices of `Rows` are not a random key.")


# The indices are stored as PRNG keys, which have no arithmetic. A tree map that scales gradients,
# as optax's stages do, then raises an error instead of turning the indices into other indices.
# JAX's message shows the tag.
_INDICES = define_prng_impl(
    key_shape=(1,),
    seed=_not_random,
    split=_not_random,
    random_bits=_not_random,
    fold_in=_not_random,
    name="gradxform_rows",
    tag="indices of gx.Rows",
)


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

    `Rows` can be added to each other, and multiplied or divided by a scalar. A sum holds the rows
    of both terms. To use these operators in `jax.tree.map`, make `Rows` a leaf with `is_leaf`.

    >>> (gx.Rows([0], [2.0]) + gx.Rows([1], [4.0])) / 2
    Rows(indices=Array([0, 1], dtype=int32), values=Array([1., 2.], dtype=float32))
    """

    _sealed: Any
    values: Any

    __array_ufunc__ = None  # makes NumPy call `__radd__` instead of broadcasting over an object

    def __init__(self, indices: Any, values: Any) -> None:
        indices, values = _as_int32(indices), jnp.asarray(values)
        if values.shape[: indices.ndim] != indices.shape:
            raise ValueError(
                f"`Rows` needs one row of values for each index, but the indices have shape "
                f"{indices.shape} and the values {values.shape}."
            )
        sealed = jax.random.wrap_key_data(indices.ravel().view(jnp.uint32)[:, None], impl=_INDICES)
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

    def __add__(self, other: "Rows | ArrayLike") -> Any:
        """The sum with other `Rows` is `Rows`, and the sum with a table is an array."""
        if isinstance(other, int) and other == 0:  # where Python's `sum` starts
            return self
        if isinstance(other, Rows):
            return _concatenate(self, other)
        table = jnp.asarray(other)
        if not table.ndim:
            raise TypeError("`Rows` can be added to other `Rows` or to a table, not to a scalar.")
        values, sharding = self.values.astype(table.dtype), explicit_sharding(table)
        return table.at[self.indices].add(values, mode="drop", out_sharding=sharding)

    def __mul__(self, factor: ArrayLike) -> Self:
        return self.tree_unflatten(None, (self._sealed, self.values * _scalar(factor)))

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> Self:
        return self.tree_unflatten(None, (self._sealed, self.values / _scalar(divisor)))

    def __neg__(self) -> Self:
        return self * -1

    def __sub__(self, other: "Rows | jax.Array") -> Any:
        return self + -other

    def __rsub__(self, other: ArrayLike) -> Any:
        return -self + other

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


def _concatenate(*terms: Rows) -> Rows:
    flat = [Rows(x.indices, x.values) for x in terms]  # `vmap` may have stacked several
    if len(shapes := {x.values.shape[1:] for x in flat}) > 1:
        raise ValueError(f"Only `Rows` of one table can be added, but these have shapes {shapes}.")
    indices, values = zip(*((x.indices, x.values) for x in flat), strict=True)
    return Rows(jnp.concatenate(indices), jnp.concatenate(values))


def _scalar(factor: Any) -> Any:
    if isinstance(factor, Rows) or np.ndim(factor):
        raise TypeError(
            "`Rows` can be multiplied or divided only by a scalar. For anything else, make them "
            "dense first: `jnp.zeros_like(table) + rows`."
        )
    return factor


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
