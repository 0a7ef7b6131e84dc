"""Adding updates to parameters."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from gradxform.numerics import random, rows
from gradxform.numerics.dtypes import is_array, is_float, is_half
from gradxform.numerics.sharding import across_shards, mesh_of, sharded_like, spans_devices
from gradxform.numerics.windows import RowWindow
from gradxform.numerics.xla import sum_together
from gradxform.storage.rounding import round_stochastically
from gradxform.trees.arrays import all_jax_arrays, as_arrays, is_reference
from gradxform.trees.checks import check_gradients
from gradxform.trees.paths import FlatTree, Leaves, PyTree, is_hole
from gradxform.trees.rows import Rows

_SAMPLE_SIZE = 4096  # the number of a leaf's weights that go into the seed


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Add `updates` to `params`, keeping each parameter's dtype.

    This is `optax.apply_updates` in one compiled call. It also checks shapes, leaves a parameter
    whose update is `None` as it is, and writes to a `jax.Ref` in place.

    Half-precision parameters are rounded stochastically, so small steps count on average even if
    your code has scaled them. An update that an optimizer has rounded is applied exactly.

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
    half = {path: x for path, x in old.items() if is_float(x) and is_half(x)}
    with jax.numpy_dtype_promotion("standard"):
        steps |= _rounded({path: steps[path] for path in half}, half) if half else {}
        return flat.build(flat.leaves | optax.apply_updates(old, steps))


def _rounded(updates: dict[str, Any], params: Leaves) -> dict[str, Any]:
    """Updates, equal to these on average, that half-precision parameters can absorb exactly."""
    updates, params, indices = dict(updates), dict(params), {}
    for path, update in updates.items():
        if isinstance(update, Rows):
            table = params[path]
            indices[path], updates[path] = rows.merged(update.indices, update.values, len(table))
            params[path] = RowWindow(indices[path], len(table)).take(table)
    seed = _seed(updates, params)
    steps = {p: _round(updates[p], x, seed + random.name_seed(p)) for p, x in params.items()}
    return steps | {path: Rows(index, steps[path]) for path, index in indices.items()}


def _seed(updates: Leaves, params: Leaves) -> random.Seed:
    """There is no step count here, so the seed is a checksum of the weights.

    Every leaf takes part, since any of them may be frozen. A half-precision update has normally
    been rounded with a step count already, and a sample of its leaf saves a pass over the weights.
    A wider one may be tiny and the same at every step, so any weight that moves must count.
    """

    def hashed(path: str) -> jax.Array:
        x = _sample(params[path]) if is_half(updates[path]) else params[path]
        words = random.mix(_bits(x), random.GOLDEN)
        if is_half(updates[path]) and not spans_devices(x):
            return words
        return across_shards(lax.psum, words.sum(dtype=jnp.uint32))

    return random.step_seed(sum_together([hashed(path) for path in params]))


def _sample(x: jax.Array) -> jax.Array:
    """A grid of about `_SAMPLE_SIZE` elements, of which each device holds an equal share."""
    if not isinstance(x.size, int):  # a symbolic shape
        return x
    kept, strides = list(x.shape), [1] * x.ndim
    shards = [math.gcd(size, mesh_of(x).size or 1) for size in x.shape]
    while math.prod(kept) > _SAMPLE_SIZE:
        axes = [i for i, n in enumerate(shards) if kept[i] % (2 * n) == 0 or n == 1 < kept[i]]
        if not axes:
            break
        axis = max(axes, key=kept.__getitem__)
        kept[axis], strides[axis] = (kept[axis] + 1) // 2, 2 * strides[axis]
    return lax.slice(x, [0] * x.ndim, x.shape, strides)


@jax.jit
def _round(update: jax.Array, param: jax.Array, seed: random.Seed) -> jax.Array:
    update = update.astype(jnp.float32)
    start = sharded_like(param, update).astype(jnp.float32)
    # The dither depends on the weight's own bits too, so it changes even if the seed repeats.
    own = (_bits(start) ^ _bits(update)) >> 13
    dither = random.random_bits(seed, start) + own * random.GOLDEN
    end = round_stochastically(param.dtype, start + update, dither)
    # A step as large as its weight cannot vanish. If an optimizer has rounded it, the cast to half
    # precision may have moved it off its target, which rounding to the nearest value finds again.
    is_small = (jnp.abs(update) < jnp.abs(start)) & jnp.isfinite(start)
    return jnp.where(is_small, end - start, update)


def _bits(x: jax.Array) -> jax.Array:
    return lax.stop_gradient(x).astype(jnp.float32).view(jnp.uint32)
