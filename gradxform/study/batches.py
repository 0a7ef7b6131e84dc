"""One pass over weighted examples, in batches of a single shape."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.numerics.dtypes import widen
from gradxform.study.trees import as_examples, count_examples, is_traced, take
from gradxform.toolkit.inputs import Names

Carry = TypeVar("Carry")


class Examples(NamedTuple):
    """Data, and one weight for each example (`None` for equal weights)."""

    data: Any
    weights: jax.Array | None

    @property
    def size(self) -> int:
        return count_examples(self.data)


def weigh(
    name: str, data: Any, weights_name: str, weights: Any, names: tuple[Names, ...]
) -> Examples:
    """Check data and its weights. Examples known to have no weight are removed."""
    data, size = as_examples(name, data, names)
    if weights is None:
        return Examples(data, None)
    if np.shape(weights) != (size,):
        raise ValueError(
            f"`{weights_name}` has shape {np.shape(weights)}, but `{name}` has {size} examples. "
            "Pass one weight for each."
        )
    if is_traced(weights):
        # A traced weight cannot be refused. NaN makes the run report that it diverged.
        weights = widen(weights)
        return Examples(data, jnp.where(weights < 0, jnp.nan, weights))
    weights = np.asarray(weights, float)
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
        raise ValueError(
            f"`{weights_name}` must be finite, non-negative and not all zero, but range from "
            f"{weights.min()} to {weights.max()}."
        )
    examples = Examples(data, jnp.asarray(weights / weights.max()))
    return examples if weights.all() else take(examples, np.flatnonzero(weights))


def fold_batches(
    step: Callable[[Carry, Any, jax.Array, jax.Array], Carry],
    carry: Carry,
    examples: Examples,
    batch_size: int,
    order: jax.Array,
) -> Carry:
    """Run `carry = step(carry, batch, shares, index)` on each batch, taking the rows in `order`.

    `shares @ losses` is the batch's estimate of the weighted mean loss. Every example has its
    share once, and that share does not depend on what else is in its batch.

    A short last batch is filled with examples from the start of the pass, at a share of zero.
    Batch statistics thus always come from a full batch of real examples, and there is one shape to
    compile. An example of weight zero is in no batch at all.
    """
    size = examples.size
    batch_size = min(batch_size, size)
    count: Any = size
    weights = examples.weights
    if weights is not None:
        count = jnp.count_nonzero(weights)
        order = order[jnp.flatnonzero(weights[order], size=size)]
        weights = weights / weights.sum() * count.astype(weights.dtype)

    def run_batch(index: jax.Array, carry: Carry) -> Carry:
        positions = index * batch_size + jnp.arange(batch_size)
        rows = order[positions % count]
        shares = jnp.where(positions < count, 1.0 if weights is None else weights[rows], 0.0)
        shares /= jnp.minimum(batch_size, count).astype(shares.dtype)
        return step(carry, take(examples.data, rows), shares, index)

    return jax.lax.fori_loop(0, -(-count // batch_size), run_batch, carry)
