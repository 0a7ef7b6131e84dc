"""Conditional work that updates its buffers in place."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")


def run_if(condition: jax.Array, function: Callable[[T], T], carry: T) -> T:
    """`function(carry) if condition else carry`, with the types of `carry` either way.

    `lax.cond` copies the buffers that a branch changes, and a loop that runs at most once does not.
    """

    def same_types(old: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.astype(a, jnp.result_type(b)), function(old), old)

    if not isinstance(condition, jax.core.Tracer):
        return same_types(carry) if condition else carry
    leaves, structure = jax.tree.flatten(carry)
    traced = jax.make_jaxpr(same_types)(carry)  # what `function` closes over becomes `consts`
    try:
        leaves = _loop_once(traced.jaxpr, condition, list(traced.consts), leaves)
    except TypeError as error:
        error.add_note(
            "Under `shard_map`, combine the gradients and any `weight` across devices before "
            "`accumulate` or `skip_nonfinite`, not inside them."
        )
        raise
    return jax.tree.unflatten(structure, leaves)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _loop_once(jaxpr: Any, condition: jax.Array, consts: list[Any], carry: list[Any]) -> list[Any]:
    def body(loop: Any) -> Any:
        return jnp.zeros_like(loop[0]), jax.core.eval_jaxpr(jaxpr, consts, *loop[1])

    return lax.while_loop(lambda loop: loop[0], body, (condition, carry))[1]


@_loop_once.defjvp
def _loop_once_jvp(jaxpr: Any, primals: Any, tangents: Any) -> Any:
    """A loop has no reverse derivative, so differentiate the equivalent branch."""

    def branch(consts: list[Any], carry: list[Any]) -> list[Any]:
        return lax.cond(
            primals[0], lambda: jax.core.eval_jaxpr(jaxpr, consts, *carry), lambda: carry
        )

    return jax.jvp(branch, primals[1:], tangents[1:])
