"""`auto`: an optimizer with no learning rate. Each step is a share of the weights that it moves.

A leaf's shape picks its direction. A matrix's has an RMS of about 1 while its gradients are noisy.
"""

import dataclasses
from typing import Any, Literal, Self

import jax.numpy as jnp
from jax import Array, lax

from gradxform.engine.rule import Leaf, Rule, Slots, Step
from gradxform.interop.transformation import Transformation, transformation
from gradxform.matrices.choice import AxesLike, Matrices
from gradxform.matrices.kinds import LeafKind, classify
from gradxform.matrices.matrix import PLAIN, Matrix
from gradxform.numerics.arguments import (
    NonNegative,
    Scalar,
    ScalarOrSchedule,
    check_annotated,
    check_number,
)
from gradxform.numerics.elementwise import abs_sq, nonzero
from gradxform.numerics.linalg import unit_rms
from gradxform.optimizers.adam import ScaleByAdam
from gradxform.optimizers.muon import Orthogonalize
from gradxform.optimizers.param_size import (
    FIRST_SIZE,
    ScaleByParamSize,
    Sizing,
    is_table,
    kind_of,
)
from gradxform.optimizers.regularizers import decayed
from gradxform.optimizers.scaling import Scale, ScaleByLearningRate
from gradxform.optimizers.sgd import ScaleByMomentum
from gradxform.optimizers.soap import Soap, rotate_back
from gradxform.storage.slot import Slot
from gradxform.trees.masks import MaskLike
from gradxform.trees.paths import FlatTree
from gradxform.trees.settings import Settings
from gradxform.wrappers.chain import chain

Method = Literal["soap", "muon", "adam", "vector"]

# Chosen by `benchmarks/race`, without its held-out workloads.
WARM_UP = 0.03  # the share of a run over which the steps grow
GAIN = 4.0  # Momentum shrinks pure noise by about this factor, which SOAP's direction undoes.
ADAM_GAIN = 3.0  # the same for Adam's direction
LARGEST_RMS = 2.0  # A step of SOAP's is at most this times the rate times its matrix's RMS.
PRETRAINED = 0.01  # a pretrained leaf's step over a fresh one's

# SOAP takes a matrix with a thin side, or one that is small both ways. A longer side than this
# never gets a square factor, so a transformer of width 768 has less state than under AdamW.
THIN_SIDE, SHORT_SIDE, LONG_SIDE = 128, 256, 576

# It only prevents division by zero, so that the scale of the loss does not matter. Much smaller
# gradients could not be squared in float32.
EPS = 1e-16

_PER_MATRIX = FIRST_SIZE.replace(axes=(...,))


def method_for(shape: tuple[int, ...], kind: LeafKind) -> Method:
    """SOAP where its factors are cheap, Muon for larger hidden matrices, and Adam for the rest."""
    if kind.matrix is None:
        return "vector" if kind.kind == "other" else "adam"
    _, rows, columns = kind.matrix.shape(shape)
    if is_table(shape, kind) and rows > max(64, 4 * columns):
        return "adam"  # Most rows of a long table are seldom seen, and need a longer memory.
    short, long = sorted((rows, columns))
    if short <= THIN_SIDE or (short <= SHORT_SIDE and long <= LONG_SIDE):
        return "soap"
    return "muon" if kind.kind == "matrix" else "adam"


@dataclasses.dataclass(frozen=True)
class ByMethod(Matrices):
    """The leaves that get some methods. Under SOAP, a bias is one more row of its kernel."""

    methods: tuple[Method, ...] = ()

    def choose(self, flat: FlatTree) -> dict[str, Matrix]:
        chosen, usual = {}, flat.cached(Matrices(None, self.axes).classify)
        for path, kind in self.classify(flat).items():
            is_left_out = kind.matrix is None and usual[path].matrix is not None  # by `matrices=`
            method = "adam" if is_left_out else method_for(flat.leaves[path].shape, kind)
            if method in self.methods:
                bias = kind.bias if method == "soap" else None
                chosen[path] = dataclasses.replace(kind.matrix or PLAIN, bias=bias)
        return chosen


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


