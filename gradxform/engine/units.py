"""What one rule does to one leaf: how it sees the leaf, and which slots it keeps in what format."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.engine.rule import Leaf, Rule
from gradxform.matrices.choice import Matrices, layer_axes
from gradxform.matrices.matrix import Matrix
from gradxform.numerics.dtypes import is_smaller, sizes, working_dtype
from gradxform.numerics.sharding import unsharded
from gradxform.storage.formats import Bfloat16Bits, Codes, Floats, Format, Stored
from gradxform.storage.policy import Storage
from gradxform.storage.slot import Slot
from gradxform.trees.paths import FlatTree, describe, only

SMALLEST_COMPRESSED_LEAF = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Unit:
    """One rule's work on one leaf. A bias that is a row of its kernel's matrix names `kernel`."""

    leaf: Leaf
    rule: Rule  # specialized to the leaf
    storage: Storage
    matrix: Matrix | None = None  # how a stacked rule sees the leaf
    kernel: "Unit | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The leaf's shape as the rule sees it."""
        return self.leaf.shape if self.matrix is None else self.matrix.shape(self.leaf.shape)

    @functools.cached_property
    def slots(self) -> dict[str, Slot]:
        if self.kernel is None:
            return dict(self.rule.slots_for(self.shape))
        return {name: slot for name, slot in self.kernel.slots.items() if slot.axes is None}

    def slot_shape(self, name: str) -> tuple[int, ...]:
        slot = self.slots[name]
        return self.leaf.shape if slot.axes is None else slot.select(self.shape)

    def slot_axes(self, name: str) -> tuple[int, ...]:
        """For each axis of a slot, the axis of the leaf or of its matrices that it runs along."""
        slot = self.slots[name]
        return slot.select(range(len(self.leaf.shape if slot.axes is None else self.shape)))

    def slot_dtype(self, name: str) -> Any:
        """The dtype of a slot's arithmetic. Squares are real even if the leaf is complex."""
        dtype = working_dtype(self.leaf)
        return jnp.finfo(dtype).dtype if self.slots[name].nonnegative else dtype

    def format(self, name: str) -> Format:
        """The format in which a slot is stored."""
        slot, shape, dtype = self.slots[name], self.slot_shape(name), self.slot_dtype(name)
        bits = self.storage.bits_of(slot)
        if bits == 32:
            asked = dtype if slot.dtype is None else jnp.dtype(slot.dtype)
            if (dtype.kind == "c") != (asked.kind == "c"):
                raise TypeError(f"A {dtype} slot cannot be stored as {asked}. Leave its dtype out.")
            return Floats(asked)
        if dtype.kind == "c":
            raise TypeError(
                "`compress` cannot store the state of complex parameters. "
                "Give them an uncompressed optimizer with `groups`."
            )
        if is_smaller(shape, SMALLEST_COMPRESSED_LEAF):
            return Floats(dtype)
        if bits == 16:
            return Bfloat16Bits()
        layers = self.leaf.layers
        if layers and self.matrix and slot.axes is not None:  # its first axis counts matrices
            layers = (0,)
        own = [i for i, axis in enumerate(self.slot_axes(name)) if axis in layers]
        return Codes.of(slot.nonnegative, shape, own, self.leaf.tree.cached(_has_few_vectors))

    def initial(self, name: str, value: Any = None) -> Stored:
        """A slot before the first update, holding `value` if one is given."""
        slot, like = self.slots[name], self.leaf.tree.leaves[self.leaf.path]
        if slot.axes is not None:
            like = _in_slots_shape(like, self.slot_axes(name), self.matrix)
        if value is None:
            value = slot.initial(like) if callable(slot.initial) else slot.initial
        value = jnp.asarray(value, self.slot_dtype(name))
        stored = self.format(name).pack(self.storage.split(like), value)
        return jax.tree.map(self.storage.send, stored)


def units_of(
    rule: Rule, storage: Storage, leaves: dict[str, Leaf], flat: FlatTree
) -> dict[str, Unit]:
    """The units of the leaves that a rule takes, out of those that its stage is in charge of."""

    def unit(leaf: Leaf, matrix: Matrix | None = None, kernel: Unit | None = None) -> Unit:
        return Unit(leaf, rule.specialize(leaf), leaf.placed(storage), matrix, kernel)

    if isinstance(rule.mask, Matrices):
        matrices = _with_own_biases(flat.cached(rule.mask.choose), leaves)
        taken = matrices.keys() | {matrix.bias for matrix in matrices.values() if matrix.bias}
        leaves = only(leaves, leaves.keys() - taken if rule.mask.inverted else taken)
    else:
        leaves = leaves if rule.mask is None else only(leaves, flat.cached(rule.mask.select))
        matrices = {path: _last_two(rule, leaf) for path, leaf in leaves.items() if rule.stacked}
    if not rule.stacked:
        return {path: unit(leaf) for path, leaf in leaves.items()}
    units = {path: unit(leaves[path], matrix) for path, matrix in matrices.items()}
    biases = {matrix.bias: units[path] for path, matrix in matrices.items() if matrix.bias}
    return units | {path: unit(leaves[path], kernel=kernel) for path, kernel in biases.items()}


def _with_own_biases(matrices: dict[str, Matrix], leaves: dict[str, Leaf]) -> dict[str, Matrix]:
    """A bias leaves its kernel if it is frozen, is in another group, or starts at another step."""

    def narrowed(path: str, matrix: Matrix) -> Matrix:
        stays = matrix.bias in leaves and leaves[matrix.bias].first_step == leaves[path].first_step
        return matrix if stays else dataclasses.replace(matrix, bias=None)

    return {path: narrowed(path, matrix) for path, matrix in only(matrices, leaves).items()}


def _last_two(rule: Rule, leaf: Leaf) -> Matrix:
    rank = len(leaf.shape)
    if rank < 2 and leaf.tree.leaves:
        raise ValueError(
            f"{type(rule).__name__} is stacked, but {describe(leaf.path)} is no matrix. "
            "Give the rule a `mask`."
        )
    return Matrix((rank - 2,), (rank - 1,))


def _has_few_vectors(flat: FlatTree) -> bool:
    """Whether a scale for each element of each vector, such as a bias, costs under 2% in all."""
    layers = flat.cached(layer_axes)
    counts = {path: math.prod(sizes(flat.leaves[path].shape)) for path in layers}
    vectors = [path for path, axes in layers.items() if flat.leaves[path].ndim - len(axes) == 1]
    return 50 * sum(counts[path] for path in vectors) < sum(counts.values())


@jax.jit(static_argnames=("axes", "matrix"))
def _in_slots_shape(param: jax.Array, axes: tuple[int, ...], matrix: Matrix | None) -> jax.Array:
    """An array with a slot's axes, made from the parameter so that it inherits its sharding."""
    x = param
    if matrix is not None:
        x = dataclasses.replace(matrix, bias=None).gather([param])
        x = jnp.pad(x, [(0, 0), (0, matrix.bias is not None), (0, 0)])
    kept = list(dict.fromkeys(axes))
    x = jnp.sum(x, tuple(set(range(x.ndim)) - set(kept)))
    x = x.transpose([sorted(kept).index(axis) for axis in kept])
    if repeats := [index for index, axis in enumerate(axes) if axis in axes[:index]]:
        shape = [x.shape[kept.index(axis)] for axis in axes]
        return jnp.broadcast_to(jnp.expand_dims(unsharded(x), repeats), shape)
    return x
