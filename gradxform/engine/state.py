"""The state of a sequence of rules: a named tuple whose fields depend on the rules."""

import collections
import copyreg
import functools
from typing import Any, ClassVar

import jax


class State(tuple[Any, ...]):
    """`count`, then `last_learning_rate` if there is one, then each slot by its name."""

    __slots__ = ()
    _fields: tuple[str, ...]
    count: Any
    last_learning_rate: Any
    # Whether `init` saw half-precision parameters. A call of `update` with float32 gradients and no
    # parameters cannot tell that otherwise. As part of the type, it is not in a checkpoint.
    for_half: ClassVar[bool]

    def __reduce__(self) -> tuple[Any, ...]:
        return make_state, (dict(zip(self._fields, self, strict=True)), self.for_half)


def make_state(fields: dict[str, Any], for_half: bool = False) -> State:
    """A state with these fields. Its type depends only on their names and on `for_half`."""
    return _state_type(tuple(fields), for_half)(**fields)


def is_for_half(state: Any) -> bool:
    """Whether any part of a state was made for parameters in half precision."""

    def is_marked(node: Any) -> bool:
        return getattr(type(node), "for_half", False)

    return any(map(is_marked, jax.tree.leaves(state, is_marked)))


def is_optimizer_state(node: Any) -> bool:
    """Tell the state of rules that include a learning rate."""
    return isinstance(node, State) and "last_learning_rate" in node._fields


class _StateType(type):
    """A state's class has no name to import, so it pickles as its fields, as a treedef needs."""


def _state_type(names: tuple[str, ...], for_half: bool = False) -> type:
    """Released pickles pass no `for_half`, and must get the same class as a call that does."""
    return _new_state_type(names, for_half)


@functools.cache
def _new_state_type(names: tuple[str, ...], for_half: bool) -> type:
    bases = collections.namedtuple("State", names), State
    return _StateType("State", bases, {"__slots__": (), "for_half": for_half})


def _reduce_type(cls: Any) -> Any:
    return _state_type, (cls._fields, cls.for_half)


copyreg.pickle(_StateType, _reduce_type)
