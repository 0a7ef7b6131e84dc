"""Running a rule on matrices of one shape together. A stack lives only inside a step."""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradxform.engine.tasks import Arrays, Job, LiveSlots, StoredSlots, Task
from gradxform.matrices.matrix import Matrix
from gradxform.numerics import random, sharding, xla
from gradxform.numerics.dtypes import is_smaller
from gradxform.numerics.windows import Window

# The most elements in one stack. An accelerator gains from any stack, so its limit only bounds the
# scratch memory. A CPU multiplies a large matrix at full speed alone, and would pay for the copy.
_LIMITS = {"cpu": 2**17, "default": 2**27}

Stack = tuple[jax.Array, dict[str, jax.Array], Any]  # a gradient, its slots and its parameter


def update_stacked(
    matrices: list[Matrix],
    window: Window | None,
    arrays: list[Arrays],
    stored: list[StoredSlots],
    jobs: list[Job],
) -> tuple[list[jax.Array], list[StoredSlots]]:
    """Run one rule at one step on some kernels, and return each leaf's update and new slots.

    The other lists have an entry for each kernel, followed by one for its bias if it has one.
    """
    pairs = zip(jobs, stored, strict=True)
    live = [LiveSlots(job.tasks[0], old, job.active, window) for job, old in pairs]
    ends = itertools.accumulate((1 + bool(matrix.bias) for matrix in matrices), initial=0)
    spans = list(itertools.starmap(slice, itertools.pairwise(ends)))
    inputs = [_gather(m, live[span], arrays[span]) for m, span in zip(matrices, spans, strict=True)]
    updates = []
    outputs = _run(jobs[0].tasks[0], jobs[0].seed, inputs)
    for matrix, span, (update, new, _) in zip(matrices, spans, outputs, strict=True):
        grads = [x.grad for x in arrays[span]]
        for name, value in new.items():
            is_leaf_shaped = live[0].task.rule.slots[name].axes is None
            parts = matrix.scatter(value, grads) if is_leaf_shaped else [value]
            for slots, part in zip(live[span], parts, strict=False):
                slots[name] = part
        updates += matrix.scatter(update, grads)
    updates = [job.result(update, window) for job, update in zip(jobs, updates, strict=True)]
    return updates, [slots.finish() for slots in live]


def _gather(matrix: Matrix, live: list[LiveSlots], arrays: list[Arrays]) -> Stack:
    """The arrays of a kernel and any bias, each with its matrices along the first axis."""
    rule = live[0].task.rule
    grads, params = map(list, zip(*(x.widened() for x in arrays), strict=True))
    sharding.require_whole(grads[0], type(rule).__name__)

    def slot(name: str) -> jax.Array:
        if rule.slots[name].axes is not None:
            return sharding.unsharded(live[0][name])
        return matrix.gather([slots[name] for slots in live])

    param = matrix.gather(params) if rule.needs_params else None
    return matrix.gather(grads), {name: slot(name) for name in live[0]}, param


def _run(task: Task, leaf_seed: random.Seed, inputs: list[Stack]) -> list[Stack]:
    """The rule's result for each input, in stacks of the size that suits the back end."""
    axis = task.storage.axis

    @jax.jit
    def run(seed: random.Seed, arrays: Stack) -> Stack:
        grad, slots, param = jax.tree.map(lambda x: _spread(x, axis), arrays)
        if grad.size:
            grad = task.specialized(leaf_seed + seed, grad.dtype).apply(grad, slots, param)
        return jax.tree.map(_collect, (grad, slots, param), arrays)

    def on_cpu(seed: random.Seed, arrays: Stack) -> Stack:
        if is_smaller(arrays[0].shape, _LIMITS["cpu"]):
            return run(seed, arrays)
        # Inside a loop, large stacks take turns with one block of scratch memory.
        return xla.run_if(xla.opaque_true(task.step.count), functools.partial(run, seed), arrays)

    # Replicas divide each stack among them, so `shard_state` uses large stacks on a CPU too.
    return lax.platform_dependent(
        inputs,
        cpu=lambda inputs: _in_stacks(on_cpu, inputs, _LIMITS["default" if axis else "cpu"]),
        default=lambda inputs: _in_stacks(run, inputs, _LIMITS["default"]),
    )


def _in_stacks(run: Callable[..., Stack], inputs: list[Stack], limit: int) -> list[Stack]:
    """`map(run, inputs)`, with one call for each stack of at most `limit` elements."""
    kinds: dict[Any, list[list[int]]] = collections.defaultdict(list)
    for index, (grad, _, _) in enumerate(inputs):
        stacks = kinds[grad.shape[1:], grad.dtype]
        count = len(grad) + sum(len(inputs[i][0]) for i in stacks[-1]) if stacks else 0
        if not stacks or not is_smaller((count, *grad.shape[1:]), limit + 1):
            stacks.append([])
        stacks[-1].append(index)
    outputs: dict[int, Stack] = {}
    for stack in (stack for stacks in kinds.values() for stack in stacks):
        members = [inputs[index] for index in stack]
        if members[0][1]:  # Run stacks with slots in turn, so that a GPU holds one at a time.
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
