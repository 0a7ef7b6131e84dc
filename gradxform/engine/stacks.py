"""Running a rule on matrices of one shape together. A stack lives only inside a step."""

import collections
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradxform.engine.leaf import Leaf, LiveSlots, StoredSlots, Task, apply, specialized, widened
from gradxform.engine.rule import Rule
from gradxform.matrices.choice import Matrices
from gradxform.numerics import random, sharding, xla
from gradxform.numerics.dtypes import is_smaller
from gradxform.trees.paths import FlatTree, describe

# The most elements in one stack. An accelerator gains from any stack, so its limit only bounds the
# scratch memory. A CPU multiplies a large matrix at full speed alone, and would pay for the copy.
_LIMITS = {"cpu": 2**17, "default": 2**27}

Axes = tuple[tuple[int, ...], tuple[int, ...]]  # a matrix's input axes and its output axes
Arrays = tuple[jax.Array, dict[str, jax.Array], Any]  # a gradient, its slots and its parameter


def matrix_axes(rule: Rule, paths: Collection[str], flat: FlatTree) -> dict[str, Axes]:
    """The input and output axes of each leaf of a stacked rule: by default the last two."""
    if not rule.stacked:
        return {}
    if isinstance(rule.mask, Matrices):
        return {p: (m.inputs, m.outputs) for p, m in flat.cached(rule.mask.choose).items()}
    ranks = {path: flat.leaves[path].ndim for path in paths}
    if vectors := [path for path, rank in ranks.items() if rank < 2]:
        raise ValueError(
            f"{type(rule).__name__} is stacked, but {describe(vectors[0])} is no matrix. "
            "Give the rule a `mask`."
        )
    return {path: ((rank - 2,), (rank - 1,)) for path, rank in ranks.items()}


def matrix_shape(x: jax.Array, axes: Axes) -> tuple[int, ...]:
    """The numbers of matrices, of inputs and of outputs in `x`."""
    return tuple(math.prod(x.shape[a] for a in group) for group in (_other_axes(x, axes), *axes))


def as_matrices(x: jax.Array, axes: Axes) -> jax.Array:
    moved = sharding.unsharded(x).transpose(_other_axes(x, axes) + axes[0] + axes[1])
    return moved.reshape(matrix_shape(x, axes))


def update_stacked(work: list[tuple[Task, Leaf, Axes]]) -> list[tuple[jax.Array, StoredSlots]]:
    """Run one rule at one step on some leaves. Return each one's update and new slots."""
    first, leaf, _ = work[0]
    live = [LiveSlots(task, leaf) for task, leaf, _ in work]
    inputs = [_gather(slots, leaf, axes) for slots, (_, leaf, axes) in zip(live, work, strict=True)]
    axis = first.storage.axis

    @jax.jit
    def run(seed: random.Seed, arrays: Arrays) -> Arrays:
        grad, slots, param = jax.tree.map(lambda x: _spread(x, axis), arrays)
        rule, _, step, _ = specialized(first, leaf.seed + seed, grad.dtype)
        grad = apply(rule, grad, slots, param, step) if grad.size else grad
        return jax.tree.map(_collect, (grad, slots, param), arrays)

    def on_cpu(seed: random.Seed, arrays: Arrays) -> Arrays:
        if is_smaller(arrays[0].shape, _LIMITS["cpu"]):
            return run(seed, arrays)
        # Inside a loop, large stacks take turns with one block of scratch memory.
        return xla.run_if(xla.opaque_true(first.step.count), functools.partial(run, seed), arrays)

    # Replicas can share only what is in one stack, so they stack as accelerators do.
    outputs = lax.platform_dependent(
        inputs,
        cpu=lambda inputs: _in_stacks(on_cpu, inputs, _LIMITS["default" if axis else "cpu"]),
        default=lambda inputs: _in_stacks(run, inputs, _LIMITS["default"]),
    )
    results = []
    for slots, (_, leaf, axes), (update, new, _) in zip(live, work, outputs, strict=True):
        for name, value in new.items():
            is_leaf_shaped = slots.task.rule.slots[name].axes is None
            slots[name] = _from_matrices(value, leaf.grad, axes) if is_leaf_shaped else value
        results.append((_from_matrices(update, leaf.grad, axes), slots.finish()))
    return results


def _gather(slots: LiveSlots, leaf: Leaf, axes: Axes) -> Arrays:
    """One leaf's arrays, each with its matrices along the first axis."""
    rule, (grad, param) = slots.task.rule, widened(leaf)
    sharding.require_whole(grad, type(rule).__name__)
    values = {
        name: as_matrices(x, axes) if rule.slots[name].axes is None else sharding.unsharded(x)
        for name, x in slots.items()
    }
    return as_matrices(grad, axes), values, as_matrices(param, axes) if rule.needs_params else None


def _in_stacks(run: Callable[..., Arrays], inputs: list[Arrays], limit: int) -> list[Arrays]:
    """`map(run, inputs)`, with one call for each stack of at most `limit` elements."""
    kinds: dict[Any, list[list[int]]] = collections.defaultdict(list)
    for index, (grad, _, _) in enumerate(inputs):
        stacks = kinds[grad.shape[1:], grad.dtype]
        count = len(grad) + sum(len(inputs[i][0]) for i in stacks[-1]) if stacks else 0
        if not stacks or not is_smaller((count, *grad.shape[1:]), limit + 1):
            stacks.append([])
        stacks[-1].append(index)
    outputs: dict[int, Arrays] = {}
    for stack in (stack for stacks in kinds.values() for stack in stacks):
        members = [inputs[index] for index in stack]
        if members[0][1]:  # or a GPU would hold the stacked slots of every shape at once
            members = xla.after(outputs, members)
        arrays = jax.tree.map(lambda *xs: jnp.concatenate(xs), *members)
        result = run(random.name_seed(str(stack[0])), arrays)
        lengths = [len(inputs[index][0]) for index in stack]
        pieces = jax.tree.map(lambda x: lax.split(x, lengths), result)  # noqa: B023
        outputs |= zip(
            stack, jax.tree.transpose(jax.tree.structure(result), None, pieces), strict=True
        )
    return [outputs[index] for index in range(len(inputs))]


def _spread(x: jax.Array, axis: str | None) -> jax.Array:
    """Give each replica its share of a stack, which is padded with zero matrices to divide."""
    if axis is None or (mesh := sharding.mesh_of(x)).empty:
        return x
    padding = [(0, -len(x) % mesh.shape[axis])] + [(0, 0)] * (x.ndim - 1)
    # Going straight from sharded rows to sharded matrices, XLA adds all-to-alls for each leaf.
    return sharding.split_first_axis(sharding.gathered(jnp.pad(x, padding), axis), axis)


def _collect(x: jax.Array, like: jax.Array) -> jax.Array:
    return sharding.unsharded(x)[: len(like)]


def _from_matrices(matrices: jax.Array, like: jax.Array, axes: Axes) -> jax.Array:
    order = _other_axes(like, axes) + axes[0] + axes[1]
    moved = matrices.reshape([like.shape[axis] for axis in order])
    return sharding.sharded_like(jnp.moveaxis(moved, range(like.ndim), order), like)


def _other_axes(x: jax.Array, axes: Axes) -> tuple[int, ...]:
    return tuple(axis for axis in range(x.ndim) if axis not in axes[0] + axes[1])
