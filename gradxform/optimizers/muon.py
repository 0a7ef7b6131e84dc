"""Muon: stepping along a matrix's momentum, with its singular values made equal."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec

from jax import Array
from jax.typing import DTypeLike

from gradxform.engine.rule import Rule, Slots, Step
from gradxform.interop.transformation import Transformation, transformation
from gradxform.matrices.choice import AxesLike, Matrices
from gradxform.numerics.arguments import (
    Decay,
    NonNegative,
    Positive,
    Rate,
    Scalar,
    ScalarOrSchedule,
    check_annotated,
    or_default,
)
from gradxform.numerics.linalg import orthogonalize
from gradxform.optimizers.adam import ScaleByAdam
from gradxform.optimizers.regularizers import WeightDecay, decayed
from gradxform.optimizers.scaling import descend
from gradxform.optimizers.sgd import ScaleByMomentum
from gradxform.trees.masks import MaskLike
from gradxform.trees.paths import FlatTree, PyTree
from gradxform.wrappers.chain import chain

P = ParamSpec("P")

_FIXED_ITERATION = "Remove it: Muon here uses four fixed iterations, each with fitted coefficients."
_OPTAX_ONLY = {
    "ns_coeffs": _FIXED_ITERATION,
    "ns_steps": _FIXED_ITERATION,
    "preconditioning": _FIXED_ITERATION,
    "adaptive": "Remove it: a step's size here does not depend on the gradient's.",
    "adam_learning_rate": (
        "Use `gx.groups({tuple(gx.muon_matrices(params)): gx.muon(lr), '*': gx.adamw(adam_lr)})`."
    ),
    "muon_weight_dimension_numbers": (
        "Choose the leaves with `matrices=`, and pass `axes={pattern: (inputs, outputs)}`."
    ),
}


class Orthogonalize(Rule):
    """Set every singular value of a matrix near `rms √max(m, n)`. An AdamW step's RMS is 0.2."""

    eps: Positive
    rms: Positive = 0.2
    reach = "matrix"
    stacked = True
    role = "normalizer"

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return self.rms * math.sqrt(max(grad.shape[-2:])) * orthogonalize(grad, self.eps)


def _explain_optax_keywords(factory: Callable[P, Transformation]) -> Callable[P, Transformation]:
    """Answer the keywords of `optax.contrib.muon` that we lack with what to do instead."""

    @functools.wraps(factory)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Transformation:
        for name in sorted(kwargs.keys() & _OPTAX_ONLY):
            raise TypeError(f"`muon` does not take optax's `{name}`. {_OPTAX_ONLY[name]}")
        return factory(*args, **kwargs)

    return checked


@transformation
def scale_by_muon(
    beta: ScalarOrSchedule = 0.9,
    matrices: MaskLike | None = None,
    axes: AxesLike | None = None,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.95,
    eps: Scalar = 1e-8,
    *,
    nesterov: bool = True,
    consistent_rms: Scalar | None = None,
    mu_dtype: DTypeLike | None = None,
    adam_eps_root: Scalar | None = None,
) -> Transformation:
    """The direction of `muon`, without weight decay or the learning rate.

    >>> state = gx.scale_by_muon().init({"bias": jnp.ones(4), "kernel": jnp.ones((4, 4))})
    >>> state.trace["bias"], state.mu["kernel"]
    (None, None)
    """
    check_annotated("beta", beta, Decay)
    check_annotated("adam_eps_root", or_default(adam_eps_root, 0.0), NonNegative)
    check_annotated("consistent_rms", rms := or_default(consistent_rms, 0.2), Positive)
    hidden = Matrices.of(matrices, axes)
    return chain(
        ScaleByMomentum(beta, nesterov=True, dtype=mu_dtype, mask=hidden),
        Orthogonalize(eps, rms, mask=hidden),
        ScaleByAdam(
            b1, b2, eps, nesterov, eps_root=adam_eps_root, mu_dtype=mu_dtype, mask=hidden.others()
        ),
    )


@_explain_optax_keywords
@transformation
def muon(
    learning_rate: ScalarOrSchedule,
    beta: ScalarOrSchedule = 0.9,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskLike | None = None,
    matrices: MaskLike | None = None,
    axes: AxesLike | None = None,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.95,
    eps: Scalar = 1e-8,
    *,
    nesterov: bool = True,
    consistent_rms: Scalar | None = None,
    mu_dtype: DTypeLike | None = None,
    adam_weight_decay: ScalarOrSchedule | None = None,
    adam_eps_root: Scalar | None = None,
    adam_b1: ScalarOrSchedule | None = None,
    adam_b2: ScalarOrSchedule | None = None,
    weight_decay_mask: MaskLike | None = None,
) -> Transformation:
    """Muon (Jordan et al., 2024) for hidden matrices and AdamW for the rest, at one learning rate.

    An m by n matrix moves along its orthogonalized Nesterov momentum times `0.2 √max(m, n)`, which
    fades once that momentum is below `eps`. `muon_matrices` shows which leaves count as matrices.
    `matrices` replaces that choice, and `axes={pattern: (inputs, outputs)}` adds leaves and sets
    their axes; the other axes stack separate matrices. For query, key and value in one flat kernel,
    give `dict(inputs=0, outputs=1, splits=3)` in place of the pair. `mask` selects the leaves that
    decay. `b1`, `b2` and `nesterov` are AdamW's.

    The remaining keywords are optax's. `consistent_rms` replaces the 0.2, and `mu_dtype` stores
    both momenta. `adam_weight_decay` defaults to `weight_decay`. `adam_b1`, `adam_b2` and
    `weight_decay_mask` replace `b1`, `b2` and `mask`.

    >>> params = {"conv": {"kernel": jnp.ones((3, 3, 8, 16)), "bias": jnp.ones(16)}}
    >>> gx.muon(1e-3).init(params).trace["conv"]["kernel"].shape
    (3, 3, 8, 16)
    """
    tx = scale_by_muon(
        beta,
        matrices,
        axes,
        b1 if adam_b1 is None else adam_b1,
        b2 if adam_b2 is None else adam_b2,
        eps,
        nesterov=nesterov,
        consistent_rms=consistent_rms,
        mu_dtype=mu_dtype,
        adam_eps_root=adam_eps_root,
    )
    hidden = Matrices.of(matrices, axes)
    mask = mask if weight_decay_mask is None else weight_decay_mask
    if adam_weight_decay is None:
        tx = decayed(tx, weight_decay, mask)
    else:
        check_annotated("adam_weight_decay", adam_weight_decay, Rate)
        tx = decayed(tx, weight_decay, hidden.within(mask))
        tx = chain(tx, WeightDecay(adam_weight_decay, mask=hidden.others().within(mask)))
    return descend(tx, learning_rate)


def muon_matrices(
    params: PyTree, matrices: MaskLike | None = None, axes: AxesLike | None = None
) -> list[str]:
    """The paths of the leaves that `muon` and `soap`, given the same arguments, take.

    >>> w = jnp.ones((4, 4))
    >>> gx.muon_matrices({"embed": w, "mlp": {"kernel": w, "bias": w[0]}, "head": w})
    ['mlp/kernel']
    """
    return sorted(Matrices.of(matrices, axes).select(FlatTree.of(params)))
