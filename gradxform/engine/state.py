"""The state of a sequence of rules: a named tuple whose fields depend on the rules."""

import collections
import copyreg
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


def is_optimizer_state(node: Any) -> bool:
    """Tell the state of rules that include a learning rate."""
    return isinstance(node, State) and "last_learning_rate" in node._fields


class _StateType(type):
    """A state's class has no name to import, so it pickles as its fields, as a treedef needs."""


@functools.cache
def _state_type(names: tuple[str, ...]) -> type:
    return _StateType("State", (collections.namedtuple("State", names), State), {"__slots__": ()})


def _reduce_type(cls: Any) -> Any:
    return _state_type, (cls._fields,)


copyreg.pickle(_StateType, _reduce_type)
