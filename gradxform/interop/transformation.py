"""Giving a stage optax's `(init, update)` interface, and finding the stage behind one."""

import dataclasses
import difflib
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from gradxform.engine import boundary
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.rule import Rule
from gradxform.engine.runner import Runner
from gradxform.engine.stage import Stage
from gradxform.interop.call_stack import scheduled_values, surroundings
from gradxform.interop.neighbours import check_place
from gradxform.interop.optax_stage import OptaxStage
from gradxform.numerics.arguments import check_number
from gradxform.numerics.xla import is_tracing
from gradxform.trees.paths import PyTree, find, only
from gradxform.trees.settings import holds_functions

P = ParamSpec("P")

# What a wrapper or `chain` accepts: a gradxform or optax transformation, or a rule.
Transform: TypeAlias = optax.GradientTransformation | optax.MultiSteps | Rule

# Hyperparameters are data, so one compiled program serves every learning rate.
_shared_update = jax.jit(boundary.update, static_argnames="unfinished")


@dataclasses.dataclass(frozen=True, eq=False)
class _Method:
    """Compares by value, or by identity if the stage holds functions, whose results may change."""

    stage: Stage

    @functools.cached_property
    def _has_functions(self) -> bool:
        return holds_functions(self.stage)

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and (
            self.stage is other.stage or (not self._has_functions and self.stage == other.stage)
        )

    def __hash__(self) -> int:
        return id(self.stage) if self._has_functions else hash(self.stage)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in dataclasses.fields(self))


class Init(_Method):
    """`init(params)`: the state before the first update."""

    def __call__(self, params: PyTree) -> Any:
        for name, value in scheduled_values().items():
            if isinstance(value, bool | np.bool_):  # a mask function was called on the step count
                raise TypeError(
                    f"`optax.inject_hyperparams` took the function `{name}` for a schedule. Give "
                    f"it `static_args='{name}'`."
                )
        return boundary.init(self.stage, params)


@dataclasses.dataclass(frozen=True, eq=False)
class Update(_Method):
    """`update(grads, state, params=None, *, lr_scale=None, weight=None)`: updates and new state."""

    call: tuple[str, dict[str, Any]] = dataclasses.field(repr=False)

    def __call__(
        self,
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        lr_scale: ArrayLike | None = None,
        **extras: Any,
    ) -> tuple[PyTree, Any]:
        around = surroundings()
        extras = self._checked(lr_scale, extras, has_neighbours=bool(around.wrappers))
        unfinished = check_place(self.stage, around, updates, state, params, lr_scale is not None)
        compiled = self._compiled(is_rebuilt="inject_hyperparams" in around.wrappers)
        run = functools.partial(compiled, lr_scale, extras, unfinished=unfinished)
        return boundary.with_any_leaves(run, updates, state, params)

    def with_runner(
        self,
        runner: Runner,
        grads: PyTree,
        state: Any,
        params: PyTree,
        lr_scale: ArrayLike | None = None,
        **extras: Any,
    ) -> tuple[PyTree, Any]:
        """An update of trees of arrays outside optax's wrappers, whose work `runner` does."""
        extras = self._checked(lr_scale, extras, has_neighbours=False)
        return boundary.update(self.stage, lr_scale, extras, grads, state, params, runner)

    def _checked(
        self, lr_scale: Any, extras: dict[str, Any], has_neighbours: bool
    ) -> dict[str, Any]:
        """Check the keywords, and return those besides `lr_scale` that the stage may use."""
        if not (has_neighbours or self._has_optax):  # optax's may take any keyword
            _refuse_typos(extras)
        for name, value in ("lr_scale", lr_scale), ("weight", extras.get("weight")):
            if value is not None:
                check_number(name, value, "[0, inf)")
        return extras if self._has_optax else only(extras, {"weight"})

    def _compiled(self, is_rebuilt: bool) -> Callable[..., Any]:
        """Choose how to compile. The shared jit would keep users' functions, and go stale."""
        if not self._has_functions:
            return functools.partial(_shared_update, self.stage)
        # No jit can help here: optax transforms may take functions as keywords, and
        # `inject_hyperparams` makes a new optimizer at each step.
        if is_tracing() or self._has_optax or is_rebuilt:
            return functools.partial(boundary.update, self.stage)
        return self._own_update

    @functools.cached_property
    def _own_update(self) -> Callable[..., Any]:
        return jax.jit(functools.partial(boundary.update, self.stage), static_argnames="unfinished")

    @functools.cached_property
    def _has_optax(self) -> bool:
        return any(find(self.stage, OptaxStage))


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


def transformation(factory: Callable[P, Transform | Stage]) -> Callable[P, Transformation]:
    """Make a public factory out of a function that returns a rule or a stage."""
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def make(*args: P.args, **kwargs: P.kwargs) -> Transformation:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        stage = as_stage(factory(*args, **kwargs))
        return Transformation(Init(stage), Update(stage, (factory.__name__, bound.arguments)))

    make.__signature__ = signature.replace(return_annotation=Transformation)  # type: ignore[attr-defined]
    make.__annotations__ = factory.__annotations__ | {"return": Transformation}
    return make


def as_stage(tx: Transform | Stage) -> Stage:
    """The stage behind a rule, a gradxform transform or an optax one."""
    if isinstance(tx, Stage):
        return tx
    if isinstance(tx, Rule):
        return Pipeline.of(tx)
    init, update = getattr(tx, "init", None), getattr(tx, "update", None)
    if not (callable(init) and callable(update)):
        raise TypeError(
            "Expected a transformation with `init` and `update`, or a rule, but got "
            f"{tx!r:.80}. Call the factory, as in `gx.adam(1e-3)`, and pass each transform as its "
            "own argument."
        )
    ours = isinstance(init, Init) and isinstance(update, Update) and init.stage is update.stage
    return update.stage if ours else OptaxStage.of(tx)


def _refuse_typos(keywords: dict[str, Any]) -> None:
    for name in keywords.keys() - {"weight"}:
        if re.match("(loss|grad).*scal", name):
            raise TypeError(
                f"`update` has no keyword `{name}`. Unscale the gradients first: cast them to "
                "float32, and divide them by the loss scale."
            )
        if near := difflib.get_close_matches(name, ["params", "lr_scale", "weight"], 1, 0.75):
            raise TypeError(f"`update` has no keyword `{name}`. Did you mean `{near[0]}`?")
