"""Making a step proportional to the size of the weights that it moves."""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from gradxform.engine.rule import Leaf, Rule, Slots, Step
from gradxform.interop.transformation import transformation
from gradxform.matrices.choice import AxesLike, Matrices
from gradxform.matrices.kinds import LeafKind
from gradxform.numerics.norms import rms
from gradxform.storage.slot import Slot
from gradxform.trees.masks import MaskLike

# Zero until the leaf's first real update, since users load their weights after `init`.
FIRST_SIZE = Slot(nonnegative=True, axes=(), compress=False)


class Sizing(NamedTuple):
    """How a leaf's first size follows from its RMS: it is `max(share * RMS, floor)`."""

    share: float
    floor: float

    @classmethod
    def of(cls, shape: tuple[int, ...], kind: LeafKind) -> "Sizing":
        """The floor is about the RMS of a usual initialization, so that a zeroed leaf moves."""
        if kind.kind == "other":
            return cls(share=0.2, floor=0.1)  # A gain of 1 should move less than its own size.
        if is_table(shape, kind):
            return cls.of_rows(shape)
        inputs = kind.matrix.shape(shape)[1] if kind.matrix else max(shape, default=1)
        return cls(share=1.0, floor=0.5 / math.sqrt(max(inputs, 1)))

    @classmethod
    def of_rows(cls, shape: tuple[int, ...]) -> "Sizing":
        return cls(share=1.0, floor=1 / math.sqrt(max(math.prod(shape[1:]), 16)))

    def size(self, param: Array, kept: tuple[int, ...], slots: Slots) -> Array:
        """The size for each index of the `kept` axes. With no slot, the first size is the floor."""
        now, first = rms(param, kept), jnp.asarray(self.floor)
        if "first_size" in slots:
            saved, fresh = slots["first_size"], jnp.maximum(self.share * now, self.floor)
            others = [axis for axis in range(param.ndim) if axis not in kept]
            slots["first_size"] = jnp.where(saved > 0, saved, fresh.squeeze(others))
            first = jnp.expand_dims(slots["first_size"], others)
        # With the current size alone, growth would feed on itself and could ruin a run.
        return jnp.sqrt(first * jnp.maximum(first, now))


class ScaleByParamSize(Rule):
    """Multiply by the geometric mean of a leaf's first size and its present one, if larger."""

    kinds: Matrices | None
    for_rows: bool = False
    # `specialize` sets the rest.
    sizing: Sizing | None = None
    kept: tuple[int, ...] = ()  # each index of these axes has a size of its own
    remembers: bool = True
    needs_params = True

    @property
    def slots(self) -> dict[str, Slot]:
        return {"first_size": FIRST_SIZE.replace(axes=self.kept)} if self.remembers else {}

    def on_rows(self) -> Self:
        return self.replace(for_rows=True)

    def specialize(self, leaf: Leaf) -> Self:
        kind = kind_of(leaf, self.kinds)
        rule = self.replace(kinds=None, sizing=Sizing.of(leaf.shape, kind), kept=kind.layers)
        if is_table(leaf.shape, kind):
            rule = rule.replace(kept=(0,))
        elif self.for_rows:  # Nothing said that this leaf is a table, so it has no slot for a row.
            rule = rule.replace(kept=(0,), sizing=Sizing.of_rows(leaf.shape), remembers=False)
        return rule.replace(reach="row" if 0 in rule.kept else "leaf")

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        assert self.sizing
        return grad * self.sizing.size(param, self.kept, slots).astype(grad.dtype)


def kind_of(leaf: Leaf, kinds: Matrices | None) -> LeafKind:
    known = leaf.tree.cached(kinds.classify) if kinds else {}
    return known.get(leaf.path, LeafKind("other", "not in the tree"))


def is_table(shape: tuple[int, ...], kind: LeafKind) -> bool:
    """Whether a leaf's rows are looked up. An embedding that is a layer with a bias is a kernel."""
    return kind.kind == "table" and len(shape) == 2 and kind.bias is None


@transformation
def scale_by_param_size(*, axes: AxesLike | None = None, mask: MaskLike | None = None) -> Rule:
    """Multiply a direction by the size of its leaf, so that one rate serves models of any width.

    The factor is `√(s₀ max(s₀, RMS))`, where the RMS is that of the leaf now. `s₀` is saved at the
    leaf's first real update:

    - for a matrix, its RMS, and at least `0.5 / √inputs`, so that a zeroed layer moves;
    - for each row of a table, its RMS, and at least `1 / √max(width, 16)`;
    - for a bias, a gain or any other leaf, a fifth of its RMS, and at least 0.1.

    Each layer of a stack has its own size. `axes` is as in `muon`, and `mask` selects the leaves to
    scale. Put this between a direction and the learning rate.

    >>> tx = gx.chain(gx.scale_by_adam(), gx.scale_by_param_size(), gx.scale_by_learning_rate(0.1))
    >>> params = {"narrow": jnp.full((4, 4), 0.5), "wide": jnp.full((400, 400), 0.05)}
    >>> updates, _ = tx.update(params, tx.init(params), params)
    >>> {name: round(float(update[0, 0]), 4) for name, update in updates.items()}
    {'narrow': -0.05, 'wide': -0.005}
    """
    return ScaleByParamSize(Matrices.of(None, axes), mask=mask)
