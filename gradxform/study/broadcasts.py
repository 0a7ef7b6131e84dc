"""Refusing a loss that compares every prediction with every target.

Predictions of shape (n,) and targets of shape (n, 1) broadcast to (n, n). After a mean, the
result's shape no longer shows it, so the check reads the loss's jaxpr.
"""

import enum
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from gradxform.study.trees import count_examples

ELEMENTWISE = {"add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor"}


class Origin(enum.Enum):
    """How a value that depends on the examples got its shape."""

    PLAIN = enum.auto()
    ROW = enum.auto()  # (n,) to (1, n), as broadcasting does
    COLUMN = enum.auto()  # (n,) to (n, 1), as a pairwise loss does on purpose


def check_broadcasts(losses: Callable[[Any], Any], batch: Any) -> None:
    """Raise if `losses(batch)` broadcasts a vector of the examples against a column of them."""
    size = count_examples(batch)
    if size > 1:
        jaxpr = jax.make_jaxpr(losses)(batch).jaxpr
        _follow(jaxpr, [Origin.PLAIN] * len(jaxpr.invars), size)


def _follow(jaxpr: Any, inputs: list[Origin | None], size: int) -> list[Origin | None]:
    """Return the origins of a jaxpr's outputs. `None` is a value that the examples do not reach."""
    origins = dict(zip(jaxpr.invars, inputs, strict=True))
    row, column = (1, size), (size, 1)

    def read(variables: Any) -> list[Origin | None]:
        return [None if isinstance(v, core.Literal) else origins.get(v) for v in variables]

    def shape(variable: Any) -> Any:
        return getattr(variable.aval, "shape", None)

    for eqn in jaxpr.eqns:
        sources = read(eqn.invars)
        if not any(sources):
            continue
        operands = set(zip(map(shape, eqn.invars), sources, strict=True))
        if eqn.primitive.name in ELEMENTWISE and operands == {
            (row, Origin.ROW),
            (column, Origin.PLAIN),
        }:
            raise ValueError(
                f"`loss_fn` broadcasts shapes {(size,)} and {column} to {(size, size)}, so it does "
                "not compute one loss for each example. Give the predictions and the targets the "
                "same shape, as with `y.ravel()`. For a pairwise loss, write `a[:, None] - b` "
                "with vectors `a` and `b`."
            )
        if (called := _called_jaxpr(eqn)) is not None:
            origins.update(zip(eqn.outvars, _follow(called, sources, size), strict=True))
            continue
        expands = shape(eqn.invars[0]) == (size,)
        for output in eqn.outvars:
            if shape(output) == row and (expands or Origin.ROW in sources):
                origins[output] = Origin.ROW
            elif shape(output) == column and (expands or Origin.COLUMN in sources):
                origins[output] = Origin.COLUMN
            else:
                origins[output] = Origin.PLAIN
    return read(jaxpr.outvars)


def _called_jaxpr(eqn: Any) -> Any:
    """Return the body of a plain call, such as a `jit` or a `custom_jvp`, or else `None`."""
    body = eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))
    body = getattr(body, "jaxpr", body)
    if body is None or eqn.primitive.name in ("scan", "shard_map", "pallas_call"):
        return None  # these bodies see slices of their operands
    same = (len(body.invars), len(body.outvars)) == (len(eqn.invars), len(eqn.outvars))
    return body if same else None
