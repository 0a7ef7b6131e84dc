"""Recording the size of each leaf's gradient, parameter and step."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import jax
import jax.numpy as jnp

from gradxform.engine.context import Context, both
from gradxform.engine.plan import Plan
from gradxform.engine.rule import Leaf, Role
from gradxform.engine.stage import Stage, Wrapper
from gradxform.interop.transformation import Transform, as_stage, transformation
from gradxform.numerics import norms
from gradxform.numerics.elementwise import nonzero, safe_sqrt
from gradxform.numerics.sharding import unsharded, varying_axes
from gradxform.trees.checks import FRESH_STATE, check_state_type
from gradxform.trees.paths import Leaves, describe

FIGURES = ("grad_rms", "param_rms", "update_ratio")


@transformation
def monitor(tx: Transform) -> Stage:
    """Step as `tx` does, and give `metrics(state)["leaves"][path]` three figures for each leaf.

    - `grad_rms`: the root mean square of its last gradient. This is recorded even if a guard skips
      the step, so it shows which leaf was not finite.
    - `param_rms`: that of the parameter before the last real step.
    - `update_ratio`: that of the last real step, before any rounding, over `param_rms`.

    A stack of layers has one of each for every layer. With `Rows`, they are those of the batch's
    rows. `gradxform.plot.layer_history` draws them over time.

    >>> tx, params = gx.monitor(gx.sgd(0.5)), {"w": jnp.full(4, 4.0)}
    >>> _, state = tx.update({"w": jnp.full(4, 2.0)}, tx.init(params), params)
    >>> jax.tree.map(float, gx.metrics(state)["leaves"])
    {'w': {'grad_rms': 2.0, 'param_rms': 4.0, 'update_ratio': 0.25}}
    """
    return Monitor(as_stage(tx))


class MonitorState(NamedTuple):
    """`figures` has an array for each leaf, with `FIGURES` along its last axis."""

    figures: dict[str, jax.Array]
    inner: Any

    def by_path(self) -> dict[str, dict[str, jax.Array]]:
        """The figures as `metrics` shows them. Flax NNX wraps each array in a variable."""
        arrays = {unquote(key[1:]): jax.tree.leaves(x)[0] for key, x in self.figures.items()}
        return {p: {name: x[..., i] for i, name in enumerate(FIGURES)} for p, x in arrays.items()}


class Monitor(Wrapper):
    fields = MonitorState._fields

    def roles(self, plan: Plan) -> Iterator[tuple[Role, str, Collection[str]]]:
        yield "record", "leaves", plan.leaves

    def init(self, plan: Plan) -> MonitorState:
        zero = plan.zero(jnp.float32)
        figures = {_key(path): jnp.full(_shape(leaf), zero) for path, leaf in plan.leaves.items()}
        return MonitorState(figures, plan.inner.init())

    def update(
        self, plan: Plan, grads: Leaves, state: Any, context: Context
    ) -> tuple[Leaves, MonitorState]:
        check_state_type(state, self.fields)
        if context.params is None:
            raise ValueError("`monitor` needs the parameters: call `update(grads, state, params)`.")
        updates, inner = plan.inner.update(grads, state.inner, context)
        before, after = (plan.inner.steps(x, plan.leaves) for x in (state.inner, inner))
        figures = dict(state.figures)
        for path, leaf in plan.leaves.items():
            old = figures.get(_key(path))
            if old is None or old.shape != _shape(leaf):
                raise ValueError(f"The state has no figures for {describe(path)}. {FRESH_STATE}")
            grad, param, step = _rms(
                leaf, grads.get(path), context.params[path], updates.get(path), context
            )
            step *= context.lr_scale.yet_to_apply("leaves", [path])
            new = jnp.stack([grad, param, jnp.where(step == 0, 0, step / param)], -1)
            is_real = both(context.gate.call, after[path] != before[path])
            is_kept = jnp.array([False, True, True]) & ~is_real
            figures[_key(path)] = jnp.where(jnp.broadcast_to(is_kept, old.shape), old, new)
        return updates, MonitorState(figures, inner)


def _rms(leaf: Leaf, grad: Any, param: jax.Array, step: Any, context: Context) -> list[jax.Array]:
    """Each layer's root mean square of the three. Only a gradient's squares may be out of range."""
    shape, kept = _shape(leaf)[:-1], leaf.layers
    size: Any = math.prod(leaf.shape) // max(math.prod(shape), 1)
    arrays = [jnp.zeros_like(param) if x is None else x for x in (grad, param, step)]
    if rows := context.runner.rows.get(leaf.path):
        kept, arrays = (), list(map(rows.zero_padding, arrays))
        size = jnp.sum(rows.indices < rows.length) * math.prod(leaf.shape[1:])

    def totals(reduce: Callable[..., Any], x: Any) -> list[jax.Array]:
        others = [axis for axis in range(param.ndim) if axis not in kept]
        sums = context.runner.measure(leaf.path, reduce, x, kept)
        return [unsharded(each.sum(others)) for each in sums]

    norm, scale = norms.norm_from(totals(norms.square_sums, arrays[0]))
    rest = map(safe_sqrt, totals(norms.plain_square_sums, arrays[1:]))
    # Under `shard_map`, the sums are over all shards, but the shapes are those of one.
    shards = [math.prod(map(jax.lax.axis_size, varying_axes(x))) for x in arrays]
    roots = [jnp.sqrt(nonzero(jnp.asarray(size, norm.dtype)) * count) for count in shards]
    results = norm / roots[0] / scale, *map(jnp.divide, rest, roots[1:])
    return [jnp.broadcast_to(x.astype(jnp.float32), shape) for x in results]


def _shape(leaf: Leaf) -> tuple[int, ...]:
    return (*(leaf.shape[axis] for axis in leaf.layers), len(FIGURES))


def _key(path: str) -> str:
    """A path as a key that Orbax can save: never empty, and without slashes."""
    return "_" + quote(path, safe="")
