"""Learning the roles of an optax transformation that a gradxform wrapper holds.

It cannot declare them, so it is traced, and the trace is evaluated on one element of each leaf.
Its Python code never sees those values, and a trace that has side effects is not evaluated.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from gradxform.engine.plan import Plan
from gradxform.engine.rule import Role
from gradxform.numerics.dtypes import is_float, working_dtype
from gradxform.trees.paths import FlatTree

Roles = tuple[Role, ...]


class Trial:
    """The roles of one transformation, remembered for each tree that it has met."""

    def __init__(self, tx: Any) -> None:
        self._tx = tx
        self._known: dict[Any, dict[str, Roles]] = {}

    def roles(self, plan: Plan) -> dict[str, Roles]:
        if not plan.flat.leaves:  # the tree is not known yet
            return dict.fromkeys(plan.leaves, ("unknown",))
        key = plan.flat.structure, tuple((path, x.shape) for path, x in plan.leaves.items())
        if key not in self._known:
            try:
                self._known[key] = _try(self._tx, plan)
            except Exception:  # it may need keywords, real shapes or a mesh, or hold tracers
                self._known[key] = dict.fromkeys(plan.leaves, ("unknown",))
        return self._known[key]


def _try(tx: Any, plan: Plan) -> dict[str, Roles]:
    def trace(shape_of: Callable[[tuple[int, ...]], tuple[int, ...]]) -> tuple[Any, Any, set[str]]:
        """The jaxpr of an update, the shapes of its state, and the leaves that it changes."""
        changed: set[str] = set()

        def update(grads: Any, params: Any) -> Any:
            tree = plan.flat.build(params)
            state = jax.tree.map_with_path(_after_one_step, tx.init(tree))
            updates = FlatTree.of(tx.update(plan.flat.build(grads), state, tree)[0]).leaves
            changed.update(path for path in grads if updates[path] is not grads[path])
            return [updates[path] for path in plan.leaves], state

        leaves = plan.leaves.items()
        like = {p: jax.ShapeDtypeStruct(shape_of(x.shape), working_dtype(x)) for p, x in leaves}
        jaxpr, (_, state) = jax.make_jaxpr(update, return_shape=True)(like, like)
        return jaxpr, state, changed

    _, state, changed = trace(lambda shape: shape)
    jaxpr, tiny_state, tiny_changed = trace(lambda shape: (1,) * len(shape))
    structures: Any = jax.tree.structure(state), jax.tree.structure(tiny_state)
    if jaxpr.effects or changed != tiny_changed or structures[0] != structures[1]:
        return dict.fromkeys(changed, ("unknown",))  # as under a mask that depends on sizes

    @functools.cache
    def respond(grad: float, param: float) -> dict[str, float]:
        values = np.repeat([grad, param], len(plan.leaves))
        args = [np.full(x.shape, v, x.dtype) for x, v in zip(jaxpr.in_avals, values, strict=True)]
        with jax.ensure_compile_time_eval():
            results = jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *args)
        return {p: np.asarray(x).real.item() for p, x in zip(plan.leaves, results, strict=False)}

    return {path: tuple(_roles(lambda *at, p=path: respond(*at)[p], state)) for path in changed}


def _roles(response: Callable[..., float], state: Any) -> Iterator[Role]:
    """One leaf's roles, from its update as a function of its gradient and its parameter."""
    up, down = response(3, 1), response(-3, 1)
    if any(map(is_float, jax.tree.leaves(state))):
        is_invariant = up != down and math.isclose(response(0.01, 1), up, rel_tol=0.01)
        yield "normalizer" if is_invariant else "direction"
    # `optax.sgd(1.0)` negates too, but its state is a chain's.
    if up == -3 and not jax.tree.leaves(state, is_leaf=lambda node: type(node) is tuple):
        yield "negation"
    elif up < down or (up == down and np.signbit(up)):  # a rate that is still zero gives -0.0
        yield "learning_rate"
    elif up == down:
        yield "unknown"
    else:
        if response(0, 2) > response(0, 1):
            yield "penalty"
        # It may end a step unless, like a clip, it has no state and leaves a small gradient alone.
        is_filter = not jax.tree.leaves(state) and response(2**-30, 0) == 2**-30
        yield "filter" if is_filter else "scale"


def _after_one_step(path: Any, x: Any) -> Any:
    """At step 0, a schedule that warms up from zero would hide what it scales."""
    return x + 1 if path[-1:] == (jax.tree_util.GetAttrKey("count"),) else x
