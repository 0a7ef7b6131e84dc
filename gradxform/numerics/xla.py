"""Workarounds for XLA. Each has a test of the compiled program, for a CPU or in `tests/cuda`.

A choice between back ends uses `lax.platform_dependent`, which follows the compile target. The
host's back end would be wrong for an exported or ahead-of-time compiled step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import get_opaque_trace_state

from gradxform.numerics.elementwise import from_bits, to_bits
from gradxform.numerics.sharding import is_on_host, sharded_like, spans_devices, varying_axes

T = TypeVar("T")

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_tracing() -> bool:
    return get_opaque_trace_state() != _EAGER


def opaque_true(count: jax.Array) -> jax.Array:
    """True, from a step count, in a form that XLA:CPU cannot constant-fold."""
    return lax.platform_dependent(count, cpu=lambda n: n >= 0, default=lambda n: (n >= 0) | True)


def materialized(x: T) -> T:
    """Compute small arrays in a kernel of their own, not once for each element of a consumer."""
    return lax.optimization_barrier(x)


def after(earlier: Any, x: T) -> T:
    """`x`, once `earlier` is computed. XLA otherwise starts on all that it can, and holds it."""
    later = lax.optimization_barrier((x, earlier))[0]
    # Under `shard_map`, JAX 0.10.2 makes each result vary wherever any operand does.
    return jax.tree.map(lambda a, b: a if varying_axes(a) == varying_axes(b) else b, later, x)


def overwrite(condition: jax.Array, new: T, old: T) -> T:
    """`new if condition else old`, for buffers that are donated and then read again.

    Without the select, XLA:CPU duplicates the computation of `new` into each consumer's fusion.
    Those then read `old` after its buffer is overwritten, so it must be copied first.
    """
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def max_abs(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The largest magnitude of float32 `x`, or NaN, along some axes, which keep a length of 1.

    The plain form writes `abs(x)` to memory, on a CPU always and on a GPU if it reduces columns.
    """

    def larger(a: jax.Array, b: jax.Array) -> jax.Array:
        return lax.max(lax.abs(a), lax.abs(b))

    def in_reducer(x: jax.Array) -> jax.Array:
        return jnp.abs(lax.reduce(x, np.float32(0), larger, axes))

    def variadic(x: jax.Array) -> jax.Array:
        bits, zero = to_bits(x) & 0x7FFFFFFF, np.int32(0)  # these compare as the magnitudes do
        maxima = functools.partial(jax.tree.map, lax.max)
        reduce = functools.partial(lax.reduce, init_values=(zero, zero), computation=maxima)
        if not axes or axes[-1] == x.ndim - 1:
            return from_bits(jnp.maximum(*reduce((bits, bits), dimensions=axes)))
        # Down a column, only a loop short enough to unroll is vectorized.
        last = axes[-1]
        fold = max(n for n in range(1, 33) if x.shape[last] % n == 0)
        bits = bits.reshape(*x.shape[:last], -1, fold, *x.shape[last + 1 :])
        return from_bits(jnp.maximum(*reduce((bits, bits), dimensions=[last + 1])).max(tuple(axes)))

    if spans_devices(x) or not isinstance(x.size, int):  # an all-reduce needs a standard reducer
        return from_bits(jnp.max(to_bits(x) & 0x7FFFFFFF, tuple(axes), keepdims=True))
    return lax.expand_dims(lax.platform_dependent(x, cpu=variadic, default=in_reducer), axes)


def summable(x: jax.Array) -> jax.Array:
    """`x`, in a form that is safe to sum over its first axis.

    If `x` is a broadcast along that axis, jaxlib 0.10.2 fuses it into a CPU reduction whose threads
    race, and the sum comes out too large. A reshape keeps the two apart and moves no data. The
    barrier stops XLA from simplifying that reshape away.
    """

    def reshaped(x: jax.Array) -> jax.Array:
        return lax.optimization_barrier(x.ravel()).reshape(x.shape)

    # JAX 0.12.2 sums rightly, and would write `x` to memory. A mesh would all-gather the reshape.
    if x.ndim < 2 or jax.__version_info__ >= (0, 12, 2) or spans_devices(x):
        return x
    return lax.platform_dependent(x, cpu=reshaped, default=lambda x: x)


