"""The rules that only `auto` uses: its forms of SOAP and Muon, and its factors for some leaves."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from gradxform.engine.rule import Leaf, Rule, Slots, Step
from gradxform.matrices.adapters import adapters
from gradxform.matrices.choice import Matrices
from gradxform.matrices.kinds import classify
from gradxform.numerics.arguments import (
    Scalar,
)
from gradxform.numerics.elementwise import abs_sq, nonzero
from gradxform.numerics.linalg import unit_rms
from gradxform.optimizers.muon import Orthogonalize
from gradxform.optimizers.param_size import (
    FIRST_SIZE,
    Sizing,
    kind_of,
)
from gradxform.optimizers.scaling import Scale
from gradxform.optimizers.soap import Soap, rotate_back
from gradxform.storage.slot import Slot
from gradxform.trees.masks import Mask
from gradxform.trees.paths import FlatTree

GAIN = 4.0  # Momentum shrinks pure noise by about this factor, which SOAP's direction undoes.
LARGEST_RMS = 2.0  # A step of SOAP's is at most this times the rate times its matrix's RMS.
PRETRAINED, ADAPTER = 0.005, 0.125  # a step over a fresh leaf's, from `benchmarks/fine_tuning.py`

# A longer side never gets a square factor, so a transformer of width 768 has less state than
# under AdamW.
LONG_SIDE = 576

# It only prevents division by zero, so that the scale of the loss does not matter. Much smaller
# gradients could not be squared in float32.
EPS = 1e-16

_PER_MATRIX = FIRST_SIZE.replace(axes=(...,))


class SizedSoap(Soap):
    """SOAP's direction times the size of its matrix, which a kernel and its bias must share.

    As in Adam, the momentum is divided by the gradients' RMS and not by its own. Steps therefore
    grow while gradients agree, up to a limit, and shrink while they oscillate or after they stop.
    """

    b3: Scalar  # the decay of the preconditioned gradient's mean square
    kinds: Matrices | None
    sizing: Sizing | None = None
    longest_ratio: int = 4
    needs_params = True

    @property
    def slots(self) -> dict[str, Slot]:
        return super().slots | {"mean_square": _PER_MATRIX, "first_size": _PER_MATRIX}

    def specialize(self, leaf: Leaf) -> Self:
        kind = kind_of(leaf, self.kinds)
        # A convolution uses each weight at many positions, so beside it a larger factor is cheap.
        ratio = 9 if kind.matrix and len(kind.matrix.inputs) > 2 else 4
        return self.replace(kinds=None, sizing=Sizing.of(leaf.shape, kind), longest_ratio=ratio)

    def rotates(self, length: int, other: int) -> bool:
        without_bias = length - 1
        return without_bias <= min(max(64, self.longest_ratio * other), LONG_SIDE)

    def on_rows(self) -> Rule:
        return SizedRows(self.b1)

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        assert self.sizing
        g, ahead, weights = self.advance(grad, slots, step)
        direction, square = ahead * weights, abs_sq(g * weights).mean((1, 2))
        slots["mean_square"] = self.b3 * slots["mean_square"] + (1 - self.b3) * square
        mean_square = slots["mean_square"] / (1 - self.b3 ** (step.count + 1.0))
        size = self.sizing.size(param, (0,), slots).ravel()
        usual = GAIN * size * lax.rsqrt(mean_square + self.eps)
        limit = LARGEST_RMS * size**2 / slots["first_size"]  # `size` is a geometric mean
        factor = jnp.minimum(usual, limit * lax.rsqrt(abs_sq(direction).mean((1, 2)) + self.eps))
        return rotate_back(direction * factor[:, None, None].astype(g.dtype), slots)


class SizedRows(Rule):
    """What stands in for `SizedSoap` on `Rows`: each row's momentum, times that row's size."""

    b1: Scalar
    reach = "row"
    needs_params = True
    slots = {"rotated_mu": Slot()}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        g = _unit_rows(grad)
        slots["rotated_mu"] = self.b1 * slots["rotated_mu"] + (1 - self.b1) * g
        ahead = self.b1 * slots["rotated_mu"] + (1 - self.b1) * g
        size = Sizing.of_rows(grad.shape).size(param, (0,), {})
        return ahead * (GAIN * size).astype(grad.dtype)


class FadingOrthogonalize(Orthogonalize):
    """Muon's direction, which fades once the momentum falls far below its recent peak.

    Without this, a matrix whose gradients have stopped would keep taking full steps.
    """

    slots = {"peak": _PER_MATRIX}

    def on_rows(self) -> Rule:
        return UnitRows()

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        largest = jnp.abs(grad).max((1, 2))
        slots["peak"] = jnp.maximum(0.95 * slots["peak"], largest)
        fade = jnp.minimum(4 * largest / nonzero(slots["peak"]), 1)[:, None, None]
        return fade.astype(grad.dtype) * super().update(grad, slots, param, step)


class UnitRows(Rule):
    """What stands in for Muon's direction on `Rows`."""

    reach = "row"

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return _unit_rows(grad)


def _unit_rows(x: Array) -> Array:
    return unit_rms(x.reshape(len(x), 1, -1), EPS).reshape(x.shape)


class ScaleOutsideNetworks(Scale):
    """Enlarge the steps of vectors, unless the model has several hidden matrices.

    Beside those, vectors have little way to go. With large steps, one that sets a scale, such as
    the spread of a policy's actions, could run ahead of the rest and ruin a run.
    """

    def specialize(self, leaf: Leaf) -> Self:
        return self.replace(factor=1.0) if leaf.tree.cached(_hidden_matrices) > 1 else self


def _hidden_matrices(flat: FlatTree) -> int:
    hidden = ((path, x.matrix) for path, x in flat.cached(classify).items() if x.kind == "matrix")
    return sum(matrix.shape(flat.leaves[path].shape)[0] for path, matrix in hidden if matrix)


class ScaleFineTuned(Scale):
    """Shrink the steps of trained leaves. An adapter is new, but it changes trained weights."""

    trained: Mask

    def specialize(self, leaf: Leaf) -> Self:
        trained = leaf.tree.cached(self.trained.select)
        if trained and leaf.path in leaf.tree.cached(adapters):
            return self.replace(factor=ADAPTER)
        return self.replace(factor=PRETRAINED) if leaf.path in trained else self
