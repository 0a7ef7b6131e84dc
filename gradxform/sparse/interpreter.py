"""Evaluates a loss's jaxpr with a perturbation added to the rows of each lookup.

The gradient with respect to a perturbation of zeros is the gradient of those rows. The tables are
never differentiated, so nothing of their size is made.
"""

import dataclasses
import functools
import itertools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from gradxform.jaxprs.equations import bodies, carry_of, operation, scan_options
from gradxform.jaxprs.interpreter import bind, interpret, repeat
from gradxform.numerics.dtypes import is_float, is_half
from gradxform.numerics.sharding import replicated, sharded_like, varying, varying_axes
from gradxform.sparse.activity import Activity, Scope
from gradxform.sparse.lookups import DROPPED, is_lookup, locate
from gradxform.trees.paths import Leaves, describe

# An array for each lookup, under the table's path and the lookup's place in the program.
ByLookup = dict[tuple[str, Scope], jax.Array]
Result = tuple[list[Any], ByLookup]  # outputs, and the indices of the rows read on the way

_PLACEMENTS = ("sharding_constraint", "reshard", "mesh_cast", "device_put", "pvary")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Table:
    """Stands for a table, and defers what was done to all of it until rows are read.

    As a pytree without leaves, it passes through control flow and leaves the array where it is.
    """

    path: str
    stopped: bool = False
    casts: tuple[np.dtype, ...] = ()
    placements: tuple[JaxprEqn, ...] = dataclasses.field(default=(), compare=False)

    def after(self, eqn: Any) -> "Table | None":
        """The result of an equation, if that is still this table."""
        name, _ = operation(eqn)
        if name in ("copy", "name"):
            return self
        if name == "stop_gradient":
            return dataclasses.replace(self, stopped=True)
        if name == "convert_element_type" and is_float(eqn.outvars[0].aval):
            return dataclasses.replace(self, casts=(*self.casts, eqn.params["new_dtype"]))
        if name in _PLACEMENTS and len(eqn.invars) == 1:
            return dataclasses.replace(self, placements=(*self.placements, eqn))
        return None

    def cast(self, x: jax.Array) -> jax.Array:
        return functools.reduce(lax.convert_element_type, self.casts, x)


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Without perturbations it only finds the indices, which tell the perturbations' shapes."""

    tables: Leaves
    activity: Activity
    perturbations: ByLookup
    in_loop: bool = False

    def run(self, scope: Scope, jaxpr: Any, args: Any) -> Result:
        found: ByLookup = {}
        numbers = itertools.count()

        def evaluate(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
            outputs, indices = self._step((*scope, next(numbers)), eqn, inputs)
            found.update(indices)
            return outputs

        outputs = interpret(jaxpr, args, evaluate)
        return outputs, jax.tree.map(replicated, found)  # An equation may have had its own mesh.

    def array(self, x: Any, eqn: JaxprEqn | None = None, active: bool = False) -> Any:
        """`x` as an array for `eqn`. A table must not get a gradient this way."""
        if not isinstance(x, Table):
            return x
        if eqn is not None and active and not x.stopped:
            _refuse(x, eqn)
        return x.cast(self._placed(x))

    def _step(self, place: Scope, eqn: JaxprEqn, args: list[Any]) -> Result:
        if not any(isinstance(x, Table) for x in args):
            return bind(eqn, args), {}
        if bodies(eqn):
            rules = {"jit": self._jit, "remat2": self._remat, "scan": self._scan}
            return rules.get(operation(eqn)[0], self._cond)(place, eqn, args)
        active = any(self.activity.of(place[:-1], eqn.outvars))
        if isinstance(args[0], Table):
            if table := args[0].after(eqn):
                return [table], {}
            if is_lookup(eqn):
                return self._lookup(place, eqn, args, active)
        return bind(eqn, [self.array(x, eqn, active) for x in args]), {}

    def _placed(self, table: Table) -> jax.Array:
        array = self.tables[table.path]
        for eqn in table.placements:
            array = repeat(eqn, array)
        return array

    def _lookup(self, place: Scope, eqn: JaxprEqn, args: list[Any], active: bool) -> Result:
        table, *starts = args
        array, key = self._placed(table), (table.path, place)
        if self.in_loop and is_half(array):
            # XLA's CPU backend may widen the table to read it, and hoist that out of the loop.
            array, starts = lax.optimization_barrier((array, starts))
        fill = eqn.params.get("fill_value")
        if table.casts and fill and not _fits(fill, array.dtype):
            array = table.cast(array)  # cast first, so that the fill value is not rounded
        [result] = bind(eqn, [array, *starts])
        if table.stopped or not active or not result.size:
            return [table.cast(result)], {}
        indices, read = locate(eqn, array.shape, [replicated(jnp.asarray(x)) for x in starts])
        if key in self.perturbations:
            perturbation = read(replicated(self.perturbations[key])).reshape(result.shape)
            result += sharded_like(perturbation.astype(result.dtype), result)
        return [table.cast(result)], {key: varying(indices, varying_axes(result))}

    def _jit(self, place: Scope, eqn: JaxprEqn, args: list[Any]) -> Result:
        return self.run((*place, 0), bodies(eqn)[0], args)

    def _remat(self, place: Scope, eqn: JaxprEqn, args: list[Any]) -> Result:
        _, params = operation(eqn)
        policy, prevent_cse = params["policy"], bool(np.any(params.get("prevent_cse", True)))
        body = functools.partial(self._jit, place, eqn, args)
        return jax.checkpoint(body, policy=policy, prevent_cse=prevent_cse)()

    def _scan(self, place: Scope, eqn: JaxprEqn, args: list[Any]) -> Result:
        scope, jaxpr, carried = (*place, 0), eqn.params["jaxpr"], carry_of(eqn)
        inputs = list(zip(args, self.activity.of(scope, jaxpr.invars), strict=True))
        init = [
            x if isinstance(x, Table) and active and not x.stopped else self.array(x)
            for x, active in inputs[carried]
        ]
        xs = [self.array(x, eqn, active) for x, active in inputs[carried.stop :]]

        def body(carry: list[Any], scanned: Any) -> Any:
            inner = dataclasses.replace(self, perturbations=scanned[1], in_loop=True)
            outputs, found = inner.run(scope, jaxpr, [*args[: carried.start], *carry, *scanned[0]])
            for i, active in enumerate(self.activity.of(scope, jaxpr.outvars)):
                if i >= len(carry) or not isinstance(carry[i], Table):
                    outputs[i] = self.array(outputs[i], eqn, active)
                elif not isinstance(outputs[i], Table) or outputs[i] != carry[i]:
                    _refuse(carry[i], eqn)
            return outputs[: len(carry)], (outputs[len(carry) :], found)

        inside = {key: x for key, x in self.perturbations.items() if key[1][: len(scope)] == scope}
        carry, stacked = lax.scan(body, init, (xs, inside), **scan_options(eqn))
        ys, found = stacked
        return [*carry, *ys], found

    def _cond(self, place: Scope, eqn: JaxprEqn, args: list[Any]) -> Result:
        runs = [
            functools.partial(self.run, (*place, number), jaxpr, args[1:])
            for number, jaxpr in enumerate(bodies(eqn))
        ]
        outputs, founds = zip(*map(jax.eval_shape, runs), strict=True)
        agreed = [all(x == xs[0] for x in xs) for xs in zip(*outputs, strict=True)]
        actives = self.activity.of(place[:-1], eqn.outvars)
        # All branches must return the same keys, so each reports the others' lookups as dropped.
        dropped = {key: _dropped(x) for found in founds for key, x in found.items()}

        def branch(run: Any) -> Result:
            outputs, found = run()
            flagged = zip(outputs, agreed, actives, strict=True)
            outputs = [x if same else self.array(x, eqn, active) for x, same, active in flagged]
            return outputs, dropped | found

        return lax.switch(args[0], [functools.partial(branch, run) for run in runs])


def _dropped(indices: Any) -> jax.Array:
    return varying(jnp.full(indices.shape, DROPPED, indices.dtype), varying_axes(indices))


def _fits(value: Any, dtype: np.dtype) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(np.asarray(value).astype(dtype).item(), value, equal_nan=True)


def _refuse(table: Table, eqn: JaxprEqn) -> NoReturn:
    raise ValueError(
        f"The gradient of {describe(table.path)} is dense: the loss passes the whole table to "
        f"`{operation(eqn)[0]}` at {source_info_util.summarize(eqn.source_info)}. Look up the "
        "rows first and apply that to them, put this use under `jax.lax.stop_gradient`, or, as "
        "for tied weights, leave the leaf out of the pattern."
    )