def sum_each(arrays: Sequence[jax.Array], axes: Sequence[int]) -> list[jax.Array]:
    """The sum of each of some arrays of one shape along some axes, which keep a length of 1.

    These are made one reduction. A GPU kernel that overwrites its inputs can hold only one, and a
    CPU then reads an array that they share only once.
    """
    if any(map(spans_devices, arrays)):  # an all-reduce needs a standard reducer
        return [x.sum(axes, keepdims=True) for x in arrays]
    zeros = [np.zeros((), x.dtype) for x in arrays]
    sums = lax.reduce(list(arrays), zeros, functools.partial(jax.tree.map, lax.add), axes)
    return [lax.expand_dims(x, axes) for x in sums]


def sum_together(arrays: Sequence[jax.Array]) -> jax.Array:
    """The sum of all elements of some arrays, in a few kernels however many arrays there are.

    Without the barrier, XLA rewrites a sum of a concatenation into one reduction for each part.
    """
    with jax.numpy_dtype_promotion("standard"):
        return lax.optimization_barrier(jnp.concatenate([x.ravel() for x in arrays])).sum()


def run_if(condition: jax.Array, function: Callable[[T], T], carry: T) -> T:
    """`function(carry) if condition else carry`, with the types of `carry` either way.

    `lax.cond` copies each buffer that a branch changes. A while loop that runs at most once updates
    them in place, and XLA:CPU lets such loops share one block of scratch memory.
    """

    def same_types(old: Any) -> Any:
        def like(a: Any, b: Any) -> jax.Array:
            return sharded_like(jnp.astype(a, jnp.result_type(b)), b)

        return jax.tree.map(like, function(old), old)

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
    @jax.custom_batching.custom_vmap
    def loop(condition: jax.Array, consts: list[Any], carry: list[Any]) -> list[Any]:
        def body(state: Any) -> Any:
            return jnp.zeros_like(state[0]), jax.core.eval_jaxpr(jaxpr, consts, *state[1])

        return lax.while_loop(lambda state: state[0], body, (condition, carry))[1]

    @loop.def_vmap
    def batched(size: int, is_batched: Any, *args: Any) -> Any:
        """`checkify` cannot handle a while loop whose predicate is batched."""
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        return jax.vmap(functools.partial(_branch, jaxpr), axes)(*args), [True] * len(carry)

    return loop(condition, consts, carry)


@_loop_once.defjvp
def _loop_once_jvp(jaxpr: Any, primals: Any, tangents: Any) -> Any:
    """A while loop has no reverse derivative, so differentiate the equivalent branch."""
    return jax.jvp(functools.partial(_branch, jaxpr, primals[0]), primals[1:], tangents[1:])


def _branch(jaxpr: Any, condition: jax.Array, consts: list[Any], carry: list[Any]) -> list[Any]:
    return lax.cond(condition, lambda: jax.core.eval_jaxpr(jaxpr, consts, *carry), lambda: carry)


def all_at_once(count: jax.Array, x: T) -> T:
    """`x`, with all of it computed before any of it is used. `count` is any nonnegative integer.

    The CPU compiler of JAX 0.10 ignores barriers when it decides whether a loop can overwrite an
    array in place, and copies the array. It cannot see through a branch.
    """
    if jax.__version_info__ >= (0, 11) or any(map(is_on_host, jax.tree.leaves(x))):
        return x

    def on_cpu(x: T) -> T:
        return lax.cond(opaque_true(count), lambda: x, lambda: jax.tree.map(jnp.zeros_like, x))

    return lax.platform_dependent(x, cpu=on_cpu, default=lambda x: x)
