"""Telling whether a rule may run on some rows of a table, as it must to take `Rows`."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from gradxform.engine.rule import Rule, Step
from gradxform.storage.formats import Stored
from gradxform.storage.policy import Storage

DENSE_INSTEAD = "Give this table a dense gradient, or other transforms with `groups`."

# Operations that keep an axis's length, yet may depend on positions along it.
_POSITIONAL = ("cum", "sort", "rev", "iota", "fft", "gather", "scatter", "reduce_window", "conv_")


class _QuietStep(Step):
    """Noise comes from a hash of the position, but any row's sample is as good as another's."""

    def normal(self, like: jax.Array) -> jax.Array:
        return like


def check_storage(rule: Rule, storage: Storage, stored: dict[str, Stored]) -> None:
    """Require slots whose rows can be read and written alone."""
    if storage.on_host and stored:
        raise ValueError(f"`offload` would move a whole table for `Rows`. {DENSE_INSTEAD}")
    for name, (data, scale) in stored.items():
        if scale is not None and scale.shape[:1] != data.shape[:1]:
            raise ValueError(
                f"The 8-bit `{name}` of a table of shape {data.shape} has no scale for each row, "
                "so `Rows` would re-encode all of it. Put it in a group with 16 bits, as in "
                "`groups({pattern: compress(tx, 16), '*': compress(tx, 8)})`."
            )
        axes = rule.slots[name].axes
        if axes is not None and axes[:1] not in ((0,), (...,)):
            raise _mixes_rows(rule)


def check_rowwise(rule: Rule, step: Step, grad: Any, slots: Any, param: Any) -> None:
    """Refuse a rule whose result for a row depends on other rows, their number or their order.

    The rule is traced for two numbers of rows that no other axis has. Every operation must keep
    that axis, and the two programs must be the same.
    """

    def program(length: int) -> list[Any]:
        def resized(x: jax.Array) -> Any:
            return jax.ShapeDtypeStruct((length, *x.shape[1:]), x.dtype)

        def update(grad: jax.Array, slots: Any, param: Any) -> Any:
            return rule.update(grad, slots, param, _QuietStep(*step)), slots

        try:
            traced = jax.make_jaxpr(update)(*jax.tree.map(resized, (grad, dict(slots), param)))
        except (TypeError, ValueError) as error:
            raise _mixes_rows(rule) from error
        if any(length in jnp.shape(constant) for constant in traced.consts):
            raise _mixes_rows(rule)
        return list(_operations(traced.jaxpr, length, rule))

    unique = grad.size + 1009
    if program(unique) != program(unique + 1):
        raise _mixes_rows(rule)


def _operations(jaxpr: Any, length: int, rule: Rule) -> Iterator[Any]:
    """Each operation's name and literal operands."""
    for eqn in jaxpr.eqns:
        inputs, outputs = (
            [getattr(x.aval, "shape", ()).count(length) for x in side]
            for side in (eqn.invars, eqn.outvars)
        )
        inner = list(core.jaxprs_in_params(eqn.params))
        is_positional = eqn.primitive.name.startswith(_POSITIONAL) or eqn.primitive.name == "scan"
        if any(inputs + outputs) and (is_positional or (not inner and set(outputs) != {1})):
            raise _mixes_rows(rule)
        yield eqn.primitive.name, [str(x.val) for x in eqn.invars if isinstance(x, core.Literal)]
        for body in inner:
            yield from _operations(body, length, rule)


def _mixes_rows(rule: Rule) -> ValueError:
    return ValueError(
        f"{type(rule).__name__} cannot take `Rows`, since its result for one row depends on the "
        f"others or on its position. {DENSE_INSTEAD}"
    )