class RateSchedule(Settings):
    """A linear warm-up to `scale / √steps`, and a linear fall to zero."""

    steps: Any
    scale: NonNegative

    def __call__(self, count: Array) -> Array:
        steps, done = (jnp.asarray(x, float) for x in (self.steps, count))
        rising, falling = (done + 1) / WARM_UP, (steps - done) / (1 - WARM_UP)
        return self.scale * lax.rsqrt(steps) * jnp.clip(jnp.minimum(rising, falling) / steps, 0, 1)


class MomentumSchedule(Settings):
    """From 0.75 to 0.92: gradients change quickly at first, and are mostly noise by the end."""

    steps: Any

    def __call__(self, count: Array) -> Array:
        steps, done = (jnp.asarray(x, float) for x in (self.steps, count))
        return 0.75 + 0.17 * jnp.minimum(done / steps, 1)


@transformation
def auto(
    steps: int | Scalar,
    *,
    pretrained: MaskLike,
    scale: Scalar = 1.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskLike | None = None,
    matrices: MaskLike | None = None,
    axes: AxesLike | None = None,
) -> Transformation:
    """A whole optimizer for a run of `steps` real steps, with no learning rate to choose.

        p -= scale * schedule(t) / √steps * (size(p) * direction + weight_decay * p)

    The size is that of `scale_by_param_size`. The direction is SOAP's for a thin or small matrix,
    Muon's for a larger hidden matrix, and Adam's for any other leaf. The schedule rises
    over the first 3% of the run and then falls to zero, where it stays.

    Args:
        steps: The number of updates, not counting those that `accumulate` or a guard holds back.
        pretrained: `False` for a fresh model, and `True` for a trained one or its LoRA adapters,
            whose steps are a hundred times smaller. A mask selects the trained leaves, so that a
            new head steps as fresh.
        scale: Multiplies every step.
        weight_decay: Decoupled decay, of the leaves that `mask` selects, by default all.
        mask: See `weight_decay`.
        matrices: Replaces the choice of leaves that get SOAP or Muon. The others get Adam.
        axes: The input and output axes of leaves for which they cannot be told, as in `muon`.

    >>> tx, params = gx.auto(200, pretrained=False), {"w": jnp.zeros(3)}
    >>> @jax.jit
    ... def step(params, state):
    ...     grads = jax.grad(lambda p: jnp.sum((p["w"] - 2) ** 2))(params)
    ...     updates, state = tx.update(grads, state, params)
    ...     return gx.apply_updates(params, updates), state
    >>> state = tx.init(params)
    >>> for _ in range(200):
    ...     params, state = step(params, state)
    >>> params["w"].round(2)
    Array([2., 2., 2.], dtype=float32)
    """
    check_number("steps", steps, "[1, inf)")
    check_annotated("scale", scale, NonNegative)
    if pretrained is None:
        raise TypeError(
            "`pretrained` must be False for a fresh model, True for a trained one, or a mask of "
            "the trained leaves, but is None."
        )
    choice, kinds = Matrices.of(matrices, axes), Matrices.of(None, axes)

    def taken_by(*methods: Method) -> ByMethod:
        return ByMethod(choice.chosen, choice.axes, methods=methods)

    soap, muon, adam = taken_by("soap"), taken_by("muon"), taken_by("adam")
    vectors = taken_by("soap", "muon", "adam").others()
    b1 = MomentumSchedule(steps)
    direction = chain(
        SizedSoap(
            b1, 0.9, EPS, refresh_every=10, max_factor_size=None, b3=0.95, kinds=kinds, mask=soap
        ),
        ScaleByMomentum(0.9, nesterov=True, mask=muon),
        FadingOrthogonalize(EPS, rms=1.0, mask=muon),
        ScaleByAdam(b1, 0.999, EPS, nesterov=True, mask=adam),
        Scale(ADAM_GAIN, mask=adam),
        ScaleByAdam(b1, 0.95, EPS, nesterov=True, mask=vectors),
        ScaleOutsideNetworks(ADAM_GAIN, mask=vectors),
        ScaleByParamSize(kinds, mask=soap.others()),
    )
    return chain(
        decayed(direction, weight_decay, mask),
        Scale(PRETRAINED, mask=pretrained),
        ScaleByLearningRate(RateSchedule(steps, scale)),
    )
