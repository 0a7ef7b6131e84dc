"""Frozen records whose numbers pass through `jit` as data."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax
import numpy as np

from gradxform.numerics.dtypes import is_array


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Settings:
    """Each subclass is a frozen dataclass and a pytree, and compares by value.

    Floats, arrays and other `Settings` are the pytree's children, so one compiled program serves
    every learning rate. All else (flags, ints, functions) is part of its structure.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, eq=False)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Any], Any]:
        data = {name: value for name, value in vars(self).items() if _is_data(value)}
        static = tuple((name, _Same(x)) for name, x in vars(self).items() if name not in data)
        return list(data.values()), (tuple(vars(self)), tuple(data), static)

    @classmethod
    def _unflatten(cls, structure: Any, children: Any) -> Self:
        order, names, static = structure
        values = dict(zip(names, children, strict=True)) | {name: x.value for name, x in static}
        self = object.__new__(cls)
        vars(self).update({name: values[name] for name in order})
        return self

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, and not checked again."""
        other = object.__new__(type(self))
        vars(other).update(vars(self) | changes)
        return other

    def __eq__(self, other: object) -> bool:
        ours: Any = jax.tree.structure(self)
        leaves = jax.tree.leaves(self), jax.tree.leaves(other)
        return ours == jax.tree.structure(other) and all(map(_same, *leaves))

    def __hash__(self) -> int:
        return hash(type(self))


def holds_functions(value: Any) -> bool:
    """Whether some settings hold a user's code: a schedule, a mask, a rule or an optax transform.

    Such code may read globals, so what it computes cannot be told from the settings' values.
    """
    if is_users(value):
        return True
    if isinstance(value, tuple | list):
        return any(map(holds_functions, value))
    if isinstance(value, dict):
        return any(map(holds_functions, value.values()))
    if callable(value):
        return not isinstance(value, type)
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return any(holds_functions(getattr(value, field.name)) for field in fields)


def is_users(value: Any) -> bool:
    """Whether `value` is `Settings` of a class defined outside gradxform, such as a user's rule."""
    return isinstance(value, Settings) and not type(value).__module__.startswith("gradxform.")


class _Same:
    """A setting in a pytree's structure, which must compare even if it holds arrays."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        try:
            return self.value is other.value or bool(self.value == other.value)
        except (TypeError, ValueError):
            return False

    def __hash__(self) -> int:
        return 0


def _is_data(value: Any) -> bool:
    if type(value) is tuple:
        return bool(value) and all(map(_is_data, value))
    return isinstance(value, float | Settings) or is_array(value)


def _same(a: Any, b: Any) -> bool:
    traced = isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer)
    return a is b or (not traced and np.array_equal(a, b))
