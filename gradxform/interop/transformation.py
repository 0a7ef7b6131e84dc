"""Stages dressed as optax transformations, and back."""

import dataclasses
import difflib
import functools
import inspect
import re
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias

import jax
import numpy as np
import optax

from gradxform.engine import boundary
from gradxform.engine.order import stepped
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.plan import Plan
from gradxform.engine.rule import Rule
from gradxform.engine.stage import Stage
from gradxform.interop.call_stack import Surroundings, check_place, surroundings
from gradxform.interop.optax_stage import OptaxStage
from gradxform.interop.trial import Probe
from gradxform.numerics.arguments import check_number
from gradxform.numerics.dtypes import is_array, is_half
from gradxform.numerics.xla import is_tracing
from gradxform.trees.arrays import as_arrays
from gradxform.trees.checks import float_leaves
from gradxform.trees.paths import FlatTree, PyTree, find, only
from gradxform.trees.settings import holds_functions, is_users

P = ParamSpec("P")

# What a wrapper or `chain` accepts: a gradxform or optax transformation, or a rule.
Transform: TypeAlias = optax.GradientTransformation | optax.MultiSteps | Rule

_shared_update = jax.jit(boundary.update)  # numbers are data, so one program serves all rates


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
        lr_scale: Any = None,
        **extras: Any,
    ) -> tuple[PyTree, Any]:
        around = surroundings()
        if not (around.wrappers or self._has_foreign):  # or a keyword may be a neighbour's
            _refuse_typos(extras)
        for name, value in ("lr_scale", lr_scale), ("weight", extras.get("weight")):
            if value is not None:
                check_number(name, value, "[0, inf)")
        if around.matters or self._may_hide_a_rate:
            self._check_place(around, updates if params is None else params, lr_scale is not None)
        extras = extras if self._has_foreign else only(extras, {"weight"})
        run = functools.partial(self._runner(around), lr_scale, extras)
        return boundary.with_any_leaves(run, updates, state, params)

    def _runner(self, around: Surroundings) -> Callable[..., Any]:
        """A shared jit would keep users' functions alive, and never trace them again."""
        if not self._has_functions:
            return functools.partial(_shared_update, self.stage)
        # optax transforms may take functions as keywords, and `inject_hyperparams` makes a new
        # optimizer at each step.
        if is_tracing() or self._has_foreign or around.injections is not None:
            return functools.partial(boundary.update, self.stage)
        return self._own_update

    def _check_place(self, around: Surroundings, params: PyTree, has_lr_scale: bool) -> None:
        """Check each place once, so that an eager step does not pay for it."""
        # `inject_hyperparams` makes a new optimizer at each step, so only the first is checked.
        is_rebuilt = around.injections is not None and not is_tracing()
        if is_rebuilt and not has_lr_scale and np.any(around.injections):
            return
        leaves, structure = jax.tree.flatten(params)
        dtypes = tuple(getattr(leaf, "dtype", None) for leaf in leaves)
        neighbours = tuple(
            weakref.ref(n.update) for n in around.before + around.after + around.beside
        )
        place = around.wrappers, neighbours, len(around.after), around.widens
        key = place, has_lr_scale, structure, dtypes
        if key not in self._checked:
            flat = FlatTree.of(as_arrays(params))
            check_place(self.stage, around, flat, has_lr_scale)
            if self._may_hide_a_rate:
                _refuse_hidden_rate(self.stage, flat)
            self._checked.add(key)

    @functools.cached_property
    def _may_hide_a_rate(self) -> bool:
        """Whether this holds a user's rule, and no learning rate that the engine knows of."""
        rules = list(find(self.stage, Rule))
        return any(map(is_users, rules)) and all(rule.role != "learning_rate" for rule in rules)

    @functools.cached_property
    def _own_update(self) -> Callable[..., Any]:
        return jax.jit(functools.partial(boundary.update, self.stage))

    @functools.cached_property
    def _has_foreign(self) -> bool:
        return any(find(self.stage, OptaxStage))

    @functools.cached_property
    def _checked(self) -> set[Any]:
        return set()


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
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        _refuse_injected_masks(bound.arguments)
        stage = as_stage(factory(*args, **kwargs))
        return Transformation(Init(stage), Update(stage, (factory.__name__, bound.arguments)))

    make.__signature__ = signature.replace(return_annotation=Transformation)  # type: ignore[attr-defined]
    return make


def as_stage(tx: Any) -> Stage:
    """The stage behind a rule, a gradxform transform or an optax one."""
    if isinstance(tx, Stage):
        return tx
    if isinstance(tx, Rule):
        return Pipeline.of(tx)
    init, update = getattr(tx, "init", None), getattr(tx, "update", None)
    if not (callable(init) and callable(update)):
        raise TypeError(
            f"Expected a transformation with `init` and `update`, or a rule, but got {tx!r}. "
            "Call the factory, as in `gx.adam(1e-3)`, and pass each transform as its own argument."
        )
    ours = isinstance(init, Init) and isinstance(update, Update) and init.stage is update.stage
    return update.stage if ours else OptaxStage.of(tx)


def _refuse_hidden_rate(stage: Stage, flat: FlatTree) -> None:
    """A rule that goes downhill by itself makes a step that the engine would not round."""
    half = {path for path, leaf in float_leaves(flat).items() if is_half(leaf)}
    if not half or not (half := half - stepped(Plan.of(stage, flat).routes)):
        return
    probe = Probe(Transformation(Init(stage), functools.partial(boundary.update, stage, None, {})))
    if "learning_rate" in only(probe.roles(set(flat.leaves), flat), half).values():
        raise ValueError(
            "A rule applies a learning rate itself, so its small steps would vanish in half "
            "precision. Return the direction, and end with `gx.scale_by_learning_rate`."
        )


def _refuse_typos(keywords: dict[str, Any]) -> None:
    for name in keywords.keys() - {"weight"}:
        if re.match("(loss|grad).*scal", name):
            raise TypeError(
                f"`update` has no keyword `{name}`. Unscale the gradients first: cast them to "
                "float32, and divide them by the loss scale."
            )
        if near := difflib.get_close_matches(name, ["params", "lr_scale", "weight"], 1, 0.75):
            raise TypeError(f"`update` has no keyword `{name}`. Did you mean `{near[0]}`?")


def _refuse_injected_masks(arguments: dict[str, Any]) -> None:
    """`inject_hyperparams` takes a mask function for a schedule, and calls it on the step count."""
    for name in arguments.keys() & {
        "mask",
        "weight_decay_mask",
        "matrices",
        "pattern",
        "except_for",
    }:
        mask = arguments[name]
        is_flag = isinstance(mask, bool) or (is_array(mask) and np.ndim(mask) == 0)
        if is_flag and any(mask is value for value in surroundings().scheduled):
            raise TypeError(
                f"`optax.inject_hyperparams` took the function `{name}` for a schedule. Give it "
                f"`static_args='{name}'`."
            )
