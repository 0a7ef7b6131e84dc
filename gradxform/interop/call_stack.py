"""Finding the optax wrappers around a call, and the other transforms that they hold.

Nothing in optax's interface tells a transform what happens to its result, so this module reads the
call stack and the variables of optax's wrappers. It is the only use of optax's internals. It runs
none of the other transforms, and what it cannot read counts as changing the result.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import jax
import optax

from gradxform.numerics.dtypes import is_float, is_half
from gradxform.trees.paths import FlatTree, PyTree

# These wrappers return the result of the transforms that they hold, or zeros.
_TRANSPARENT = {
    *("chain", "named_chain", "with_extra_args_support", "masked", "partition", "MultiSteps"),
    *("apply_if_finite", "conditionally_mask", "conditionally_transform", "inject_hyperparams"),
    "flatten",
}
# The wrappers that hold several transforms, and the variable that collects their new states.
_NEW_STATES = {"chain": "new_state", "named_chain": "new_state", "partition": "new_inner_state"}
# The search ends at a gradxform transform around optax's wrappers, which checks its own place.
_OUTERMOST = ("gradxform.interop.optax_stage", "gradxform.interop.trial")


class Neighbour(NamedTuple):
    """Another transform in the same optax wrappers."""

    maker: str  # the name of the optax function that made it, or ""
    update: Any
    state: Any
    flat: FlatTree  # its input, with a `MaskedNode` in place of what it does not get


class Surroundings(NamedTuple):
    wrappers: tuple[str, ...] = ()  # their names, from the inside out
    altering: tuple[str, ...] = ()  # those that may change the result after it is returned
    before: tuple[Neighbour, ...] = ()
    after: tuple[Neighbour, ...] = ()
    hides_half: bool = False  # whether `optax.flatten` joined half-precision leaves to wider ones
    is_readable: bool = True  # False if the installed optax is not built as this module expects


def surroundings() -> Surroundings:
    """What is around the current call of `update`. This never raises."""
    frames = list(_optax_frames())
    if not frames:
        return Surroundings()
    wrappers = tuple(maker for maker, _ in frames)
    with contextlib.suppress(Exception):  # the self-test cannot foresee every change to optax
        if _can_read_optax():
            return _read(frames)
    return Surroundings(wrappers, altering=wrappers, is_readable=False)


def scheduled_values() -> dict[str, Any]:
    """What `optax.inject_hyperparams` got from the arguments that it took for schedules."""
    values: dict[str, Any] = {}
    for maker, variables in _optax_frames():
        if maker == "inject_hyperparams":
            with contextlib.suppress(Exception):
                values |= {name: variables["hparams"][name] for name in variables["sched_hps"]}
    return values


def _optax_frames() -> Iterator[tuple[str, Mapping[str, Any]]]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") in _OUTERMOST or frame.f_code is _SELF_TEST:
            return
        if maker := _maker(frame.f_globals, frame.f_code):
            yield maker, frame.f_locals


def _maker(module: Mapping[str, Any], code: CodeType) -> str:
    is_optax = str(module.get("__name__")).startswith("optax.")
    return code.co_qualname.partition(".")[0] if is_optax else ""


def _read(frames: list[tuple[str, Mapping[str, Any]]]) -> Surroundings:
    before: list[Neighbour] = []
    after: list[Neighbour] = []
    hides_half = False
    for maker, variables in frames:
        if maker in _NEW_STATES:
            members = _members(maker, variables, variables["state"], variables["updates"])
            position = len(variables[_NEW_STATES[maker]])
            before = _opened(members[:position]) + before
            after += _opened(members[position + 1 :])
        elif maker == "flatten":
            leaves = list(filter(is_float, jax.tree.leaves(variables["updates"])))
            hides_half |= any(map(is_half, leaves)) and len({x.dtype for x in leaves}) > 1
    wrappers = tuple(maker for maker, _ in frames)
    altering = tuple(maker for maker in wrappers if maker not in _TRANSPARENT)
    return Surroundings(wrappers, altering, tuple(before), tuple(after), hides_half)


def _opened(members: list[tuple[Any, Any, PyTree]]) -> list[Neighbour]:
    """These transforms, with optax's chains and masks replaced by what they hold."""
    found = []
    for update, state, tree in members:
        is_plain = isinstance(update, FunctionType)
        maker = _maker(update.__globals__, update.__code__) if is_plain else ""
        if maker in (*_NEW_STATES, "masked", "with_extra_args_support"):
            values = (cell.cell_contents for cell in update.__closure__)
            variables = dict(zip(update.__code__.co_freevars, values, strict=True))
            found += _opened(_members(maker, variables, state, tree))
        elif maker not in ("identity", "monitor", "snapshot"):
            found.append(Neighbour(maker, update, state, FlatTree.of(tree)))
    return found


def _members(maker: str, variables: Mapping[str, Any], state: Any, tree: PyTree) -> list[Any]:
    """The `update`, state and input of each transform that a wrapper holds."""
    if maker == "chain":
        return [(*pair, tree) for pair in zip(variables["update_fns"], state, strict=True)]
    if maker == "named_chain":
        return [(tx.update, state[name], tree) for name, tx in variables["transforms"]]
    if maker == "masked":
        return [(variables["inner"].update, state.inner_state, _masked(tree, variables["mask"]))]
    if maker == "partition":
        labels, states = variables["param_labels"], state.inner_states
        return [
            (tx.update, states[group].inner_state, _masked(tree, labels, group))
            for group, tx in variables["transforms"].items()
        ]
    return [(variables["tx"].update, state, tree)]


def _masked(tree: PyTree, labels: Any, group: Any = True) -> PyTree:
    if callable(labels) and any(map(callable, jax.tree.leaves(labels))):  # not an Equinox module
        labels = labels(tree)
    hole = optax.MaskedNode()
    return jax.tree.map(lambda label, x: x if label == group else hole, labels, tree)


@functools.cache
def _can_read_optax() -> bool:
    """Test the reading once, on a known nesting of the installed optax's wrappers."""
    seen = []

    def look(updates: Any, params: Any) -> Any:
        seen.append(_read(list(_optax_frames())))
        return updates

    spy, other = optax.stateless(look), optax.stateless(lambda updates, _: updates)
    tree = {"a": 0, "b": 0}
    groups = optax.partition({0: spy, 1: other}, {"a": 0, "b": 1})
    inner = optax.named_chain(("first", optax.identity()), ("groups", groups), ("last", other))
    tx = optax.chain(optax.masked(other, {"a": True, "b": False}), inner, optax.chain(other))
    tx.update(tree, tx.init(tree))
    [around] = seen
    masks = [[list(x.flat.masked) for x in side] for side in (around.before, around.after)]
    return around.altering == ("stateless",) and masks == [[["b"]], [["a"], [], []]]


_SELF_TEST = inspect.unwrap(_can_read_optax).__code__
