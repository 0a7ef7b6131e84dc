"""The primitives that read rows of a table, and which rows each one reads."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

DROPPED = -1  # the index of a row whose gradient is discarded

# The rows' indices, and the linear map from `table[indices]` to the result, up to a reshape.
Lookup = tuple[jax.Array, Callable[[jax.Array], jax.Array]]


def is_lookup(eqn: Any) -> bool:
    """Tell an equation that picks some rows of its first operand from one that needs them all."""
    if eqn.primitive.name not in _LOOKUPS:
        return False
    length = eqn.invars[0].aval.shape[0]
    if eqn.primitive.name == "gather":
        by_row = 0 in eqn.params["dimension_numbers"].start_index_map
        return by_row and eqn.params["slice_sizes"][0] < length
    return eqn.outvars[0].aval.shape[0] < length


def locate(eqn: JaxprEqn, shape: tuple[int, ...], indices: list[jax.Array]) -> Lookup:
    """The rows that a lookup's gradient goes to, in a table of this shape."""
    return _LOOKUPS[eqn.primitive.name](shape, *indices, **eqn.params)


def _slice(_: tuple[int, ...], *, start_indices: Any, limit_indices: Any, strides: Any) -> Lookup:
    rows, *rest = map(slice, start_indices, limit_indices, strides or [1] * len(start_indices))
    return jnp.arange(rows.start, rows.stop, rows.step, jnp.int32), lambda x: x[:, *rest]


def _dynamic_slice(shape: tuple[int, ...], *starts: jax.Array, slice_sizes: Any) -> Lookup:
    first, _ = _clamp(starts[0], shape[0] - slice_sizes[0])

    def read(rows: jax.Array) -> jax.Array:
        corner = (jnp.zeros_like(starts[0]), *starts[1:])
        return lax.dynamic_slice(rows, corner, slice_sizes, allow_negative_indices=False)

    return first + jnp.arange(slice_sizes[0], dtype=jnp.int32), read


def _gather(
    shape: tuple[int, ...],
    starts: jax.Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: tuple[int, ...],
    mode: lax.GatherScatterMode,
    **_: Any,
) -> Lookup:
    numbers, batch, height = dimension_numbers, starts.shape[:-1], slice_sizes[0]
    axes, column = numbers.start_index_map, numbers.start_index_map.index(0)
    limits = [[shape[axis] - slice_sizes[axis] for axis in axes]]
    starts, in_range = _clamp(starts.reshape(-1, len(axes)), limits)
    indices = starts[:, column, None] + jnp.arange(height, dtype=jnp.int32)[None]
    if mode != lax.GatherScatterMode.CLIP:  # `table[ids]` too: it clamps, but its gradient drops
        indices = jnp.where(in_range.all(axis=1, keepdims=True), indices, DROPPED)

    def read(rows: jax.Array) -> jax.Array:
        # Whole rows in their order need no gather, whose transpose would be a scatter.
        in_order = all(axis >= len(batch) for axis in numbers.offset_dims)
        if in_order and slice_sizes[1:] == shape[1:]:
            return rows
        renumbered = starts.at[:, column].set(height * lax.iota(jnp.int32, len(starts)))
        return lax.gather(rows, renumbered.reshape(*batch, -1), numbers, slice_sizes, mode="clip")

    return indices.ravel(), read


def _clamp(starts: jax.Array, limits: Any) -> tuple[jax.Array, jax.Array]:
    """Indices clamped to `[0, limits]` as int32, and whether each was in that range."""
    if starts.dtype.itemsize < 4:  # a limit need not fit in it
        starts = starts.astype(jnp.int32)
    clamped = jnp.clip(starts, 0, np.asarray(limits, starts.dtype))
    return clamped.astype(jnp.int32), clamped == starts


_LOOKUPS: dict[str, Callable[..., Lookup]] = {
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
}
