"""Slots for a leaf that has grown at the end of one axis, as a table does with its vocabulary."""

from typing import Any

import jax
import jax.numpy as jnp

from gradxform.conversion import arrays
from gradxform.conversion.records import Entry
from gradxform.matrices.kinds import classify
from gradxform.trees.paths import FlatTree

# The running means of squares that divide a step. Late in a run, zeros in these would make Adam's
# steps up to 6.6 times too long, so new entries start at this multiple of the largest old one. A
# multiple of 16 allows for gradients four times the largest RMS so far. Factors that also scale
# the old entries' steps get no such margin. In any other slot, new entries start as in `init`.
_MARGINS = {
    **dict.fromkeys(("nu", "variance", "v", "v_col", "rotated_nu"), 16),
    **dict.fromkeys(("v_row", "left", "right"), 1),
}


def has_grown(source: Entry, target: Entry, shape: tuple[int, ...], flat: FlatTree) -> bool:
    """Whether a slot's new `shape` can be put down to entries that were appended to its leaf."""
    old, unit = source.get().data.shape, target.unit
    if len(old) != len(shape) or any(a > b for a, b in zip(old, shape, strict=True)):
        return False
    axis, *others = (i for i, size in enumerate(shape) if size != old[i])
    if unit and (matrix := unit.matrix):
        if unit.slots[target.name].axes is not None:  # A factor grows only if the momentum does.
            momenta = [x for x in source.record.slots[source.path] if x.name == "rotated_mu"]
            return any(x.get().data.shape != unit.leaf.shape for x in momenta)
        if len(shape) > 2 or matrix.splits > 1 or (matrix.bias and axis in matrix.inputs):
            return False  # The new entries would not come last in the matrix.
    is_hidden = flat.cached(classify)[target.path].kind == "matrix"
    return not others and (not is_hidden or old[axis] == max(old))


def extended(source: Entry, target: Entry, sharding: Any) -> jax.Array:
    """A saved slot's values, followed by those for the new entries."""
    old, new = (arrays.load(entry, arrays.replicated(sharding)) for entry in (source, target))
    if source.name in _MARGINS:
        largest = _MARGINS[source.name] * jnp.abs(old).max(initial=0)
        if source.name in ("left", "right") and old.ndim == 3:  # a square factor's eigenvalues
            largest *= jnp.eye(new.shape[-1])
        new = jnp.maximum(abs(new), largest)
    return new.astype(old.dtype).at[tuple(map(slice, old.shape))].set(old)
