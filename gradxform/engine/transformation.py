"""Stages dressed as optax transformations, and back."""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import optax

from gradxform.engine import boundary
from gradxform.engine.foreign import Foreign
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.rule import Rule
from gradxform.engine.stage import Stage
from gradxform.numerics.arguments import check_number
from gradxform.trees.paths import PyTree

P = ParamSpec("P")


@dataclasses.dataclass(frozen=True)
class Init:
    """`init(params)`: the state before the first update."""

    stage: Stage

    def __call__(self, params: PyTree) -> Any:
        return boundary.init(self.stage, params)


@dataclasses.dataclass(frozen=True)
class Update:
    """`update(grads, state, params=None, *, lr_scale=None, weight=None)`: updates and new state."""

    stage: Stage
    call: tuple[str, dict[str, Any]] = dataclasses.field(compare=False, repr=False)

    def __call__(
        self,
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        lr_scale: Any = None,
        **extras: Any,
    ) -> tuple[PyTree, Any]:
        for name in extras.keys() - {"weight"}:
            if near := difflib.get_close_matches(name, ["params", "lr_scale", "weight"], 1, 0.75):
                raise TypeError(f"`update` has no keyword `{name}`. Did you mean `{near[0]}`?")
        for name, value in ("lr_scale", lr_scale), ("weight", extras.get("weight")):
            if value is not None:
                check_number(name, value, "[0, inf)")
        return boundary.update(self.stage, updates, state, params, lr_scale, extras)


class Transformation(optax.GradientTransformationExtraArgs):
    """An `(init, update)` pair that prints as the call that made it."""

    __slots__ = ()

    def __repr__(self) -> str:
        if not isinstance(self.update, Update):
            return super().__repr__()
        name, arguments = self.update.call
        parts = [repr(value) for value in arguments.get("txs", ())]
        parts += [f"{key}={value!r}" for key, value in arguments.items() if key != "txs"]
        return f"{name}({', '.join(parts)})"


def transformation(factory: Callable[P, Any]) -> Callable[P, Transformation]:
    """Make a public factory out of a function that returns a rule or a stage."""
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def make(*args: P.args, **kwargs: P.kwargs) -> Transformation:
        stage = as_stage(factory(*args, **kwargs))
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return Transformation(Init(stage), Update(stage, (factory.__name__, bound.arguments)))

    make.__signature__ = signature.replace(return_annotation=Transformation)  # type: ignore[attr-defined]
    return make


def as_stage(tx: Any) -> Stage:
    """The stage behind a rule, a gradxform transform or an optax one."""
    if isinstance(tx, Stage):
        return tx
    if isinstance(tx, Rule):
        return Pipeline((tx,))
    init, update = getattr(tx, "init", None), getattr(tx, "update", None)
    if not (callable(init) and callable(update)):
        raise TypeError(
            f"Expected a transformation with `init` and `update`, or a rule, but got {tx!r}. "
            "Call the factory, as in `gx.adam(1e-3)`, and pass each transform as its own argument."
        )
    ours = isinstance(init, Init) and isinstance(update, Update) and init.stage is update.stage
    return update.stage if ours else Foreign(tx)
