"""Reading the equations of a jaxpr, in the same way on every supported release of JAX."""

from typing import Any

from jax.extend.core import JaxprEqn


def operation(eqn: JaxprEqn) -> tuple[str, dict[str, Any]]:
    """An equation's name and parameters.

    With `jax_remat3` on, checkpoints and their names are objects that one generic primitive calls.
    They get the names that they have with the flag off.
    """
    if eqn.primitive.name != "call_hi_primitive":
        return eqn.primitive.name, eqn.params
    [called] = eqn.params.values()
    name = type(called).__name__
    return {"RematTraced": "remat2", "CheckpointName": "name"}.get(name, name), called.params


def bodies(eqn: JaxprEqn) -> tuple[Any, ...]:
    """The jaxprs inside an equation that an interpreter can enter."""
    name, params = operation(eqn)
    if name == "cond":
        return params["branches"]
    return (params["jaxpr"],) if name in ("jit", "remat2", "scan") else ()


def carry_of(scan: JaxprEqn) -> slice:
    """Where a scan's carry is among its operands. It compares ranks, which works on any JAX."""

    def unstacked(outer: Any, inner: Any) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    body = scan.params["jaxpr"]
    end = unstacked(scan.invars, body.invars)
    return slice(end - unstacked(scan.outvars, body.outvars), end)


def scan_options(scan: JaxprEqn) -> dict[str, Any]:
    """The keywords with which `lax.scan` runs as this equation does."""
    return {name: scan.params[name] for name in ("length", "reverse", "unroll")}
