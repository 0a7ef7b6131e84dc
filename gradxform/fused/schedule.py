"""Deciding which gradients are used as they appear, and in which backward pass each work runs.

Deferred work that depends on such a gradient runs inside a pass, in the scan that makes it or else
right after it appears. Only its sums outlive that pass. Work that needs a sum over a whole stack or
tree has to wait for the next pass, and the last pass writes the slots and the parameters.
"""

import collections
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from gradxform.fused.deferred import deferred_p, has_side_effects
from gradxform.fused.gradient import Gradient


class Moment(NamedTuple):
    """Equations of the backward pass, the leaves whose gradients they make, and the work then."""

    eqns: list[JaxprEqn]
    paths: list[str]
    work: list[JaxprEqn]


class Schedule:
    """When each equation of an update runs. `grads` are the update's variables for gradients.

    Attributes:
        reasons: The leaves whose whole gradient is kept from the first pass, and why.
        passes: The number of backward passes.
        inside: For each scan, or `None` for work outside scans, the deferred equations that run
            there, each with the first pass in which it can.
        between: For each number of finished passes, the other equations that can then run.
    """

    def __init__(
        self, gradient: Gradient, update: Any, grads: dict[str, Var], reasons: dict[str, str]
    ) -> None:
        self.gradient, self.update, self.grads, self.reasons = gradient, update, grads, reasons
        while self._keep_more():
            pass
        self._assign()
        if self.passes > 1 and any(map(has_side_effects, gradient.backward)):
            self._keep(grads, "a second backward pass would repeat the model's side effects")
            self._keep_more()
            self._assign()

    def site(self, path: str) -> JaxprEqn | None:
        return self.gradient.scan_of(path)

    def due(self, site: JaxprEqn | None, number: int) -> list[JaxprEqn]:
        """The deferred work that runs in a scan, or outside all scans, in one pass."""
        return [eqn for eqn, first in self.inside.get(site, []) if first <= number]

    def moments(self, number: int, known: Container[Var]) -> list[Moment]:
        """One pass in order, with the work outside scans as early as its inputs allow."""
        backward = self.gradient.backward
        moments = [Moment([], [], []), *(Moment([eqn], [], []) for eqn in backward)]
        made = {v: time for time, eqn in enumerate(backward, 1) for v in eqn.outvars}
        times = {}
        for path, variable in self.grads.items():
            if number == 1 if path in self.reasons else not self.site(path):
                grad = self.gradient.grads[path]
                times[variable] = made.get(grad, 0) if isinstance(grad, Var) else 0
                moments[times[variable]].paths.append(path)
        for eqn in self.due(None, number):
            inputs = (times.get(v, 0 if v in known else len(backward)) for v in _variables(eqn))
            times |= dict.fromkeys(eqn.outvars, time := max(inputs))
            moments[time].work.append(eqn)
        return moments

    def _keep(self, paths: Iterable[str], reason: str) -> bool:
        new = [path for path in paths if path in self.grads and path not in self.reasons]
        self.reasons.update(dict.fromkeys(new, reason))
        return bool(new)

    def _keep_more(self) -> bool:
        """Follow each gradient through deferred work, and keep those that anything else reads."""
        self._transient = {v: path for path, v in self.grads.items() if path not in self.reasons}
        has_changed = False
        for eqn in self.update.eqns:
            paths = [self._transient[v] for v in _variables(eqn) if v in self._transient]
            if not paths:
                continue
            if eqn.primitive is not deferred_p:
                has_changed |= self._keep(paths, "a rule reads its whole gradient")
                continue
            call = eqn.params["call"]
            sites = {self.site(path) for path in call.paths if path in self.grads}
            if len(sites) > 1 or self.reasons.keys() & call.paths:
                has_changed |= self._keep(call.paths, "its kernel or its bias cannot join it")
            if not call.is_sum:
                arrays = call.outputs.children()[0].num_leaves
                self._transient |= dict.fromkeys(eqn.outvars[:arrays], paths[0])
        return has_changed

    def _assign(self) -> None:
        self.inside: dict[Any, list[tuple[JaxprEqn, int]]] = collections.defaultdict(list)
        ready = collections.defaultdict(int, dict.fromkeys(self.grads.values(), 1))
        sites = {v: self.site(path) for v, path in self._transient.items()}
        last, others = len(self.update.eqns) + 1, []  # `last` stands for the number of passes
        for eqn in self.update.eqns:
            inputs = _variables(eqn)
            if not (transient := [v for v in inputs if v in self._transient]):
                others.append((eqn, max((ready[v] for v in inputs), default=0)))
                ready |= dict.fromkeys(eqn.outvars, others[-1][1])
                continue
            site = sites[transient[0]]
            number = max(ready[v] + (v not in sites or sites[v] is not site) for v in inputs)
            self.inside[site].append((eqn, number))
            for v in eqn.outvars:
                is_slot = not eqn.params["call"].is_sum and v not in self._transient
                ready[v], sites[v] = last if is_slot else number, site
        self.passes = max((n for eqns in self.inside.values() for _, n in eqns), default=1)
        self.between: list[list[JaxprEqn]] = [[] for _ in range(self.passes + 1)]
        for eqn, number in others:
            self.between[min(number, self.passes)].append(eqn)


def _variables(eqn: JaxprEqn) -> list[Var]:
    return [v for v in eqn.invars if isinstance(v, Var)]
