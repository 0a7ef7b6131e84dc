"""The optimizers that treat hidden layers as matrices, and leave other leaves to AdamW."""

from collections.abc import Mapping
from typing import Any

from gradxform.engine.transformation import transformation
from gradxform.numerics.arguments import (
    Decay,
    Scalar,
    ScalarOrSchedule,
    check_annotated,
    check_count,
    check_number,
)
from gradxform.optimizers import decayed, descend
from gradxform.rules.adam import ScaleByAdam
from gradxform.rules.momentum import ScaleByMomentum
from gradxform.rules.muon import Orthogonalize
from gradxform.rules.soap import PaperSoap, Soap
from gradxform.transforms import chain
from gradxform.trees.matrices import Matrices
from gradxform.trees.paths import FlatTree, PyTree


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
def soap(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.9,
    eps: Scalar = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    matrices: Any = None,
    axes: Mapping[Any, Any] | None = None,
    adam_b2: ScalarOrSchedule = 0.95,
    refresh_every: int = 10,
    max_factor_size: int | None = None,
    paper: bool = False,
) -> Any:
    """SOAP (Vyas et al., 2024) for hidden matrices and AdamW for the rest, at one learning rate.

    A matrix keeps running means of `G Gᵀ` and `Gᵀ G`, with decay `b2`, and finds their eigenbases
    every `refresh_every` steps. In those bases it divides its Nesterov momentum by a power of the
    eigenvalues, and scales the result to the size of an AdamW step. With `paper=True` it runs Adam
    in those bases instead. An axis longer than `max_factor_size`, by default 4,096, is not rotated.
    `mask`, `matrices` and `axes` are as in `muon`.

    >>> state = gx.soap(1e-3).init({"kernel": jnp.ones((8, 5000))})
    >>> state.left_basis["kernel"].shape, state.right_basis["kernel"]
    ((1, 8, 8), None)
    """
    direction = scale_by_soap(
        b1,
        b2,
        eps,
        matrices=matrices,
        axes=axes,
        adam_b2=adam_b2,
        refresh_every=refresh_every,
        max_factor_size=max_factor_size,
        paper=paper,
    )
    return descend(decayed(direction, weight_decay, mask), learning_rate)


@transformation
def scale_by_soap(
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.9,
    eps: Scalar = 1e-8,
    *,
    matrices: Any = None,
    axes: Mapping[Any, Any] | None = None,
    adam_b2: ScalarOrSchedule = 0.95,
    refresh_every: int = 10,
    max_factor_size: int | None = None,
    paper: bool = False,
) -> Any:
    """The direction of `soap`, without weight decay or the learning rate.

    >>> tx, grad = gx.scale_by_soap(), 50 * jnp.eye(4)
    >>> round(float(jnp.sqrt(jnp.mean(tx.update(grad, tx.init(grad))[0] ** 2))), 3)
    0.2
    """
    check_annotated("adam_b2", adam_b2, Decay)
    check_annotated("paper", paper, bool)
    check_number("refresh_every", refresh_every, "[1, inf)")
    longest = 4096 if max_factor_size is None else max_factor_size
    check_count("max_factor_size", longest, minimum=0)
    hidden = Matrices.of(matrices, axes)
    return chain(
        (PaperSoap if paper else Soap)(b1, b2, eps, refresh_every, longest, mask=hidden),
        ScaleByAdam(b1, adam_b2, eps, nesterov=not paper, mask=hidden.others()),
    )


def muon_matrices(
    params: PyTree, matrices: Any = None, axes: Mapping[Any, Any] | None = None
) -> list[str]:
    """The paths of the leaves that `muon` and `soap`, given the same arguments, take.

    >>> w = jnp.ones((4, 4))
    >>> gx.muon_matrices({"embed": w, "mlp": {"kernel": w, "bias": w[0]}, "head": w})
    ['mlp/kernel']
    """
    return sorted(Matrices.of(matrices, axes).select(FlatTree.of(params)))
