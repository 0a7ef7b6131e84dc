"""Running a schedule: one forward pass, and each backward pass with its share of the update."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from gradxform.engine.plan import Plan
from gradxform.engine.runner import Runner
from gradxform.fused.deferred import deferred_p
from gradxform.fused.gradient import Origin
from gradxform.fused.schedule import Schedule
from gradxform.jaxprs.equations import carry_of, scan_options
from gradxform.jaxprs.interpreter import Values, bind, interpret, repeat
from gradxform.numerics import xla
from gradxform.numerics.dtypes import is_float
from gradxform.numerics.sharding import gathered, on_mesh
from gradxform.numerics.windows import LayerWindow


class Passes:
    """`model` holds the values of the loss's variables, and `known` those of the update's."""

    def __init__(
        self, schedule: Schedule, plan: Plan, variables: dict[str, Var], known: Values
    ) -> None:
        self.schedule, self.gradient, self.known = schedule, schedule.gradient, known
        self.model = Values.start(self.gradient.jaxpr, plan.params.values())
        # For each parameter's variable in the loss, its variable in the update.
        self.twins = {v: variables[path] for v, path in self.gradient.paths.items()}
        self.replicas = {variables[path]: x.axis for path, x in plan.sharded.items() if x.axis}
        self.runner, self.kept = Runner(), list[Any]()

    def run(self) -> list[Any]:
        """Fill in the update's outputs, and return the loss and the arrays of its aux."""
        self.model.run(self.gradient.forward, functools.partial(self._model_equation, 0))
        for number, eqns in enumerate(self.schedule.between):
            if number:
                self._backward(number)
            self.known.run(eqns, self._update_equation)
        return self.model.read(self.gradient.results)

    def _backward(self, number: int) -> None:
        # Waiting for all earlier results stops XLA from merging this pass with an earlier one, and
        # lets it overwrite the parameters that those were computed from.
        seed = self.gradient.seed
        self.model[seed.outvars[0]] = xla.after(self.kept, *self.model.read(seed.invars))
        written: list[Any] = []

        def after_written(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
            # XLA would otherwise run ahead through unrolled layers, and hold their gradients.
            floats = {i: x for i, x in enumerate(args) if written and _is_float_array(x)}
            floats = floats and xla.after(written, floats)
            return self._model_equation(number, eqn, [floats.get(*x) for x in enumerate(args)])

        for eqns, paths, work in self.schedule.moments(number, self.known):
            self.model.run(eqns, after_written)
            for path in paths:
                [grad] = self.model.read([self.gradient.grads[path]])
                self.known[self.schedule.grads[path]] = grad
                self.kept += [grad] * (path in self.schedule.reasons)
            self.known.run(work, self._update_equation)
            is_last = number == self.schedule.passes
            if not self.replicas:  # Under `shard_state`, the wait costs more memory than it saves.
                written = self.known.read(v for eqn in work for v in _lasting(eqn, is_last))

    def _update_equation(self, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        if eqn.primitive is not deferred_p:
            return bind(eqn, args)
        call = eqn.params["call"]
        if call.is_sum and eqn.outvars[0] in self.known:
            return self.known.read(eqn.outvars)
        results = jax.tree.leaves(
            self.runner.run(call.paths, call.work, *call.inputs.unflatten(args))
        )
        self.kept += results * call.is_sum
        return results

    def _model_equation(self, number: int, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        if number > 1 and eqn.primitive.name == "broadcast_in_dim" and not jnp.ndim(args[0]):
            # XLA would make the zeros of an embedding's gradient once, and hold them for each pass.
            args = xla.after(self.model[self.gradient.seed.outvars[0]], args)
        if eqn.primitive.name != "scan" or not eqn.params["length"]:
            return bind(eqn, args)
        # A scan over weights reads and casts them itself, so that it needs no copy of the stack.
        origins = {
            i: self.gradient.origin(eqn.invars[i]) for i in range(carry_of(eqn).stop, len(args))
        }
        weights = {
            i: x for i, x in origins.items() if isinstance(x.root, Var) and x.root in self.twins
        }
        work = self.schedule.due(eqn, number)
        if not work and not any(origin.casts for origin in weights.values()):
            return bind(eqn, args)
        return self._scan(eqn, args, weights, work, number == self.schedule.passes)

    def _scan(
        self,
        eqn: JaxprEqn,
        args: list[Any],
        weights: dict[int, Origin],
        work: list[JaxprEqn],
        is_last: bool,
    ) -> list[Any]:
        """A model's scan, with some deferred work on each layer after its body."""
        carried, length = carry_of(eqn), eqn.params["length"]
        size = carried.stop - carried.start
        replaced = {old: new for each in work for old, new in _slots(each)} if is_last else {}
        sums = [v for each in work if each.params["call"].is_sum for v in each.outvars]
        sums = [v for v in sums if v not in self.known]
        paths = [path for path in self.schedule.grads if work and self.schedule.site(path) is eqn]

        def body(carry: Any, scanned: Any) -> Any:
            (state, stacks), (index, xs) = carry, scanned
            window = LayerWindow(index, length)
            layer = _Layer(window, self.known, self.replicas)
            layer.whole.update(zip(replaced, stacks, strict=True))
            xs |= {i: _cast(x, layer[self.twins[x.root]])[0] for i, x in weights.items()}
            inputs = [*args[: carried.start], *state, *(xs[i] for i in sorted(xs))]
            outputs = interpret(eqn.params["jaxpr"], inputs)
            if replaced:  # the body must have read the weights before they are overwritten
                stacks = xla.after(outputs, stacks)
                layer.whole.update(zip(replaced, stacks, strict=True))
            by_variable = dict(zip(eqn.outvars, outputs, strict=True))
            for path in paths:
                origin = self.gradient.origin(self.gradient.grads[path])
                layer[self.schedule.grads[path]] = _cast(origin, by_variable[origin.root][None])
            for each in work:
                layer.do(each)
            outputs, new = xla.all_at_once(index, (outputs, layer.read(replaced.values())))
            stacks = list(map(window.put, stacks, new))
            return (outputs[:size], stacks), (outputs[size:], [x[0] for x in layer.read(sums)])

        xs = {i: args[i] for i in range(carried.stop, len(args)) if i not in weights}
        carry = args[carried], list(map(on_mesh, self.known.read(replaced)))
        results = lax.scan(body, carry, (jnp.arange(length), xs), **scan_options(eqn))
        (state, stacks), (ys, totals) = results
        self.known.update(zip([*replaced.values(), *sums], [*stacks, *totals], strict=True))
        self.kept += totals
        return [*state, *ys]


class _Layer(Values):
    """One layer's part of the update's variables. What it lacks comes from the `whole` arrays."""

    def __init__(
        self, window: LayerWindow, whole: dict[Var, Any], replicas: dict[Var, str]
    ) -> None:
        self.window, self.whole, self.replicas = window, Values(whole), replicas

    def __missing__(self, variable: Var) -> jax.Array:
        part = self.window.take(self.whole[variable])
        # Under `shard_state`, XLA would otherwise shard the weights and gather whole stacks later.
        return gathered(part, self.replicas[variable]) if variable in self.replicas else part

    def do(self, eqn: JaxprEqn) -> None:
        """Run some deferred work on this layer."""
        call = eqn.params["call"]
        sliced = call.inputs.num_leaves - call.inputs.children()[2].num_leaves
        args = self.read(eqn.invars[:sliced]) + self.whole.read(eqn.invars[sliced:])
        results = call.work(self.window, *call.inputs.unflatten(args))
        self.update(zip(eqn.outvars, jax.tree.leaves(results), strict=True))


def _slots(eqn: JaxprEqn) -> Sequence[tuple[Any, Any]]:
    """The variables of the old and the new value of each array that deferred work stores."""
    call = eqn.params["call"]
    (arrays, stored, _), (results, _) = call.inputs.children(), call.outputs.children()
    old = eqn.invars[arrays.num_leaves :][: stored.num_leaves]
    return list(zip(old, eqn.outvars[results.num_leaves :], strict=True))


def _lasting(eqn: JaxprEqn, is_last_pass: bool) -> list[Any]:
    """The results of an equation that outlive a pass: sums, and at last slots and parameters."""
    if eqn.primitive is not deferred_p:
        return []
    if eqn.params["call"].is_sum:
        return eqn.outvars
    return [new for _, new in _slots(eqn)] if is_last_pass else []


def _is_float_array(x: Any) -> bool:
    return not isinstance(x, jax.Ref) and is_float(x)


def _cast(origin: Origin, x: jax.Array) -> jax.Array:
    for eqn in origin.casts:
        x = repeat(eqn, x)
    return x
