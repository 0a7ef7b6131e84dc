"""`jax.value_and_grad` for models with large embedding tables."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradxform.jaxprs.losses import check_is_function, trace_loss
from gradxform.numerics.dtypes import is_float
from gradxform.numerics.sharding import varying, varying_axes
from gradxform.sparse.activity import Activity
from gradxform.sparse.interpreter import ByLookup, Interpreter, Table
from gradxform.sparse.lookups import DROPPED
from gradxform.trees.masks import Pattern
from gradxform.trees.paths import FlatTree, Leaves, PyTree, describe, floats_in
from gradxform.trees.rows import Rows


def value_and_sparse_grad(
    loss_fn: Callable[..., Any], pattern: str | Sequence[str], has_aux: bool = False
) -> Callable[..., tuple[Any, PyTree]]:
    """As `jax.value_and_grad`, but the gradient of each leaf that matches `pattern` is `Rows`.

    The loss may read rows of those tables by indexing or `jnp.take`, as embedding layers do, also
    under `jit`, `vmap`, `scan`, `remat` and a `cond` whose predicate is not batched. Any other use
    that has a gradient, as with tied weights, is an error. Leaves that are not floats get `None`.
    `loss_fn` is traced as under `jit`, so it cannot branch in Python on the value of an array.

    >>> params = {"table": jnp.ones((1000, 2)), "scale": 3.0}
    >>> def loss(params, ids):
    ...     return params["scale"] * params["table"][ids].sum()
    >>> value, grads = gx.value_and_sparse_grad(loss, "table")(params, jnp.array([7, 500]))
    >>> print(value, grads["scale"], grads["table"].indices, grads["table"].values.tolist())
    12.0 4.0 [  7 500] [[3.0, 3.0], [3.0, 3.0]]
    """
    check_is_function(loss_fn)
    mask = Pattern.of(pattern)

    @functools.wraps(loss_fn)
    def value_and_grad(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        flat, floats = FlatTree.of(params), floats_in(params)
        named = _tables(flat, mask)
        # Flax broadcasts a table of one row, with no lookup. Its dense gradient is that row.
        tables = {path: table for path, table in named.items() if len(table) > 1}

        jaxpr, rebuild = trace_loss(loss_fn, flat, floats, args, kwargs, has_aux)
        activity = Activity(jaxpr)

        def perturbed(dense: Leaves, perturbations: ByLookup) -> tuple[Any, tuple[Any, ByLookup]]:
            interpreter = Interpreter(tables, activity, perturbations)
            inputs = [Table(path) if path in tables else dense[path] for path in floats]
            outputs, indices = interpreter.run((), jaxpr, inputs)
            loss, *rest = [jnp.asarray(interpreter.array(x)) for x in outputs]
            return loss, (rest, indices)

        dense = {path: x for path, x in floats.items() if path not in tables}
        _, (_, shapes) = jax.eval_shape(perturbed, dense, {})
        zeros = {key: _zero_rows(tables[key[0]], x) for key, x in shapes.items()}
        differentiate = jax.value_and_grad(perturbed, argnums=(0, 1), has_aux=True)
        (loss, (rest, indices)), (grads, values) = differentiate(dense, zeros)
        for path, table in named.items():
            if path in tables:
                grads[path] = _join(table, [(indices[k], values[k]) for k in zeros if k[0] == path])
            else:
                grads[path] = Rows(jnp.arange(len(table)), grads[path])
        return ((loss, rebuild(rest)) if has_aux else loss), flat.build(grads)

    return value_and_grad


def _tables(flat: FlatTree, pattern: Pattern) -> Leaves:
    chosen = pattern.select(flat)
    tables = {path: x for path, x in flat.leaves.items() if path in chosen and x is not None}
    for path, x in tables.items():
        if not is_float(x) or not x.ndim:
            raise TypeError(
                f"The pattern '{pattern}' matches {describe(path)}, which is not an array of "
                "floats with rows. Narrow the pattern to the embedding tables."
            )
    return {path: jnp.asarray(x) for path, x in tables.items()}


def _zero_rows(table: jax.Array, indices: Any) -> jax.Array:
    """Zeros like `table[indices]`. Unless they vary alike, `shard_map` sums their gradient."""
    zeros = jnp.zeros((*indices.shape, *table.shape[1:]), table.dtype)
    return varying(zeros, varying_axes(indices))


def _join(table: jax.Array, lookups: list[tuple[jax.Array, jax.Array]]) -> Rows:
    """One `Rows` from the indices and values of all of a table's lookups."""

    def flat(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        x = x.reshape(shape)
        # Under `shard_map`, the gradient of a shared table holds the rows of every device.
        axes = tuple(axis for axis in varying_axes(x) if axis not in varying_axes(table))
        return lax.all_gather(x, axes, tiled=True, to="invarying") if axes else x

    none = varying(jnp.zeros(0, jnp.int32), varying_axes(table))
    lookups = lookups or [(none, _zero_rows(table, none))]
    indices = jnp.concatenate([flat(i, (i.size,)) for i, _ in lookups])
    values = jnp.concatenate([flat(v, (i.size, *table.shape[1:])) for i, v in lookups])
    is_dropped = (indices == DROPPED) | (indices >= len(table))
    values = jnp.where(jnp.expand_dims(is_dropped, range(1, values.ndim)), 0, values)
    return Rows(jnp.where(is_dropped, len(table), indices), values)
