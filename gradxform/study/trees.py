"""Pytrees of examples and of models: checking, indexing and mapping over them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.toolkit.inputs import Names, as_arrays, is_text


def as_examples(name: str, data: Any, names: tuple[Names, ...]) -> tuple[Any, int]:
    """Return `as_arrays(name, data, names)`, and the number of examples that all of them hold."""
    shapes = {
        name + jax.tree_util.keystr(path): np.shape(leaf)
        for path, leaf in jax.tree.leaves_with_path(data)
    }
    if not shapes:
        raise ValueError(f"`{name}` holds no arrays. Pass an array or a tuple such as `(x, y)`.")
    first, first_shape = next(iter(shapes.items()))
    for path, shape in shapes.items():
        if not shape or not shape[0]:
            raise ValueError(
                f"`{path}` has shape {shape}, so it holds no examples. Pass arrays (not lists) "
                "with the examples along the first axis."
            )
        if shape[0] != first_shape[0]:
            raise ValueError(
                f"`{first}` has shape {first_shape}, but `{path}` has {shape}. "
                "Every array needs the same number of examples along its first axis."
            )
    return as_arrays(name, data, names), first_shape[0]


def as_pair(name: str, data: Any) -> tuple[Any, Any]:
    """Require inputs and targets. The targets may be a list."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"`{name}` must be a pair `(x, y)`, but is a {type(data).__name__}.")
    return data[0], list_to_array(data[1])


def list_to_array(values: Any) -> Any:
    """Make one array of a list, which would otherwise count as a pytree of scalars."""
    if not isinstance(values, list | tuple | range):
        return values
    if is_traced(values):
        return jnp.asarray(values)
    array = np.asarray(values)
    return np.array(values, object) if is_text(array) else array  # keeps NaN from becoming "nan"


def count_examples(data: Any) -> int:
    return len(jax.tree.leaves(data)[0])


def check_predictions(shape: tuple[int, ...], targets: jax.Array) -> None:
    """Require predictions that can be subtracted from `targets` without broadcasting."""
    if shape != targets.shape:
        raise ValueError(
            f"`predict` returns shape {shape}, but the targets have {targets.shape}. "
            "Reshape one to match the other."
        )


def take(tree: Any, index: Any) -> Any:
    """Index the first axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def map_in_chunks(fn: Callable[[Any], Any], xs: Any, chunk_size: int) -> Any:
    """Apply `vmap(fn)` to at most `chunk_size` rows of `xs` at a time.

    The chunks are equal, the last filled with repeats, so `fn` compiles once. `lax.map` with a
    `batch_size` would compile it again for the remainder.
    """
    size = count_examples(xs)
    chunks = math.ceil(size / chunk_size)
    rows = np.resize(np.arange(size), (chunks, math.ceil(size / chunks)))
    results = jax.lax.map(jax.vmap(fn), take(xs, rows))
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:size], results)
