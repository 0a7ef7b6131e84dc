"""The state of a sequence of rules: a named tuple whose fields depend on the rules."""

import collections
import functools
from typing import Any


class State(tuple[Any, ...]):
    """`count`, then `last_learning_rate` if there is one, then each slot by its name."""

    __slots__ = ()
    _fields: tuple[str, ...]
    count: Any
    last_learning_rate: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return make_state, (dict(zip(self._fields, self, strict=True)),)


def make_state(fields: dict[str, Any]) -> State:
    """A state with these fields. States with the same field names have the same type."""
    return _state_type(tuple(fields))(**fields)


@functools.cache
def _state_type(names: tuple[str, ...]) -> type:
    return type("State", (collections.namedtuple("State", names), State), {"__slots__": ()})
