"""How a rule declares an array of state."""

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gradxform.numerics.arguments import Scalar
from gradxform.trees.settings import Settings


class Slot(Settings):
    """An array of state that a rule keeps for each parameter.

    Attributes:
        nonnegative: Marks a slot of squares. It stays real beside complex parameters, gets the
            sign bit's share of precision when compressed, and the rule sees no gradient too big
            to square.
        initial: The value before the first update: a number, or a function that takes an array of
            the slot's shape, such as `jnp.ones_like`.
        axes: The parameter's axes that the slot has, by default all. `(..., -2)` is a number for
            each row of a matrix, and `(..., -2, -2)` a square factor; `...` stands for the axes
            before the last two. The slot's shape, sharding and Flax names follow.
        dtype: A float dtype to store it in, rounded stochastically. The default is float32, or the
            parameter's if that is wider.
        compress: Whether `compress` applies to it.

    >>> gx.Slot(nonnegative=True, axes=(..., -2)).select((12, 768, 64))
    (12, 768)
    """

    nonnegative: bool = False
    initial: Scalar | Callable[[jax.Array], jax.Array] = 0.0
    axes: tuple[int | EllipsisType, ...] | None = None
    dtype: DTypeLike | None = None
    compress: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.axes, tuple | list | None):
            raise TypeError(f"A slot's `axes` must be a tuple, such as (0,), but is {self.axes!r}.")
        if self.dtype is not None:
            vars(self)["dtype"] = dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(self.dtype))
            if not jnp.issubdtype(dtype, jnp.inexact) or dtype.itemsize < 2:
                raise TypeError(
                    f"A slot's dtype must be a float of 16 bits or more, but is {dtype}. For 8 "
                    "bits, use `gx.compress`."
                )

    def select(self, per_axis: Sequence[Any]) -> tuple[Any, ...]:
        """The slot's shape from the parameter's, or likewise anything with an entry per axis."""
        if self.axes is None:
            return tuple(per_axis)
        rank = len(per_axis)
        axes = [a for axis in self.axes for a in (range(rank - 2) if axis is ... else [axis])]
        if not all(-rank <= axis < rank for axis in axes):
            raise ValueError(
                f"A slot has the axes {self.axes}, but its parameter has rank {rank}. Give the "
                "rule a `mask`, or define `slots_for`."
            )
        return tuple(per_axis[axis] for axis in axes)
