"""Reading the weights to evaluate from an optimizer's state."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradxform.numerics.dtypes import widen
from gradxform.numerics.sharding import sharded_like
from gradxform.trees.paths import FlatTree, PyTree, describe, find, is_hole
from gradxform.wrappers.averaging import AverageState, ScheduleFreeState


def eval_params(state: optax.OptState, params: PyTree) -> PyTree:
    """The weights to evaluate: those of `average` or `schedule_free`, in float32, or `params`.

    It reads the state of `optax.contrib.schedule_free` too. Recompute batch normalization's
    statistics for averaged weights, and resume a run from `params`, not from this result.

    >>> gx.eval_params(gx.adam().init(2.0), 2.0)
    2.0
    """
    if any(find(params, (AverageState, ScheduleFreeState))):
        raise TypeError(
            "`params` holds optimizer state. The order is `eval_params(state, params)`."
        )
    if _holds_bare_average(state) and not _holds_bare_average(params):  # leaves may be so named
        raise TypeError(
            "This state holds averaged weights as plain dicts. Pass the optimizer's own state: in "
            "NNX `optimizer.opt_state`, and from a checkpoint one restored into `tx.init(params)`."
        )
    flat, weights = FlatTree.of(params), {}
    for found in find(state, (AverageState, ScheduleFreeState, optax.contrib.ScheduleFreeState)):
        is_ours = isinstance(found, AverageState | ScheduleFreeState)
        for path, x in FlatTree.of(found.weights.average if is_ours else found.z).leaves.items():
            if is_hole(x):
                continue
            if path not in flat.leaves or jnp.shape(param := flat.leaves[path]) != x.shape:
                raise ValueError(
                    f"The state averages {describe(path)} of shape {x.shape}, which `params` "
                    "lacks. Pass the parameters that the optimizer trains."
                )
            x = sharded_like(jax.device_put(x, jax.memory.Space.Device), param)
            if is_ours:  # before the first step, weights may have been loaded since `init`
                count = jax.tree.leaves(found.weights.count)[0]
                is_new = jnp.expand_dims(count == 0, range(count.ndim, x.ndim))
                weights[path] = jnp.where(is_new, jnp.astype(param, x.dtype), x)
            else:
                theirs = found._replace(z=x, b1=jax.tree.leaves(found.b1)[0])
                weights[path] = optax.contrib.schedule_free_eval_params(theirs, widen(param))
    return flat.build(flat.leaves | weights) if weights else params


def _holds_bare_average(state: Any) -> bool:
    """`nnx.state` and a restore with no template turn the state's named tuples into mappings."""
    return any(
        {"count", "average"} <= set(node) or _holds_bare_average(list(node.values()))
        for node in find(state, Mapping)
    )
