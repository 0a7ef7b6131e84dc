"""Evaluating a jaxpr one equation at a time, with a function that may replace any of them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

Evaluate = Callable[[JaxprEqn, list[Any]], Sequence[Any]]  # an equation's outputs from its inputs


def bind(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """The outputs of an equation as it stands."""
    result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


class Values(dict[Var, Any]):
    """The values of the variables of a jaxpr, as far as it has run."""

    @classmethod
    def start(cls, jaxpr: Any, args: Iterable[Any]) -> "Values":
        values = cls(zip(jaxpr.invars, args, strict=True))
        values.update(zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True))
        return values

    def read(self, variables: Iterable[Any]) -> list[Any]:
        return [v.val if isinstance(v, Literal) else self[v] for v in variables]

    def run(self, eqns: Iterable[JaxprEqn], evaluate: Evaluate = bind) -> None:
        for eqn in eqns:
            with _context(eqn):
                self.update(zip(eqn.outvars, evaluate(eqn, self.read(eqn.invars)), strict=True))


def interpret(jaxpr: Any, args: Iterable[Any], evaluate: Evaluate = bind) -> list[Any]:
    """The outputs of a jaxpr. `evaluate` is called on each equation in order."""
    values = Values.start(jaxpr, args)
    values.run(jaxpr.eqns, evaluate)
    return values.read(jaxpr.outvars)


@contextlib.contextmanager
def _context(eqn: JaxprEqn) -> Iterator[None]:
    """The mesh and settings that an equation was traced with, and its name in profiles."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    with source, eqn.ctx.manager:
        yield


def repeat(eqn: JaxprEqn, x: Any) -> Any:
    """Apply an equation of one input and one output, such as a cast, to another array."""
    with _context(eqn):
        return bind(eqn, [x])[0]
