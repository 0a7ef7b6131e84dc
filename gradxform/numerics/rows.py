"""Reading and writing some rows of a table. An index equal to its length stands for no row."""

from typing import Any

import jax
import jax.numpy as jnp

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
    # XLA:CPU sorts one array several times faster than the pair that `jnp.unique` would sort.
    ordered = jnp.sort(indices, stable=False)
    first = jnp.searchsorted(ordered, indices, method="scan_unrolled")
    sums = jnp.zeros_like(values).at[jnp.where(indices < length, first, indices.size)]
    is_repeat = jnp.append(False, ordered[1:] == ordered[:-1])
    return jnp.where(is_repeat, length, ordered), sums.add(values, mode="drop")


def take(table: jax.Array, indices: Any) -> jax.Array:
    """Some rows. In place of no row it gives the last, which is faster than filling in zeros."""
    sharding = explicit_sharding(table)
    replicated = sharding and sharding.update(spec=jax.P())
    return table.at[indices].get(mode="clip", wrap_negative_indices=False, out_sharding=replicated)


def put(table: jax.Array, indices: Any, rows: jax.Array) -> jax.Array:
    return table.at[indices].set(
        rows, mode="drop", wrap_negative_indices=False, out_sharding=explicit_sharding(table)
    )
