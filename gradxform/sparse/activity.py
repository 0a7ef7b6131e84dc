"""Activity analysis: which variables of a jaxpr the gradient of its first output flows to."""

from typing import Any

import jax
from jax.extend.core import Var

from gradxform.jaxprs.equations import bodies, carry_of
from gradxform.numerics.dtypes import is_float

# JAX shares one jaxpr between the calls of a function, so a place in the program is the number of
# each enclosing equation, and of the body taken in it.
Scope = tuple[int, ...]


class Activity:
    """Holds `(scope, variable)` if the loss depends on the variable differentiably."""

    def __init__(self, jaxpr: Any) -> None:
        self._active: set[tuple[Scope, Var]] = set()
        self._mark((), jaxpr.outvars[:1], [True])
        self._propagate((), jaxpr)

    def of(self, scope: Scope, variables: Any) -> list[bool]:
        """Whether each of some variables is active."""
        return [isinstance(v, Var) and (scope, v) in self._active for v in variables]

    def _mark(self, scope: Scope, variables: Any, flags: list[bool]) -> None:
        for v, flag in zip(variables, flags, strict=False):
            if flag and isinstance(v, Var) and is_float(v.aval):
                self._active.add((scope, v))

    def _propagate(self, scope: Scope, jaxpr: Any) -> None:
        for number, eqn in reversed(list(enumerate(jaxpr.eqns))):
            outputs = self.of(scope, eqn.outvars)
            may_write = any(isinstance(v.aval, jax.ref.AbstractRef) for v in eqn.invars)
            if not (any(outputs) or may_write) or eqn.primitive.name == "stop_gradient":
                continue
            if not bodies(eqn):
                self._mark(scope, eqn.invars, [True] * len(eqn.invars))
            for branch, body in enumerate(bodies(eqn)):
                inner = (*scope, number, branch)
                self._mark(inner, body.outvars, outputs)
                self._propagate(inner, body)
                if eqn.primitive.name == "scan":
                    if not eqn.params["length"]:  # the carry comes out as it went in
                        self._mark(inner, body.invars[carry_of(eqn)], outputs)
                    self._close_loop(inner, body, carry_of(eqn))
                operands = eqn.invars[len(eqn.invars) - len(body.invars) :]  # not cond's index
                self._mark(scope, operands, self.of(inner, body.invars))

    def _close_loop(self, scope: Scope, body: Any, carry: slice) -> None:
        while True:
            before = len(self._active)
            self._mark(scope, body.outvars, self.of(scope, body.invars[carry]))
            if len(self._active) == before:
                return
            self._propagate(scope, body)
