"""Noise on inputs or on weights."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradxform.numerics import random
from gradxform.numerics.arguments import Scalar, as_key, check_number
from gradxform.numerics.dtypes import is_array, is_float, is_half, widen
from gradxform.storage.rounding import round_stochastically
from gradxform.toolkit.inputs import as_array, to_numpy
from gradxform.trees.paths import FlatTree, PyTree, floats_in


def perturb(key: ArrayLike, tree: PyTree, std: Scalar) -> PyTree:
    """Add independent Gaussian noise of deviation `std` to each floating-point leaf of `tree`.

    Other leaves, such as labels and an Equinox layer's settings, are left alone. Dtypes are kept.

    >>> noisy = gx.perturb(0, {"x": jnp.zeros(10_000), "label": 3}, std=0.5)
    >>> round(float(noisy["x"].std()), 1), noisy["label"]
    (0.5, 3)
    """
    check_number("std", std, "[0, inf)")
    tree = jax.tree.map(_float_frame_to_array, tree)
    flat = FlatTree.of(tree)
    floats = {path: as_array(path or "tree", x) for path, x in floats_in(tree).items()}
    if flat.leaves and not floats:
        raise TypeError("`tree` has no floating-point leaf to perturb. Convert it to float32.")
    return flat.build(flat.leaves | _perturb(as_key(key), floats, std))


def _float_frame_to_array(leaf: Any) -> Any:
    if is_array(leaf) or not hasattr(leaf, "__array__"):
        return leaf
    array = to_numpy("tree", leaf)
    return array if is_float(array) else leaf


@jax.jit
def _perturb(key: jax.Array, leaves: dict[str, Any], std: jax.Array) -> dict[str, jax.Array]:
    seed = random.step_seed(0, jax.random.key_data(key))
    return {path: _add_noise(x, std, seed, random.name_seed(path)) for path, x in leaves.items()}


@jax.jit
def _add_noise(x: jax.Array, std: jax.Array, key: random.Seed, leaf: random.Seed) -> jax.Array:
    seed, wide = key + leaf, widen(x)
    noisy = wide + std.astype(wide.dtype) * random.normal(seed, wide)
    if is_half(x):
        dither = random.random_bits(seed + random.name_seed("rounding"), x)
        noisy = round_stochastically(x.dtype, noisy, dither)
    return jnp.astype(noisy, x.dtype)
