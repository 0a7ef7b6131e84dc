"""The program that computes a loss and its gradients, and where in it each gradient appears."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, Var, jaxprs_in_params

from gradxform.jaxprs.equations import bodies, carry_of, operation
from gradxform.jaxprs.interpreter import bind, interpret
from gradxform.numerics.dtypes import is_float
from gradxform.trees.paths import Leaves

# Marks the cotangent of the loss. All equations after it belong to the backward pass.
_seed_p = Primitive("seed")
_seed_p.def_abstract_eval(lambda aval: aval)


class Origin(NamedTuple):
    """A variable is `root` after some `casts`, which can be applied to one layer at a time."""

    root: Any
    casts: tuple[JaxprEqn, ...]


class Gradient:
    """`value_and_grad` as one flat jaxpr, in which each scan over layers is an equation."""

    def __init__(self, loss: Any, params: Leaves) -> None:
        """`loss` is a jaxpr from `params` to the loss, followed by the arrays in its aux."""
        nested = jax.make_jaxpr(functools.partial(_value_and_grad, loss))(*params.values())
        self.jaxpr: Any = jax.make_jaxpr(functools.partial(_flattened, nested))(*params.values())
        eqns, outputs = self.jaxpr.eqns, len(loss.outvars)
        start = next(index for index, eqn in enumerate(eqns) if eqn.primitive is _seed_p)
        self.forward, self.seed, self.backward = eqns[:start], eqns[start], eqns[start + 1 :]
        self.results = self.jaxpr.outvars[:outputs]
        self.grads = dict(zip(params, self.jaxpr.outvars[outputs:], strict=True))
        self.paths = dict(zip(self.jaxpr.invars, params, strict=True))
        self._makers = {v: eqn for eqn in eqns for v in eqn.outvars}
        scans = (eqn for eqn in self.backward if eqn.primitive.name == "scan")
        self._stacked_by = {v: eqn for eqn in scans for v in _stacked_outputs(eqn)}

    def origin(self, variable: Any) -> Origin:
        casts: list[JaxprEqn] = []
        while (eqn := self._maker(variable)) and _is_cast(eqn):
            casts.insert(0, eqn)
            [variable] = eqn.invars
        return Origin(variable, tuple(casts))

    def scan_of(self, path: str) -> JaxprEqn | None:
        """The backward scan that makes a leaf's gradient one layer at a time, if there is one."""
        root = self.origin(self.grads[path]).root
        return self._stacked_by.get(root) if isinstance(root, Var) else None

    def why_not_by_layer(self, path: str, is_stack: bool) -> str | None:
        """What keeps a scan from giving this leaf's gradient one layer at a time, if anything."""
        root = self.origin(self.grads[path]).root
        last = self._maker(root)
        if last is None or self.scan_of(path):
            return None
        if is_stack and any(_has(body, "scan") for body in jaxprs_in_params(last.params)):
            return f"the scan over this stack is inside a `{operation(last)[0]}`"
        if is_stack and last.primitive.name == "scan":
            return "a loop reads this whole stack, and does not take it as its `xs`"
        todo, seen = [root], set[Var]()
        while todo:
            if (variable := todo.pop()) in self._stacked_by:
                if last.primitive.name == "add_any":
                    return "the loss reads this stack twice, as with a penalty or a second scan"
                return f"the model passes this stack through `{operation(last)[0]}` to its scan"
            eqn = self._maker(variable)
            inputs = [] if eqn is None or bodies(eqn) else _variables(eqn.invars)
            alike = {v for v in inputs if v.aval.size == root.aval.size} - seen
            seen |= alike
            todo += alike
        return None

    def _maker(self, variable: Any) -> JaxprEqn | None:
        return self._makers.get(variable) if isinstance(variable, Var) else None


def _value_and_grad(jaxpr: Any, *params: jax.Array) -> list[Any]:
    def loss_and_aux(*params: jax.Array) -> tuple[jax.Array, list[Any]]:
        loss, *aux = interpret(jaxpr, params)
        return jnp.asarray(loss), aux

    loss, pullback, aux = jax.vjp(loss_and_aux, *params, has_aux=True)
    if loss.shape or not jnp.issubdtype(loss.dtype, jnp.floating):
        raise TypeError(
            f"`loss_fn` must return one real float, but returned {loss.dtype} of shape "
            f"{loss.shape}. Take the mean over the batch."
        )
    return [loss, *aux, *pullback(_seed_p.bind(jnp.ones_like(loss)))]


def _flattened(jaxpr: Any, *params: jax.Array) -> list[Any]:
    """Evaluate a jaxpr with the calls inlined that would hide a scan, a cast or a lookup."""

    def evaluate(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        name, _ = operation(eqn)
        if name not in ("jit", "remat2"):
            return bind(eqn, args)
        [body] = bodies(eqn)
        is_simple = all(map(_is_cast, body.eqns)) or _has(body, "scatter-add")
        if not (_has(body, "scan") or (is_simple and name == "jit")):
            return bind(eqn, args)
        if name == "remat2":  # the barrier stops XLA from reusing the forward pass's results
            own = {i: x for i, x in enumerate(args) if not any(x is param for param in params)}
            own = lax.optimization_barrier(own)
            args = [own.get(index, x) for index, x in enumerate(args)]
        return interpret(body, args, evaluate)

    return interpret(jaxpr, params, evaluate)


def _has(jaxpr: Any, primitive: str) -> bool:
    inner = (body for eqn in jaxpr.eqns for body in bodies(eqn))
    is_here = any(eqn.primitive.name == primitive for eqn in jaxpr.eqns)
    return is_here or any(_has(body, primitive) for body in inner)


def _is_cast(eqn: JaxprEqn) -> bool:
    """Whether an equation changes only an array's dtype, or its placement within each layer."""
    name, params = operation(eqn)
    if name in ("sharding_constraint", "reshard"):
        spec = getattr(params.get("sharding") or params["dst_sharding"], "spec", None)
        return spec is not None and not any(spec[:1])
    return name in ("convert_element_type", "copy", "name") and is_float(eqn.invars[0].aval)


def _stacked_outputs(scan: JaxprEqn) -> list[Any]:
    """A scan's stacks. One number for each layer is a vector to the rules, so it stays whole."""
    carry = carry_of(scan)
    stacked: list[Any] = scan.outvars[carry.stop - carry.start :] if scan.params["length"] else []
    return [v for v in stacked if v.aval.ndim > 1]


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [v for v in atoms if isinstance(v, Var) and is_float(v.aval)]
