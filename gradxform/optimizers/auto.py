"""`auto`: an optimizer with no learning rate. Each step is a share of the weights that it moves.

A leaf's shape picks its direction. A matrix's has an RMS of about 1 while its gradients are noisy.
"""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax

from gradxform.interop.transformation import Transformation, transformation
from gradxform.matrices.choice import AxesLike, Matrices
from gradxform.matrices.kinds import LeafKind
from gradxform.matrices.matrix import PLAIN, Matrix
from gradxform.numerics.arguments import (
    NonNegative,
    Scalar,
    ScalarOrSchedule,
    check_annotated,
    check_number,
)
from gradxform.optimizers.adam import ScaleByAdam
from gradxform.optimizers.auto_rules import (
    EPS,
    LONG_SIDE,
    FadingOrthogonalize,
    ScaleFineTuned,
    ScaleOutsideNetworks,
    SizedSoap,
)
from gradxform.optimizers.param_size import ScaleByParamSize, is_table
from gradxform.optimizers.regularizers import decayed
from gradxform.optimizers.scaling import Scale, ScaleByLearningRate
from gradxform.optimizers.sgd import ScaleByMomentum
from gradxform.trees.masks import MaskLike, as_mask
from gradxform.trees.paths import FlatTree
from gradxform.trees.settings import Settings
from gradxform.wrappers.chain import chain

Method = Literal["soap", "muon", "adam", "vector"]

# This module's numbers were chosen by `benchmarks/race`, without its held-out workloads.
WARM_UP = 0.03  # the share of a run over which the steps grow
ADAM_GAIN = 3.0  # Momentum shrinks noisy gradients by about this factor.

# SOAP takes a matrix with a thin side, or one that is small both ways.
THIN_SIDE, SHORT_SIDE = 128, 256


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
        pretrained: `False` for a fresh model, and `True` for a trained one, whose steps are 200
            times smaller. A mask selects the trained leaves, so that a new head steps as fresh.
            With `True` or a mask, LoRA adapters take steps of an eighth of a fresh leaf's.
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
    if (trained := as_mask(pretrained)) is None:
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
        ScaleFineTuned(1.0, trained),
        ScaleByLearningRate(RateSchedule(steps, scale)),
    )
