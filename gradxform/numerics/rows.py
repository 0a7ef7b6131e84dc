"""Reading and writing some rows of a table. An index equal to its length stands for no row."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradxform.numerics.dtypes import widen
from gradxform.numerics.sharding import explicit_sharding, unsharded


@jax.jit(static_argnames="length")
def merged(indices: jax.Array, values: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """Each row once, with the sum of its values. Spare places hold no row, and zeros."""
    indices, values = unsharded(indices), unsharded(widen(values))
    if not indices.size:
        return indices, values
    indices = jnp.where(indices < 0, indices + length, indices)
    indices = jnp.where((indices < 0) | (indices > length), length, indices)
    ordered, sums = lax.platform_dependent(indices, values, cpu=_scatter_sums, default=_scan_sums)
    is_spare = jnp.append(False, ordered[1:] == ordered[:-1]) | (ordered == length)
    return jnp.where(is_spare, length, ordered), jnp.where(_by_row(is_spare, sums), 0, sums)


def _scatter_sums(indices: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sorted indices, with each row's sum at its first place among them."""
    # XLA:CPU sorts one array several times faster than the pair that `jnp.unique` would sort.
    ordered = jnp.sort(indices, stable=False)
    first = jnp.searchsorted(ordered, indices, method="scan_unrolled")
    return ordered, jnp.zeros_like(values).at[first].add(values, mode="drop")


def _scan_sums(indices: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same by a segmented scan, which adds in a fixed order.

    A GPU's scatter adds duplicates with atomics, in any order. Replicas would then get sums that
    differ in their last bits, and their tables would drift apart.
    """

    def add(later: Any, earlier: Any) -> tuple[jax.Array, jax.Array]:
        is_same = _by_row(later[0] == earlier[0], later[1])
        return earlier[0], earlier[1] + jnp.where(is_same, later[1], 0)

    ordered, order = lax.sort_key_val(indices, jnp.arange(len(indices)))
    return ordered, lax.associative_scan(add, (ordered, values[order]), reverse=True)[1]


def _by_row(flags: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.expand_dims(flags, range(1, values.ndim))


def take(table: jax.Array, indices: Any) -> jax.Array:
    """Some rows. In place of no row it gives the last, which is faster than filling in zeros."""
    sharding = explicit_sharding(table)
    replicated = sharding and sharding.update(spec=jax.P())
    return table.at[indices].get(mode="clip", wrap_negative_indices=False, out_sharding=replicated)


def put(table: jax.Array, indices: Any, rows: jax.Array) -> jax.Array:
    return table.at[indices].set(
        rows, mode="drop", wrap_negative_indices=False, out_sharding=explicit_sharding(table)
    )
