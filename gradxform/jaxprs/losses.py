"""Tracing a user's loss, whose parameters and auxiliary output may be any pytrees."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from gradxform.trees.paths import FlatTree, Leaves, PyTree


def check_is_function(loss_fn: Any) -> None:
    if not callable(loss_fn):
        raise TypeError(f"`loss_fn` must be a function of the parameters, but got {loss_fn!r}.")


def trace_loss(
    loss_fn: Callable[..., Any],
    flat: FlatTree,
    inputs: Leaves,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    has_aux: bool,
) -> tuple[Any, Callable[[Sequence[jax.Array]], PyTree]]:
    """A jaxpr from some leaves of `flat` to the loss, followed by the arrays in its aux.

    The second result rebuilds the aux from those arrays.
    """
    aux, traced = FlatTree.of(None), list[str]()

    def outputs(leaves: list[Any]) -> list[Any]:
        nonlocal aux, traced
        params = flat.build(flat.leaves | dict(zip(inputs, leaves, strict=True)))
        given = jax.tree.leaves(params)
        result = loss_fn(params, *args, **kwargs)
        _refuse_lost_changes(given, params, result)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"With `has_aux`, `loss_fn` must return a pair, not {result!r}.")
        loss, tree = result if has_aux else (result, None)
        if not jax.tree_util.all_leaves([loss]):
            raise TypeError(
                f"`loss_fn` must return a scalar, but returned a {type(loss).__name__}. "
                "To return `(loss, aux)`, pass `has_aux=True`."
            )
        aux = FlatTree.of(tree)
        traced = [path for path, x in aux.leaves.items() if isinstance(x, jax.core.Tracer)]
        tracers = [aux.leaves[path] for path in traced]
        aux.leaves.update(dict.fromkeys(traced))  # tracers must not outlive their trace
        return [loss, *tracers]

    def rebuild(arrays: Sequence[jax.Array]) -> PyTree:
        return aux.build(aux.leaves | dict(zip(traced, arrays, strict=True)))

    return jax.make_jaxpr(outputs)(list(inputs.values())), rebuild


def _refuse_lost_changes(given: list[Any], tree: PyTree, result: Any) -> None:
    """Refuse a loss that changes its copy of a module, such as its dropout key or statistics."""
    if isinstance(tree, Mapping):  # `jax.grad` takes these too, and likewise loses changes
        return

    def is_trained(node: Any) -> bool:
        return type(node).__name__ == "Param"  # `nnx.remat` writes equal values back to these

    kept = set(map(id, jax.tree.leaves((given, result))))
    for key, leaf in jax.tree.leaves_with_path(tree, is_trained):
        is_attribute = bool(key) and isinstance(key[-1], jax.tree_util.GetAttrKey)
        if is_attribute and not is_trained(leaf) and id(leaf) not in kept:
            raise ValueError(
                f"`loss_fn` changed '{jax.tree_util.keystr(key, simple=True, separator='/')}' in "
                "its copy of the module, so the change would be lost. Pass the parameters from "
                "`nnx.split(model, nnx.Param, ...)`, rebuild the module with `nnx.merge(..., "
                "copy=True)`, and return its other state as `aux`."
            )
