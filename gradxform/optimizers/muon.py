"""Muon."""

import math
from collections.abc import Mapping
from typing import Any

from jax import Array

from gradxform.engine.rule import Rule, Slots, Step
from gradxform.interop.transformation import transformation
from gradxform.matrices.choice import Matrices
from gradxform.numerics.arguments import (
    Decay,
    Positive,
    Scalar,
    ScalarOrSchedule,
    check_annotated,
)
from gradxform.numerics.linalg import orthogonalize
from gradxform.optimizers.adam import ScaleByAdam
from gradxform.optimizers.regularizers import decayed
from gradxform.optimizers.scaling import descend
from gradxform.optimizers.sgd import ScaleByMomentum
from gradxform.trees.paths import FlatTree, PyTree
from gradxform.wrappers.chain import chain


class Orthogonalize(Rule):
    """Set every singular value of a matrix near `0.2 √max(m, n)`, the size of an AdamW step."""

    eps: Positive
    stacked = True

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return 0.2 * math.sqrt(max(grad.shape[-2:])) * orthogonalize(grad, self.eps)


@transformation
def scale_by_muon(
    beta: ScalarOrSchedule = 0.9,
    matrices: Any = None,
    axes: Mapping[Any, Any] | None = None,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.95,
    eps: Scalar = 1e-8,
    *,
    nesterov: bool = True,
) -> Any:
    """The direction of `muon`, without weight decay or the learning rate.

    >>> state = gx.scale_by_muon().init({"bias": jnp.ones(4), "kernel": jnp.ones((4, 4))})
    >>> state.trace["bias"], state.mu["kernel"]
    (None, None)
    """
    check_annotated("beta", beta, Decay)
    hidden = Matrices.of(matrices, axes)
    return chain(
        ScaleByMomentum(beta, nesterov=True, mask=hidden),
        Orthogonalize(eps, mask=hidden),
        ScaleByAdam(b1, b2, eps, nesterov, mask=hidden.others()),
    )


@transformation
def muon(
    learning_rate: ScalarOrSchedule,
    beta: ScalarOrSchedule = 0.9,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    matrices: Any = None,
    axes: Mapping[Any, Any] | None = None,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.95,
    eps: Scalar = 1e-8,
    *,
    nesterov: bool = True,
) -> Any:
    """Muon (Jordan et al., 2024) for hidden matrices and AdamW for the rest, at one learning rate.

    An m by n matrix moves along its orthogonalized Nesterov momentum times `0.2 √max(m, n)`, which
    fades once that momentum is below `eps`. `muon_matrices` shows which leaves count as matrices.
    `matrices` replaces that choice, and `axes={pattern: (inputs, outputs)}` adds leaves and sets
    their axes; the other axes stack separate matrices. `mask` selects the leaves that decay. `b1`,
    `b2` and `nesterov` are AdamW's.

    >>> params = {"conv": {"kernel": jnp.ones((3, 3, 8, 16)), "bias": jnp.ones(16)}}
    >>> gx.muon(1e-3).init(params).trace["conv"]["kernel"].shape
    (3, 3, 8, 16)
    """
    direction = scale_by_muon(beta, matrices, axes, b1, b2, eps, nesterov=nesterov)
    return descend(decayed(direction, weight_decay, mask), learning_rate)


def muon_matrices(
    params: PyTree, matrices: Any = None, axes: Mapping[Any, Any] | None = None
) -> list[str]:
    """The paths of the leaves that `muon` and `soap`, given the same arguments, take.

    >>> w = jnp.ones((4, 4))
    >>> gx.muon_matrices({"embed": w, "mlp": {"kernel": w, "bias": w[0]}, "head": w})
    ['mlp/kernel']
    """
    return sorted(Matrices.of(matrices, axes).select(FlatTree.of(params)))
