"""Telling a model that diverged from a sound one, and whether its data is to blame."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class Judged:
    """A result with a `diverged` flag, which is trusted instead of searching it for NaN."""


def has_diverged(model: Any) -> jax.Array:
    """Tell whether a learner's model holds NaN, or a result that says it diverged.

    Infinity is allowed, as in a log prior or a threshold. Overflow shows in the model's outputs.
    """
    parts = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Judged))
    flags = [part.diverged for part in parts if isinstance(part, Judged)]  # type: ignore[attr-defined]
    flags += [jnp.isnan(part) for part in parts if not isinstance(part, Judged) and _inexact(part)]
    return _any(flags)


def has_broken(before: Any, after: Any) -> jax.Array:
    """Tell whether training left NaN in the parameters, or an infinity that was not there."""
    pairs = zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
    return _any([~jnp.isfinite(new) & (new != old) for old, new in pairs if _inexact(new)])


def all_finite(tree: Any) -> jax.Array:
    return ~_any([~jnp.isfinite(leaf) for leaf in jax.tree.leaves(tree) if _inexact(leaf)])


def void_if(condition: jax.Array, tree: Any) -> Any:
    """Fill the floats of `tree` with NaN if `condition`, since traced code cannot raise."""
    return jax.tree.map(lambda x: jnp.where(condition, jnp.nan, x) if _inexact(x) else x, tree)


def blame_data(name: str, data: Any, outcome: str) -> None:
    """Raise if `data` is not finite. Call it only after a divergence: a model may handle NaN."""
    for path, leaf in jax.tree.leaves_with_path(data):
        if _inexact(leaf) and (count := np.count_nonzero(~np.isfinite(np.asarray(leaf)))):
            raise ValueError(
                f"`{name}{jax.tree_util.keystr(path)}` holds NaN or infinity ({count} of "
                f"{leaf.size} values), and {outcome}. Fill them in, or drop those examples."
            )


def _inexact(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def _any(flags: list[jax.Array]) -> jax.Array:
    return jnp.array([jnp.any(flag) for flag in flags], bool).any()
