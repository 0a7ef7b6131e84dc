"""Refusing a loss that compares every prediction with every target.

Predictions of shape (n,) and targets of shape (n, 1) broadcast to (n, n). After a mean, the
result's shape no longer shows it, so the check reads the loss's jaxpr.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from gradxform.jaxprs.interpreter import interpret
from gradxform.study.trees import count_examples

ELEMENTWISE = {
    *("add", "sub", "mul", "div", "pow", "max", "min"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor"),
}


class Origin(NamedTuple):
    """Where a value that depends on the examples comes from."""

    arrays: frozenset[int]  # the arrays of the batch that reach it
    was_vector: bool = False  # it got the shape (1, n) or (n, 1) from (n,)


def check_broadcasts(losses: Callable[[Any], Any], batch: Any) -> None:
    """Raise if `losses(batch)` broadcasts a vector of the examples against a column of them."""
    size = count_examples(batch)
    if size > 1:
        jaxpr = jax.make_jaxpr(losses)(batch)
        origins = [Origin(frozenset([i])) for i in range(len(jaxpr.in_avals))]
        interpret(jaxpr, origins, functools.partial(_follow, size))


def _follow(size: int, eqn: Any, sources: list[Any]) -> list[Any]:
    """Return the `Origin` of each output of an equation that the examples reach."""
    inputs = zip(eqn.invars, sources, strict=True)
    operands = [(_shape(v), x) for v, x in inputs if isinstance(x, Origin)]
    if not operands:
        return [None] * len(eqn.outvars)
    if eqn.primitive.name in ELEMENTWISE or eqn.params.get("name") == "_where":
        _check_operands(operands, size)
    if (called := _called_jaxpr(eqn)) is not None:
        return interpret(called, sources, functools.partial(_follow, size))
    arrays = frozenset[int]().union(*(origin.arrays for _, origin in operands))
    was_vector = _shape(eqn.invars[0]) == (size,) or any(x.was_vector for _, x in operands)
    return [Origin(arrays, was_vector and _shape(v) in ((1, size), (size, 1))) for v in eqn.outvars]


def _check_operands(operands: list[tuple[Any, Origin]], size: int) -> None:
    """A pairwise loss, `a[:, None] - b`, is one whose two sides come from the same data."""
    rows = [x for shape, x in operands if shape == (size,) or (shape == (1, size) and x.was_vector)]
    columns = [x for shape, x in operands if shape == (size, 1)]
    for row, column in itertools.product(rows, columns):
        if not column.was_vector or row.arrays.isdisjoint(column.arrays):
            raise ValueError(
                f"`loss_fn` broadcasts shapes {(size,)} and {(size, 1)} to {(size, size)}, so it "
                "does not compute one loss for each example. Give the predictions and the targets "
                "the same shape, as with `y.ravel()`. To compare all pairs on purpose, take the "
                "two sides from `jnp.broadcast_arrays(a[:, None], b)`."
            )


def _shape(variable: Any) -> Any:
    return getattr(variable.aval, "shape", None)


def _called_jaxpr(eqn: Any) -> Any:
    """Return the body of a plain call, such as a `jit` or a `custom_jvp`, or else `None`."""
    body = eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))
    if body is None or eqn.primitive.name in ("scan", "shard_map", "pallas_call"):
        return None  # these bodies see slices of their operands
    same = (len(body.invars), len(body.outvars)) == (len(eqn.invars), len(eqn.outvars))
    return body if same else None
