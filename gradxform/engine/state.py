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
    # It is `None` in a state that was pickled before 0.3.0.
    for_half: ClassVar[bool | None]

    def __reduce__(self) -> tuple[Any, ...]:
        return make_state, (dict(zip(self._fields, self, strict=True)), self.for_half)


def make_state(fields: dict[str, Any], for_half: bool | None = None) -> State:
    """A state with these fields. Its type depends only on their names and on `for_half`."""
    return _state_type(tuple(fields), for_half)(**fields)


def is_for_half(state: Any) -> bool:
    """Whether any part of a state was made for parameters in half precision."""

    def is_marked(node: Any) -> bool:
        return bool(getattr(type(node), "for_half", False))

    return any(map(is_marked, jax.tree.leaves(state, is_marked)))


def is_optimizer_state(node: Any) -> bool:
    """Tell the state of rules that include a learning rate."""
    return isinstance(node, State) and "last_learning_rate" in node._fields


class _StateType(type):
    """A state's class has no name to import, so it pickles as its fields, as a treedef needs.

    A class whose `for_half` is unknown equals both others. A state from an earlier release thus
    has the tree structure of a fresh one, as `jax.device_put` and `jit`'s shardings require.
    """

    def __eq__(cls: Any, other: Any) -> bool:
        is_alike = isinstance(other, _StateType) and cls._fields == other._fields  # type: ignore[attr-defined]
        return is_alike and {cls.for_half, other.for_half} != {True, False}

    def __hash__(cls: Any) -> int:
        return hash(cls._fields)


@functools.cache
def _state_type(names: tuple[str, ...], for_half: bool | None = None) -> type:
    bases = collections.namedtuple("State", names), State
    return _StateType("State", bases, {"__slots__": (), "for_half": for_half})


def _reduce_type(cls: Any) -> Any:
    return _state_type, (cls._fields, cls.for_half)


copyreg.pickle(_StateType, _reduce_type)
