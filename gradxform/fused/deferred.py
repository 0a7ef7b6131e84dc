"""Tracing an update in which the work on each leaf stays one equation, to be run later."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from gradxform.engine.runner import Runner, Work
from gradxform.numerics import norms
from gradxform.trees.paths import Leaves


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    """The parameter of a `deferred` equation: one call of `Runner.run`."""

    paths: Sequence[str]
    work: Work
    inputs: Any  # the structure of `(arrays, stored, shared)`
    outputs: Any  # the structure of `(arrays, stored)`
    types: Sequence[Any]  # of the outputs
    is_sum: bool  # whether its results are small, so that they may be kept


deferred_p = Primitive("deferred")
deferred_p.multiple_results = True
deferred_p.def_abstract_eval(lambda *_, call: call.types)


class DeferringRunner(Runner):
    """Records the work on each leaf, and the reasons why some leaves need their whole gradient."""

    def __init__(self, stacks: Collection[str], reasons: dict[str, str]) -> None:
        super().__init__()
        self.stacks, self.reasons = stacks, reasons

    def run(
        self, paths: Sequence[str], work: Work, arrays: Any, stored: Any, shared: Any
    ) -> tuple[Any, Any]:
        if all(map(self.is_deferred, paths)):
            return self._defer(paths, work, (arrays, stored, shared))
        self._keep(paths, "its kernel or its bias needs its whole gradient")
        return super().run(paths, work, arrays, stored, shared)

    def norm(self, leaves: Leaves) -> norms.ScaledNorm:
        if not any(map(self.is_deferred, leaves)):
            return super().norm(leaves)
        parts = [self.measure(path, norms.square_sums, x, ()) for path, x in leaves.items()]
        return norms.norm_from([sum(map(jnp.sum, sums)) for sums in zip(*parts, strict=True)])  # type: ignore[misc]

    def measure(self, path: str, reduce: Callable[..., Any], x: Any, keep: tuple[int, ...]) -> Any:
        if not self.is_deferred(path):
            return reduce(x, keep)
        keep = tuple(sorted({0, *keep})) if self.is_sliced(path) else keep
        work = functools.partial(_measure, reduce, keep)
        return self._defer([path], work, (x, None, None), is_sum=True)[0]

    def is_deferred(self, path: str) -> bool:
        return path not in self.reasons

    def is_sliced(self, path: str) -> bool:
        return path in self.stacks and self.is_deferred(path)

    def cannot_slice(self, path: str, reason: str) -> None:
        self._keep([path], reason)

    def needs_whole(self, paths: Iterable[str], stage: str) -> None:
        self._keep(paths, f"{stage} needs whole gradients")

    def _keep(self, paths: Iterable[str], reason: str) -> None:
        for path in paths:
            self.reasons.setdefault(path, reason)

    def _defer(self, paths: Sequence[str], work: Work, args: Any, is_sum: bool = False) -> Any:
        traced, shapes = jax.make_jaxpr(functools.partial(work, None), return_shape=True)(*args)
        if has_side_effects(traced):
            self._keep(paths, "a rule has a side effect, which must happen once")
            return super().run(paths, work, *args)
        leaves, inputs = jax.tree.flatten(args)
        call = Deferred(paths, work, inputs, jax.tree.structure(shapes), traced.out_avals, is_sum)
        return call.outputs.unflatten(deferred_p.bind(*leaves, call=call))


def has_side_effects(program: Any) -> bool:
    """Whether a jaxpr or an equation must run only once. A collective may be repeated."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in program.effects)


def _measure(
    reduce: Callable[..., Any], keep: tuple[int, ...], window: Any, x: Any, *_: None
) -> tuple[Any, None]:
    return reduce(x, keep), None
