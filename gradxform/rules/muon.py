"""Muon: which leaves are hidden matrices, and how to orthogonalize them."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradxform.engine.control import run_if
from gradxform.engine.devices import require_whole
from gradxform.engine.layout import Layout, describe
from gradxform.engine.masks import Mask, Pattern, as_mask
from gradxform.engine.numerics import abs_sq, clamp, is_float, safe_sqrt
from gradxform.engine.rule import Rule, Slots, Step

Axes = tuple[tuple[int, ...], tuple[int, ...]]  # a matrix's input axes and its output axes

# Odd quintics `a x + b x³ + c x⁵`. Each is the minimax fit to 1 over the range of the one before
# (the method of Amsel et al., 2025), with 1% of room for rounding. Together they take
# [0.004, 1.01] into [0.85, 1.15].
_QUINTICS = (
    (8.06, -22.26103, 15.94916),
    (3.90151, -2.7829, 0.51493),
    (3.34078, -2.4586, 0.49112),
    (2.33751, -1.67796, 0.40773),
)

_NOT_HIDDEN = re.compile(
    r"\w*embed\w*|embs?|wte|wpe|(lm)?heads?|logits|classifier|bias(es)?|scales?"
)


class Orthogonalize(Rule):
    """Set every singular value of a matrix near `0.2 √max(m, n)`, the size of an AdamW step."""

    axes: Axes = ((0,), (1,))

    def for_leaf(self, path: str) -> Self:
        return self.replace(axes=self.mask.axes_of(path) or self.axes)

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        require_whole(grad, "Muon")
        sharding = jax.typeof(grad).sharding
        if any(sharding.spec):
            whole = jax.sharding.reshard(grad, sharding.update(spec=jax.P()))
            return jax.sharding.reshard(self.update(whole, slots, param, step), sharding)
        inputs, outputs = self.axes
        last = range(-len(inputs + outputs), 0)
        moved = jnp.moveaxis(grad, inputs + outputs, last)
        m, n = (math.prod(grad.shape[axis] for axis in side) for side in self.axes)
        matrices = moved.reshape(*moved.shape[: last.start], m, n)
        result = 0.2 * math.sqrt(max(m, n)) * orthogonalize(matrices) if grad.size else matrices
        return jnp.moveaxis(result.reshape(moved.shape), last, inputs + outputs)


def orthogonalize(x: Array) -> Array:
    """Bring the singular values of a matrix, or a stack of them, near 1."""
    x = clamp(x, float(jnp.finfo(x.dtype).max) / 16)  # so that `1 / largest` is a normal number
    largest = jnp.max(jnp.abs(x), axis=(-2, -1), keepdims=True)

    def iterate(x: Array, on_gram: bool = False) -> Array:
        return _iterate(x / _positive(largest), on_gram)

    def on_cpu(x: Array) -> Array:
        # Staying with the Gram matrix saves work but squares the condition number, which is too
        # much for the reduced precision that accelerators multiply in.
        run = functools.partial(iterate, on_gram=max(x.shape[-2:]) >= 1.5 * min(x.shape[-2:]))
        # Inside a branch, large leaves take turns with one block of scratch memory.
        return run_if(jnp.any(largest != 0), run, x) if x.size >= 2**17 else run(x)

    return lax.platform_dependent(x, cpu=on_cpu, default=iterate)


def _iterate(x: Array, on_gram: bool) -> Array:
    """Apply each quintic as `x ← (a + b G + c G²) x`, where `G` is the smaller Gram matrix."""
    wide = x.shape[-2] <= x.shape[-1]

    def gram_of(x: Array) -> Array:
        return x @ x.conj().mT if wide else x.conj().mT @ x

    def times(factor: Array, x: Array) -> Array:
        return factor @ x if wide else x @ factor

    gram = gram_of(x)
    identity = jnp.eye(gram.shape[-1], dtype=x.dtype)
    identity = lax.expand_dims(identity, range(x.ndim - 2))
    square = gram @ gram
    # The largest singular value is at most ‖G²‖^¼, a far tighter bound than ‖x‖ itself.
    shrink = lax.rsqrt(_positive(safe_sqrt(jnp.sum(abs_sq(square), (-2, -1), keepdims=True))))
    gram, square = gram * shrink, square * (shrink * shrink)
    pending = []  # the factors that `x` has yet to be multiplied by
    for index, (a, b, c) in enumerate(_QUINTICS, 1):
        factor = a * identity + b * gram + c * square
        pending.append(factor * jnp.sqrt(shrink) if index == 1 else factor)
        if index == len(_QUINTICS) or not on_gram:
            x, pending = times(functools.reduce(jnp.matmul, reversed(pending)), x), []
        if index < len(_QUINTICS):
            gram = factor @ gram @ factor if on_gram else gram_of(x)
            square = gram @ gram
    return x


def _positive(divisor: Array) -> Array:
    return jnp.where(divisor == 0, 1, divisor)


@dataclasses.dataclass(frozen=True)
class Matrices(Mask):
    """The leaves that Muon orthogonalizes, or with `inverted` all the others."""

    chosen: Mask | None
    axes: tuple[tuple[Pattern, Axes], ...]
    inverted: bool = False

    @classmethod
    def of(cls, matrices: Any, axes: Mapping[Any, Any] | None) -> "Matrices":
        if not isinstance(axes, Mapping | None):
            raise TypeError(f"`axes` must map patterns to (inputs, outputs), but is {axes!r}.")
        named = tuple((Pattern.of(key), _as_axes(value)) for key, value in (axes or {}).items())
        return cls(as_mask(matrices), named)

    def others(self) -> "Matrices":
        return dataclasses.replace(self, inverted=True)

    def axes_of(self, path: str) -> Axes | None:
        return next((axes for pattern, axes in self.axes if pattern.matches(path)), None)

    def select(self, layout: Layout) -> set[str]:
        shapes = {path: leaf.shape for path, leaf in layout.leaves.items() if is_float(leaf)}
        if self.chosen is None:
            paths = {path for path in shapes if len(shapes[path]) == 2 and _is_hidden(path)}
        else:
            paths = self.chosen.select(layout)
        paths = paths.union(*(pattern.select(layout) for pattern, _ in self.axes))
        for path in sorted(paths & shapes.keys()):
            _check_axes(path, shapes[path], self.axes_of(path))
        return shapes.keys() - paths if self.inverted else shapes.keys() & paths


def _is_hidden(path: str) -> bool:
    words = re.sub(r"([a-z])([A-Z])", r"\1 \2", path).lower()
    words = re.sub(r"multi.?head", "", words)  # attention, not an output head
    return not any(_NOT_HIDDEN.fullmatch(word) for word in re.findall("[a-z]+", words))


def _as_axes(pair: Any) -> Axes:
    if isinstance(pair, tuple | list) and len(pair) == 2:
        inputs, outputs = (tuple(jax.tree.leaves(side)) for side in pair)
        if inputs and outputs and all(type(axis) is int for axis in inputs + outputs):
            return inputs, outputs
    raise TypeError(
        f"Each value of `axes` must be (inputs, outputs), such as ((0, 1, 2), 3), not {pair!r}."
    )


def _check_axes(path: str, shape: tuple[int, ...], axes: Axes | None) -> None:
    rank = len(shape)
    if axes is None and rank != 2:
        raise ValueError(
            f"Muon was given {describe(path)} of shape {shape}, which is no matrix. Leave it out "
            f"of `matrices`, or name its axes: axes={{'{path}': (inputs, outputs)}}."
        )
    named = [axis for side in axes or () for axis in side]
    if len({axis % rank for axis in named if -rank <= axis < rank}) != len(named):
        raise ValueError(f"The axes {axes} are not distinct axes of {describe(path)}, {shape}.")
