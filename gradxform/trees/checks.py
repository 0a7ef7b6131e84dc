"""Checks of structure, shape and dtype. They run while tracing, so a step pays nothing for them."""

from collections.abc import Callable, Collection
from typing import Any

import chex
import jax
import jax.numpy as jnp

from gradxform.numerics.dtypes import is_float
from gradxform.trees.masks import near_paths
from gradxform.trees.paths import FlatTree, Leaves, describe, enclosing

FRESH_STATE = (
    "Pass the state that this optimizer's `init` made for these parameters, "
    "and restore a checkpoint only into the model and optimizer that saved it."
)


def float_leaves(flat: FlatTree) -> Leaves:
    """The leaves that an optimizer works on."""
    leaves = {path: leaf for path, leaf in flat.leaves.items() if is_float(leaf)}
    for path, leaf in leaves.items():
        if leaf.dtype.itemsize < 2:
            raise TypeError(f"{describe(path)} is {leaf.dtype}. Train it in bfloat16 or wider.")
    return leaves


def check_gradients(grads: FlatTree, params: FlatTree, noun: str) -> None:
    """Require a gradient or update, or `None`, of the right shape and kind for each parameter."""
    holes = {path for path, grad in grads.leaves.items() if grad is None}
    for path, param in params.leaves.items():
        if param is not None and path not in grads.leaves and enclosing(path, holes) is None:
            raise ValueError(
                f"The {noun}s lack {describe(path)}. {near_paths(path, grads.leaves)} "
                f"Give them the structure of the parameters, with None where there is no {noun}."
            )
    for path, grad in grads.leaves.items():
        if grad is None:
            continue
        if path not in params.leaves:
            raise ValueError(
                f"The parameters lack {describe(path)}, which the {noun}s have. "
                f"{near_paths(path, params.leaves)} Give both trees the same structure."
            )
        param = params.leaves[path]
        if not is_float(param):
            continue
        if _fails(chex.assert_equal_shape, [grad, param]):
            raise ValueError(
                f"The {noun} of {describe(path)} has shape {grad.shape}, but the parameter has "
                f"shape {param.shape}. Take {noun}s for these very parameters, or reshape one."
            )
        if not is_float(grad) or (jnp.iscomplexobj(grad) and not jnp.iscomplexobj(param)):
            raise TypeError(
                f"The {noun} of {describe(path)} is {grad.dtype}, but the parameter is "
                f"{param.dtype}. Cast the {noun} to the parameter's dtype."
            )


def check_state_type(state: Any, fields: tuple[str, ...]) -> None:
    """Require a named tuple with exactly these fields."""
    found = getattr(state, "_fields", None)
    if found != fields:
        raise TypeError(
            f"This optimizer's state has the fields {fields}, but got a {type(state).__name__}"
            f"{f' with {found}' if found else ''}. The order of arguments is "
            f"`update(grads, state, params)`. {FRESH_STATE}"
        )


def check_slot(
    name: str,
    slot: FlatTree,
    grads: Leaves,
    tree: FlatTree,
    dtypes: Callable[[Any], Collection[str]],
) -> None:
    """Require a slot's tree to hold a fitting array for each gradient, and no stray ones."""
    for path, grad in grads.items():
        data = slot.leaves.get(path)
        if data is None:
            raise ValueError(f"The state has no `{name}` for {describe(path)}. {FRESH_STATE}")
        if _fails(chex.assert_equal_shape, [data, grad]):
            raise ValueError(
                f"The state's `{name}` for {describe(path)} has shape {data.shape}, but the "
                f"gradient has shape {grad.shape}. {FRESH_STATE}"
            )
        if data.dtype.name not in dtypes(grad):
            raise TypeError(
                f"The state's `{name}` for {describe(path)} is {data.dtype}, but this optimizer "
                f"stores it as {' or '.join(dtypes(grad))}. {FRESH_STATE}"
            )
    for path, data in slot.leaves.items():
        if data is not None and enclosing(path, tree.leaves) is None:
            raise ValueError(
                f"The state has a `{name}` for {describe(path)}, which the gradients lack. "
                f"{FRESH_STATE}"
            )


def check_rule_output(rule: Any, action: str, value: Any, grad: jax.Array) -> None:
    """Require what a rule returns or stores to be one array in the gradient's shape."""
    has_shape = isinstance(value, jax.Array)
    if not has_shape or _fails(chex.assert_equal_shape, [value, grad]):
        raise ValueError(
            f"{type(rule).__name__}.update must {action} one array of shape {grad.shape}, not "
            f"{f'shape {value.shape}' if has_shape else f'a {type(value).__name__}'}. "
            "A rule assigns its slots, as in `slots['mu'] = ...`, and returns only the update."
        )


def _fails(assertion: Callable[..., None], *args: Any) -> bool:
    try:
        assertion(*args)
    except AssertionError:
        return True
    return False
