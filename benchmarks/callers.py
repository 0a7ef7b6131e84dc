"""The ways that users call an optimizer. Each returns a runner that takes one step."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import gradxform as gx

SCAN_STEPS = 8
BATCH = 4


def step(tx: Any, carry: Any, grads: Any, apply: Any = optax.apply_updates) -> Any:
    params, state = carry
    updates, state = tx.update(grads, state, params)
    return apply(params, updates), state


class Runner:
    """Calls `carry = function(carry, grads)`, compiled ahead of time unless `jit` is None."""

    compile_seconds: float | None = None
    scratch_bytes: int | None = None

    def __init__(self, function: Any, carry: Any, grads: Any, jit: dict[str, Any] | None) -> None:
        if jit is not None:
            jax.clear_caches()
            start = time.perf_counter()
            function = jax.jit(function, **jit).lower(carry, grads).compile()
            self.compile_seconds = time.perf_counter() - start
            self.scratch_bytes = function.memory_analysis().temp_size_in_bytes
        self.function, self.carry, self.grads = function, jax.tree.map(jnp.copy, carry), grads

    def __call__(self) -> Any:
        self.carry = self.function(self.carry, self.grads)
        return self.carry


DONATE = {"donate_argnums": 0}


def stacked(tree: Any, copies: int) -> Any:
    return jax.tree.map(lambda x: jnp.stack([x] * copies), tree)


def donated(tx: Any, params: Any, grads: Any) -> Runner:
    return Runner(functools.partial(step, tx), (params, tx.init(params)), grads, DONATE)


def jitted(tx: Any, params: Any, grads: Any) -> Runner:
    return Runner(functools.partial(step, tx), (params, tx.init(params)), grads, {})


def eager(tx: Any, params: Any, grads: Any) -> Runner:
    library = gx if type(tx).__module__.startswith("gradxform") else optax
    function = functools.partial(step, tx, apply=library.apply_updates)
    return Runner(function, (params, tx.init(params)), grads, None)


def scanned(tx: Any, params: Any, grads: Any) -> Runner:
    """Several steps in one call, each with its own gradients."""

    def steps(carry: Any, stack: Any) -> Any:
        return jax.lax.scan(lambda carry, grads: (step(tx, carry, grads), None), carry, stack)[0]

    return Runner(steps, (params, tx.init(params)), stacked(grads, SCAN_STEPS), DONATE)


def vmapped(tx: Any, params: Any, grads: Any) -> Runner:
    params, grads = stacked((params, grads), BATCH)
    carry = params, jax.vmap(tx.init)(params)
    return Runner(jax.vmap(functools.partial(step, tx)), carry, grads, DONATE)


def flax(tx: Any, params: Any, grads: Any) -> Runner:
    from flax.training.train_state import TrainState

    state = TrainState.create(apply_fn=None, params=params, tx=tx).replace(step=jnp.int32(0))
    return Runner(lambda state, grads: state.apply_gradients(grads=grads), state, grads, DONATE)


CALLERS: dict[str, Callable[[Any, Any, Any], Runner]] = {
    caller.__name__: caller for caller in (donated, jitted, eager, scanned, vmapped, flax)
}
