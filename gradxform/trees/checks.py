"""Checks of structure, shape and dtype. They run while tracing, so a step pays nothing for them.

Checks of users' data compare shapes directly, since `chex.disable_asserts` must not turn them off.
"""

from collections.abc import Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp

from gradxform.numerics.dtypes import is_float
from gradxform.trees.masks import near_paths
from gradxform.trees.paths import FlatTree, Leaves, describe, enclosing, is_hole
from gradxform.trees.rows import Rows

FRESH_STATE = (
    "Pass the state that this optimizer's `init` made for these parameters. To continue from the "
    "state of another optimizer, width or release, use `gx.convert(saved, tx, params)`."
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
    holes = {path for path, grad in grads.leaves.items() if is_hole(grad)}
    for path, param in params.leaves.items():
        if not is_hole(param) and path not in grads.leaves and enclosing(path, holes) is None:
            raise ValueError(
                f"The {noun}s lack {describe(path)}. {near_paths(path, grads.leaves)} "
                f"Give them the structure of the parameters, with None where there is no {noun}."
            )
    for path, grad in grads.leaves.items():
        if is_hole(grad):
            continue
        if path not in params.leaves:
            raise ValueError(
                f"The parameters lack {describe(path)}, which the {noun}s have. "
                f"{near_paths(path, params.leaves)} Give both trees the same structure."
            )
        param = params.leaves[path]
        if not is_float(param):
            continue
        if isinstance(grad, Rows):
            if not param.ndim or grad.values.shape[1:] != param.shape[1:]:
                raise ValueError(
                    f"The `Rows` for {describe(path)} have values of shape {grad.values.shape}, "
                    f"which are not rows of its shape {param.shape}. Give them `table[indices]`'s."
                )
        elif grad.shape != param.shape:
            raise ValueError(
                f"The {noun} of {describe(path)} has shape {grad.shape}, but the parameter has "
                f"shape {param.shape}. Take {noun}s for these very parameters, or reshape one."
            )
        if not is_float(grad) or (grad.dtype.kind == "c" != param.dtype.kind):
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


def check_slot(name: str, slot: FlatTree, shapes: Mapping[str, Any], flat: FlatTree) -> None:
    """Require a slot's tree to hold an array of each of these shapes, and none for stray leaves."""
    for path, shape in shapes.items():
        data: Any = slot.leaves.get(path)
        if is_hole(data):
            raise ValueError(f"The state has no `{name}` for {describe(path)}. {FRESH_STATE}")
        if jnp.shape(data) != shape:
            raise ValueError(
                f"The state's `{name}` for {describe(path)} has shape {jnp.shape(data)}, but the "
                f"gradient needs shape {shape}. {FRESH_STATE}"
            )
    for path in slot.leaves.keys() - flat.leaves.keys() - {""}:
        if not is_hole(slot.leaves[path]) and enclosing(path, flat.leaves) is None:
            raise ValueError(
                f"The state has a `{name}` for {describe(path)}, which the gradients lack. "
                f"{FRESH_STATE}"
            )


def check_rule_output(rule: Any, action: str, value: Any, like: jax.Array) -> None:
    """Require what a rule returns or stores to be one array of the right shape and kind."""
    is_array = isinstance(value, jax.Array)
    try:
        chex.assert_shape(value if is_array else None, like.shape)
        if jnp.iscomplexobj(value):
            chex.assert_equal(like.dtype.kind, "c")
    except (AssertionError, AttributeError):
        found = f"{value.dtype} of shape {value.shape}" if is_array else type(value).__name__
        raise ValueError(
            f"{type(rule).__name__}.update must {action} one array of shape {like.shape} that fits "
            f"in {like.dtype}, not a {found}. A rule assigns its slots, as in "
            "`slots['mu'] = ...`, and returns only the update."
        ) from None
