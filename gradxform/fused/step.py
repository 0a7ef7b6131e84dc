"""`fused_step`, and its account of what it fuses."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.engine.plan import Plan
from gradxform.engine.rule import Rule
from gradxform.engine.state import State
from gradxform.engine.updates import apply_updates
from gradxform.fused.deferred import DeferringRunner
from gradxform.fused.gradient import Gradient
from gradxform.fused.passes import Passes
from gradxform.fused.schedule import Schedule
from gradxform.interop.transformation import Transform, Update, as_stage
from gradxform.jaxprs.interpreter import Values
from gradxform.jaxprs.losses import check_is_function, trace_loss
from gradxform.trees.arrays import as_arrays, is_reference
from gradxform.trees.paths import FlatTree, Leaves, PyTree, find, floats_in, only
from gradxform.wrappers.chain import chain


def fused_step(loss_fn: Callable[..., Any], tx: Transform, *, has_aux: bool = False) -> "FusedStep":
    """A training step that updates each layer as its gradient appears, and then drops the gradient.

    The result is a pure `step(params, state, *args) -> (params, state, loss)`, where the loss is
    `loss_fn(params, *args)`, or `(loss, aux)` with `has_aux`. Keywords such as `lr_scale` go to
    `tx.update`. Put it under `jax.jit`, and donate the parameters and the state. A parameter that
    is a `jax.Ref` reaches `loss_fn` as an array, and is updated in place.

    The numbers and the state are those of `value_and_grad`, `update` and `apply_updates`, so a run
    can switch at any step. A statistic of the whole gradient, such as a clip's norm, costs another
    backward pass. `step.explain` tells the number of passes, and why any leaf is not fused. For
    complex parameters, start `tx` with a rule that conjugates the gradient.

    >>> def loss(weights, x):
    ...     return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0].sum()
    >>> weights, x, tx = jnp.ones((4, 8, 8)) / 8, jnp.ones(8), gx.adam()
    >>> step = gx.fused_step(loss, tx)
    >>> weights, state, value = jax.jit(step, donate_argnums=(0, 1))(weights, tx.init(weights), x)
    >>> print(step.explain(weights, state, x))
    Backward passes: 1
    Leaves updated a layer at a time: 1
    Leaves updated as their gradient appears: 0
    Leaves that are not fused: 0
    """
    check_is_function(loss_fn)
    as_stage(tx)
    return FusedStep(loss_fn, chain(tx) if isinstance(tx, Rule) else tx, has_aux)


class Fusion(NamedTuple):
    """What a fused step does, by the leaves' paths.

    Attributes:
        passes: The number of backward passes in a step.
        by_layer: The stacks that are updated one layer at a time, inside their scan.
        by_leaf: The other leaves that are updated as soon as their gradient appears.
        unfused: The leaves whose whole gradient is held, each with the reason.
    """

    passes: int
    by_layer: list[str]
    by_leaf: list[str]
    unfused: dict[str, str]

    def __str__(self) -> str:
        lines = [
            f"Backward passes: {self.passes}",
            f"Leaves updated a layer at a time: {len(self.by_layer)}",
            f"Leaves updated as their gradient appears: {len(self.by_leaf)}",
            f"Leaves that are not fused: {len(self.unfused)}",
        ]
        return "\n".join([*lines, *(f"  {path}: {why}" for path, why in self.unfused.items())])


@dataclasses.dataclass(frozen=True, eq=False)
class FusedStep:
    """What `fused_step` returns."""

    loss_fn: Callable[..., Any]
    tx: Any
    has_aux: bool

    def __call__(
        self, params: PyTree, state: Any, *args: Any, **keywords: Any
    ) -> tuple[PyTree, Any, Any]:
        return _Traced(self, params, state, args, keywords).run()

    def explain(self, params: PyTree, state: Any, *args: Any, **keywords: Any) -> Fusion:
        """What a step with these arguments would do. An array may be a `jax.ShapeDtypeStruct`."""
        structure: Any
        leaves, structure = jax.tree.flatten((params, state, args, keywords))
        found = []

        def trace(arrays: dict[int, Any]) -> None:
            given = structure.unflatten(arrays.get(index, x) for index, x in enumerate(leaves))
            found.append(_Traced(self, *given).fusion())

        jax.eval_shape(trace, {i: x for i, x in enumerate(leaves) if hasattr(x, "shape")})
        return found[0]


class _Traced:
    """One call of a fused step, traced and scheduled."""

    def __init__(
        self, step: FusedStep, params: PyTree, state: Any, args: Any, keywords: Any
    ) -> None:
        _check_call(step.loss_fn, params, args, keywords)
        self.step, self.flat = step, FlatTree.of(params)
        self.refs = {path: x for path, x in self.flat.leaves.items() if is_reference(x)}
        self.arrays = FlatTree.of(as_arrays(self.flat.build(floats_in(params) | self.refs)))
        self.plan = Plan.of(as_stage(step.tx), self.arrays)
        self.params = self.plan.params
        loss, self.rebuild_aux = trace_loss(
            step.loss_fn, self.flat, self.params, args, {}, step.has_aux
        )
        gradient = Gradient(loss, self.params)
        reasons = {
            path: why
            for path, leaf in self.plan.leaves.items()
            if (why := gradient.why_not_by_layer(path, is_stack=0 in leaf.layers))
        }
        runner = DeferringRunner(set(filter(gradient.scan_of, self.params)), reasons)

        def update(grads: list[Any], params: list[Any], state: Any) -> Any:
            given, own = (dict(zip(self.params, x, strict=True)) for x in (grads, params))
            return self._update(runner, given, own, state, keywords)

        leaves, count = list(self.params.values()), len(self.params)
        self.inputs = [*[None] * count, *leaves, *jax.tree.leaves(state)]
        jaxpr, shapes = jax.make_jaxpr(update, return_shape=True)(leaves, leaves, state)
        self.outputs: Any = jax.tree.structure(shapes)
        self.variables = dict(zip(self.params, jaxpr.invars[count:], strict=False))
        grads = dict(zip(self.params, jaxpr.invars, strict=False))
        self.schedule = Schedule(gradient, jaxpr, grads, reasons)

    def _update(
        self, runner: DeferringRunner, grads: Leaves, params: Leaves, state: Any, keywords: Any
    ) -> tuple[Leaves, Any]:
        """The trained leaves after a step, and the new state."""
        tx, flat = self.step.tx, self.arrays
        args = flat.build(grads), state, flat.build(flat.leaves | params)
        if isinstance(getattr(tx, "update", None), Update):
            updates, state = tx.update.with_runner(runner, *args, **keywords)
        else:
            runner.needs_whole(grads, "an optax transformation")
            updates, state = tx.update(*args, **keywords)
        updates = FlatTree.of(updates).leaves
        kept = only(params, runner.reasons)
        new = apply_updates(kept, only(updates, kept))
        for path in params:
            if path not in kept:
                new[path] = runner.run([path], _add, updates[path], params[path], None)[1]
        return new, state

    def run(self) -> tuple[PyTree, Any, Any]:
        known = Values.start(self.schedule.update, self.inputs)
        loss, *aux = Passes(self.schedule, self.plan, self.variables, known).run()
        new, state = self.outputs.unflatten(known.read(self.schedule.update.outvars))
        loss = (loss, self.rebuild_aux(aux)) if self.step.has_aux else loss
        for path, ref in only(self.refs, new).items():
            ref[...] = new.pop(path)
        return self.flat.build(self.flat.leaves | new), state, loss

    def fusion(self) -> Fusion:
        schedule = self.schedule
        fused = [path for path in self.params if path not in schedule.reasons]
        by_layer = list(filter(schedule.site, fused))
        by_leaf = [path for path in fused if not schedule.site(path)]
        unfused = {path: schedule.reasons[path] for path in only(self.params, schedule.reasons)}
        return Fusion(schedule.passes, by_layer, by_leaf, unfused)


def _check_call(loss_fn: Callable[..., Any], params: PyTree, args: Any, keywords: Any) -> None:
    if any(find(params, State)):
        raise TypeError("`params` holds optimizer state. Call `step(params, state, *args)`.")
    # `update` ignores a keyword that it has no use for, so the loss would keep its default.
    if names := keywords.keys() - {"lr_scale"}:
        for index, each in enumerate(inspect.signature(loss_fn).parameters.values()):
            if each.name in names and (index > len(args) or each.kind == each.KEYWORD_ONLY):
                raise TypeError(
                    "Keywords of a fused step go to `tx.update`, so `loss_fn` would not get "
                    f"`{each.name}`. Pass it by position, or bind it with `functools.partial`."
                )


def _add(window: Any, update: jax.Array, param: jax.Array, shared: None) -> tuple[None, jax.Array]:
    with jax.numpy_dtype_promotion("standard"):
        return None, jnp.astype(param + update, param.dtype)
