"""The norm over all leaves: measuring it, clipping by it and recording it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradxform.engine.rule import Gradients, Rule, Slots, Step
from gradxform.interop.transformation import transformation
from gradxform.numerics import rows
from gradxform.numerics.arguments import Limit, Scalar
from gradxform.numerics.norms import scaled_norm
from gradxform.trees.paths import PyTree, floats_in, is_leaf
from gradxform.trees.rows import Rows
from gradxform.wrappers.metrics import BUILT_IN_METRICS


class ClipByGlobalNorm(Rule):
    """Multiply by `min(1, max_norm / ‖grads‖)`, in two factors whose product may underflow."""

    max_norm: Limit
    reach = "element"
    monotone = True

    def prepare(self, count: Array, grads: Gradients) -> tuple[Array, Array]:
        norm, scale = grads.scaled_norm()
        within = norm <= self.max_norm * scale
        ratio = self.max_norm / jnp.where(within, 1, norm)
        return jnp.where(within, 1, scale), jnp.where(within, 1, ratio)

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        scale, ratio = step.shared
        return grad * scale * ratio


class RecordNorm(Rule):
    """Report the norm over all leaves. A record with no slots has no `update` to run."""

    name: str
    role = "record"

    def prepare(self, count: Array, grads: Gradients) -> Array:
        return grads.norm()


@transformation
def clip_by_global_norm(max_norm: Scalar) -> Rule:
    """Shrink all gradients by one factor, so that their joint norm is at most `max_norm`.

    >>> tx, grad = gx.clip_by_global_norm(5.0), jnp.array([3e19, 4e19])
    >>> tx.update(grad, tx.init(grad))[0].round(4)
    Array([3., 4.], dtype=float32)
    """
    return ClipByGlobalNorm(max_norm)


@transformation
def record_norm(name: str = "grad_norm") -> Rule:
    """Change nothing, and give `metrics` the global norm of what passes, under `name`.

    Just before a clip, it shares the clip's pass over the gradients.

    >>> tx = gx.chain(gx.record_norm(), gx.sgd(0.5), gx.record_norm("update_norm"))
    >>> report = gx.metrics(tx.update([3.0, 4.0], tx.init([0.0, 0.0]))[1])
    >>> float(report["grad_norm"]), float(report["update_norm"])
    (5.0, 2.5)
    """
    if not isinstance(name, str) or name in BUILT_IN_METRICS:
        raise ValueError(f"`name` must be a string that `metrics` does not use, but is {name!r}.")
    return RecordNorm(name)


def global_norm(updates: PyTree = None, *, tree: PyTree = None) -> Array:
    """The Euclidean norm over all floating-point leaves of a tree, in at least float32.

    The argument has optax's name, and `tree=` is a synonym.

    >>> float(gx.global_norm({"a": jnp.array([3.0]), "b": 4.0}))
    5.0
    """
    tree = tree if updates is None else updates
    norm = scaled_norm(
        [jnp.asarray(x) for x in floats_in(jax.tree.map(_merged, tree, is_leaf=is_leaf)).values()]
    )
    return norm.value / norm.scale


def _merged(leaf: Any) -> Any:
    """The values of distinct indices. Without the table, none can be told to be out of range."""
    if not isinstance(leaf, Rows):
        return leaf
    leaf = Rows(leaf.indices, leaf.values)  # `lax.map` may have stacked several
    return rows.merged(leaf.indices, leaf.values, 2**31 - 1)[1]
