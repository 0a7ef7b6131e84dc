"""Adding up repeated rows of a table. An index equal to the table's length is padding."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradxform.numerics.dtypes import widen
from gradxform.numerics.sharding import unsharded


@jax.jit(static_argnames="length")
def merged(indices: jax.Array, values: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """Each index once, with the sum of its values. Repeats become padding with values of zero."""
    indices, values = unsharded(indices), unsharded(widen(values))
    if not indices.size:
        return indices, values
    indices = jnp.where(indices < 0, indices + length, indices)
    indices = jnp.where((indices < 0) | (indices > length), length, indices)
    args = indices, values, length
    return lax.platform_dependent(*args, cpu=_merged_by_scatter, default=_merged_by_scan)


def _merged_by_scatter(indices: jax.Array, values: jax.Array, length: Any) -> tuple[Any, Any]:
    # XLA:CPU sorts one array several times faster than the pair that `jnp.unique` would sort.
    ordered = jnp.sort(indices, stable=False)
    first = jnp.searchsorted(ordered, indices, method="scan_unrolled")
    sums = jnp.zeros_like(values).at[jnp.where(indices < length, first, indices.size)]
    return _without_repeats(ordered, length), sums.add(values, mode="drop")


def _merged_by_scan(indices: jax.Array, values: jax.Array, length: Any) -> tuple[Any, Any]:
    """The same by a segmented scan, which adds in a fixed order.

    A GPU's scatter adds duplicates with atomics, in any order. Replicas would then get sums that
    differ in their last bits, and their tables would drift apart.
    """

    def add(later: Any, earlier: Any) -> tuple[jax.Array, jax.Array]:
        return earlier[0], earlier[1] + zero_rows_unless(later[0] == earlier[0], later[1])

    ordered, order = lax.sort_key_val(indices, jnp.arange(len(indices)))
    _, sums = lax.associative_scan(add, (ordered, values[order]), reverse=True)
    distinct = _without_repeats(ordered, length)
    return distinct, zero_rows_unless(distinct < length, sums)


def _without_repeats(ordered: jax.Array, length: Any) -> jax.Array:
    return jnp.where(jnp.append(False, ordered[1:] == ordered[:-1]), length, ordered)


def zero_rows_unless(flags: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(flags, range(1, x.ndim)), x, 0)
