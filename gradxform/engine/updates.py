"""Adding updates to parameters."""

import jax
import jax.numpy as jnp
import optax

from gradxform.numerics import random
from gradxform.numerics.dtypes import is_array, is_float, is_half
from gradxform.numerics.sharding import across_shards
from gradxform.storage.rounding import representable_update
from gradxform.trees.arrays import all_jax_arrays, as_arrays, is_reference
from gradxform.trees.checks import check_gradients
from gradxform.trees.paths import FlatTree, Leaves, PyTree, is_hole


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Add `updates` to `params`, keeping each parameter's dtype.

    This is `optax.apply_updates` in one compiled call. It also checks shapes, leaves a parameter
    whose update is `None` as it is, writes to a `jax.Ref` in place, and rounds stochastically
    where a half-precision parameter gets a wider update.

    >>> gx.apply_updates({"w": jnp.ones(2)}, {"w": jnp.array([0.5, -0.5])})
    {'w': Array([1.5, 0.5], dtype=float32)}
    """
    if all_jax_arrays((params, updates)):
        return _apply_updates(params, updates)
    flat, new = FlatTree.of(params), FlatTree.of(_apply_updates(*as_arrays((params, updates))))
    leaves = dict(flat.leaves)
    for path, update in FlatTree.of(updates).leaves.items():
        if (is_array(update) or update) and not is_hole(new.leaves.get(path)):
            if is_reference(leaves[path]):
                leaves[path][...] = new.leaves[path]
            else:
                leaves[path] = new.leaves[path]
    return flat.build(leaves)


@jax.jit
def _apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    flat, changes = FlatTree.of(params), FlatTree.of(as_arrays(updates))
    check_gradients(changes, flat, "update")
    steps = {path: x for path, x in changes.leaves.items() if not is_hole(x)}
    old = {path: flat.leaves[path] for path in steps}
    with jax.numpy_dtype_promotion("standard"):
        return flat.build(flat.leaves | optax.apply_updates(old, steps | _rounded(steps, old)))


def _rounded(updates: Leaves, params: Leaves) -> Leaves:
    """Round the wide updates of half-precision parameters. One that is rounded stays as it is.

    There is no step count here, so the seed is a checksum that changes when any weight does.
    """
    half = {p: x for p, x in params.items() if is_float(x) and is_half(x)}
    half = {p: x for p, x in half.items() if is_array(updates[p]) and not is_half(updates[p])}
    if not half:
        return {}
    sums = (x.view(jnp.uint16).sum(dtype=jnp.uint32) for x in half.values())
    seed = random.step_seed(sum(across_shards(jax.lax.psum, x) for x in sums))
    return {
        path: representable_update(updates[path], x, updates[path], seed, random.name_seed(path))
        for path, x in half.items()
    }
