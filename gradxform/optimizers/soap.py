"""SOAP: preconditioning a matrix's gradient in the eigenbases of two running factors.

The momentum and the factors are kept in those bases, so a factor's diagonal holds its eigenvalues
and a step needs only six matrix products. An axis too long for a factor keeps only that diagonal.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradxform.engine.rule import Rule, Slots, Step
from gradxform.interop.transformation import Transformation, transformation
from gradxform.matrices.choice import AxesLike, Matrices
from gradxform.numerics.arguments import (
    Decay,
    Positive,
    Scalar,
    ScalarOrSchedule,
    check_annotated,
    check_count,
    check_number,
)
from gradxform.numerics.elementwise import abs_sq, clamp, nonzero, safe_sqrt
from gradxform.numerics.linalg import (
    adjoint,
    diagonal,
    eigenvectors,
    identity_like,
    orthonormal,
    precise_matmul,
    unit_rms,
)
from gradxform.numerics.xla import run_if
from gradxform.optimizers.adam import ScaleByAdam
from gradxform.optimizers.regularizers import decayed
from gradxform.optimizers.scaling import descend
from gradxform.storage.slot import Slot
from gradxform.trees.masks import MaskLike
from gradxform.wrappers.chain import chain

SIDES = {"left": -2, "right": -1}  # each factor, and its axis of the matrix


# Chosen by `benchmarks/race`. A power of 0.5 would whiten the gradient exactly.
POWER, DAMPING = 0.75, 0.03


class InEigenbases(Rule):
    """What both forms of SOAP share: the factors, their bases, and the refresh."""

    b1: Decay
    b2: Decay
    eps: Positive
    refresh_every: Any
    max_factor_size: int | None
    reach = "matrix"
    stacked = True
    role = "normalizer"

    def rotates(self, length: int, other: int) -> bool:
        """Whether an axis gets a square factor and a basis, given the length of the other axis.

        A far longer axis does not, since its factor would dwarf the matrix.
        """
        if self.max_factor_size is not None:
            return length <= self.max_factor_size
        return length <= min(max(64, 4 * other), 4096)

    @property
    def slots(self) -> dict[str, Slot]:
        slots = {"rotated_mu": Slot()}
        for side, axis in SIDES.items():
            slots[side] = Slot(axes=(..., axis, axis), compress=False)
            slots[f"{side}_basis"] = slots[side].replace(initial=identity_like)
        return slots

    def slots_for(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        slots = self.slots
        for side, axis in SIDES.items():
            if not self.rotates(shape[axis], other=shape[-3 - axis]):
                slots[side] = Slot(nonnegative=True, axes=(..., axis), compress=False)
                del slots[f"{side}_basis"]
        return slots

    def accumulate(self, slots: Slots, left: Array, right: Array) -> None:
        """`L = b2 L + (1 - b2) A Aᵀ` and `R = b2 R + (1 - b2) Bᵀ B`, given `A` and `B`."""
        for side, x in ("left", left), ("right", adjoint(right)):
            gram = x @ adjoint(x) if f"{side}_basis" in slots else abs_sq(x).sum(-1)
            slots[side] = self.b2 * slots[side] + (1 - self.b2) * gram

    def refresh(self, slots: Slots, due: Array, find: Callable[[Array], Array]) -> None:
        """If `due`, turn each basis by the rotation `find(factor)`, with all that is held in it."""

        def rebase(old: dict[str, Array]) -> dict[str, Array]:
            new, turns = dict(old), {}
            for side in SIDES:
                if (name := f"{side}_basis") in old:
                    factor, mean = old[side], diagonal(old[side]).mean(-1)[:, None, None]
                    turns[name] = turn = find(factor / nonzero(mean).astype(factor.dtype))
                    new[name] = precise_matmul(old[name], turn)
                    new[side] = precise_matmul(adjoint(turn), factor, turn)
            return new | {"rotated_mu": rotate(old["rotated_mu"], turns)}

        slots.update(run_if(due, rebase, dict(slots)))


class Soap(InEigenbases):
    """Divide Nesterov momentum by a power of both factors' eigenvalues, and set its size.

    Each factor sees the gradient whitened by the other, as in KL-Shampoo (Lin et al., 2025).
    """

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        g, ahead, weights = self.advance(grad, slots, step)
        direction = rotate_back(unit_rms(ahead * weights, self.eps), slots)
        # Gradients below `eps` leave the momentum far below 1, and `unit_rms` would undo that.
        fade = jnp.minimum(100 * jnp.abs(ahead).max((-2, -1), keepdims=True), 1)
        return 0.2 * fade.astype(g.dtype) * direction  # the size of an AdamW step

    def advance(self, grad: Array, slots: Slots, step: Step) -> tuple[Array, Array, Array]:
        """Update the slots. Return the gradient, its momentum and the preconditioner, rotated."""
        # Refreshing first lets XLA update the factors in place, in the kernel that stores them.
        self.refresh(slots, (step.count - 1) % self.refresh_every == 0, _sorted_power_iteration)
        g = rotate(unit_rms(grad, self.eps), slots)
        rows, columns = _eigenvalues(slots, g.dtype)
        self.accumulate(slots, g * lax.rsqrt(columns), g * lax.rsqrt(rows))
        slots["rotated_mu"] = self.b1 * slots["rotated_mu"] + (1 - self.b1) * g
        ahead = self.b1 * slots["rotated_mu"] + (1 - self.b1) * g
        rows, columns = _eigenvalues(slots, g.dtype)
        return g, ahead, rows**-POWER * columns**-POWER


class PaperSoap(InEigenbases):
    """Adam in the eigenbases, as Vyas et al. (2024) give it."""

    @property
    def slots(self) -> dict[str, Slot]:
        return super().slots | {"rotated_nu": Slot(nonnegative=True)}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        b1, b2, t = self.b1, self.b2, step.count + 1.0
        grad = clamp(grad, 2.0 ** (jnp.finfo(grad.dtype).maxexp // 3))  # A factor sums its squares.
        g = rotate(grad, slots)
        slots["rotated_mu"] = b1 * slots["rotated_mu"] + (1 - b1) * g
        slots["rotated_nu"] = b2 * slots["rotated_nu"] + (1 - b2) * abs_sq(g)
        m_hat, v_hat = slots["rotated_mu"] / (1 - b1**t), slots["rotated_nu"] / (1 - b2**t)
        # Rotating leaves rounding errors in `m`, even where `v` happens to be exactly zero.
        noise = jnp.finfo(v_hat.dtype).eps * jnp.abs(m_hat).max((-2, -1), keepdims=True)
        direction = rotate_back(m_hat / (jnp.maximum(safe_sqrt(v_hat), noise) + self.eps), slots)
        self._update_bases(slots, g, step.count)
        return direction

    def _update_bases(self, slots: Slots, g: Array, count: Array) -> None:
        """Find a matrix's bases exactly at its first nonzero gradient, and refine them when due."""
        b1, b2, t = self.b1, self.b2, count + 1.0
        was_zero = ~_diagonal(slots, "left").any(-1)
        self.accumulate(slots, g, g)
        is_first = (was_zero & _diagonal(slots, "left").any(-1))[:, None, None]
        is_due = count % self.refresh_every == 0

        def find(factor: Array) -> Array:
            def start(turn: Array) -> Array:
                return jnp.where(is_first, eigenvectors(factor), turn)

            turn = jnp.where(is_due, orthonormal(factor), identity_like(factor))
            return run_if(is_first.any(), start, turn)

        self.refresh(slots, is_due | is_first.any(), find)
        # A second moment cannot be rotated. After one gradient, the momentum gives it exactly.
        # Later the paper keeps it as it is, so a sharp turn could leave it far below the momentum's
        # square. The floor keeps Adam's ratio within 2, and seldom binds otherwise.
        square, nu = abs_sq(slots["rotated_mu"]), slots["rotated_nu"]
        floor = jnp.where(is_due, (1 - b2**t) / (2 * (1 - b1**t)) ** 2, 0) * square
        first_nu = (1 - b2) / (1 - b1) ** 2 * square
        slots["rotated_nu"] = jnp.where(is_first, first_nu, jnp.maximum(nu, floor))


@transformation
def scale_by_soap(
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.9,
    eps: Scalar = 1e-8,
    *,
    matrices: MaskLike | None = None,
    axes: AxesLike | None = None,
    adam_b2: ScalarOrSchedule = 0.95,
    refresh_every: int = 10,
    max_factor_size: int | None = None,
    paper: bool = False,
) -> Transformation:
    """The direction of `soap`, without weight decay or the learning rate.

    >>> tx, grad = gx.scale_by_soap(), 50 * jnp.eye(4)
    >>> round(float(jnp.sqrt(jnp.mean(tx.update(grad, tx.init(grad))[0] ** 2))), 3)
    0.2
    """
    check_annotated("adam_b2", adam_b2, Decay)
    check_annotated("paper", paper, bool)
    check_number("refresh_every", refresh_every, "[1, inf)")
    if max_factor_size is not None:
        check_count("max_factor_size", max_factor_size, minimum=0)
    hidden = Matrices.of(matrices, axes)
    return chain(
        (PaperSoap if paper else Soap)(b1, b2, eps, refresh_every, max_factor_size, mask=hidden),
        ScaleByAdam(b1, adam_b2, eps, nesterov=not paper, mask=hidden.others()),
    )


@transformation
def soap(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.9,
    eps: Scalar = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskLike | None = None,
    matrices: MaskLike | None = None,
    axes: AxesLike | None = None,
    adam_b2: ScalarOrSchedule = 0.95,
    refresh_every: int = 10,
    max_factor_size: int | None = None,
    paper: bool = False,
) -> Transformation:
    """SOAP (Vyas et al., 2024) for hidden matrices and AdamW for the rest, at one learning rate.

    A matrix keeps running means of `G Gᵀ` and `Gᵀ G`, with decay `b2`, and finds their eigenbases
    every `refresh_every` steps. In those bases it divides its Nesterov momentum by a power of the
    eigenvalues, and scales the result to the size of an AdamW step. With `paper=True` it runs Adam
    in those bases instead. `mask`, `matrices` and `axes` are as in `muon`.

    An axis is rotated if it is at most 64 long, or at most 4,096 long and four times the other
    axis. Any other axis keeps only its factor's diagonal. `max_factor_size` replaces this rule:
    every axis up to that length is rotated.

    >>> state = gx.soap(1e-3).init({"kernel": jnp.ones((8, 500))})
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


def rotate(x: Array, bases: Slots) -> Array:
    """`QLᵀ x QR`, in full precision.

    Directions with small eigenvalues are then magnified up to a million times. The rounding errors
    of TF32 or bfloat16 in those directions would swamp a gradient of low rank.
    """
    x = precise_matmul(adjoint(bases["left_basis"]), x) if "left_basis" in bases else x
    return precise_matmul(x, bases["right_basis"]) if "right_basis" in bases else x


def rotate_back(x: Array, bases: Slots) -> Array:
    """`QL x QRᵀ`. Nothing magnifies its rounding errors, so it uses the fast default precision."""
    x = bases["left_basis"] @ x if "left_basis" in bases else x
    return x @ adjoint(bases["right_basis"]) if "right_basis" in bases else x


def _diagonal(slots: Slots, side: str) -> Array:
    """A factor's diagonal in its basis, which estimates its eigenvalues."""
    return diagonal(slots[side]) if f"{side}_basis" in slots else slots[side]


def _eigenvalues(slots: Slots, dtype: Any) -> tuple[Array, Array]:
    """Each factor's, over their mean and damped, shaped to broadcast along its axis."""

    def relative(side: str) -> Array:
        values = jnp.maximum(_diagonal(slots, side), 0)
        return (values / nonzero(values.mean(-1, keepdims=True)) + DAMPING).astype(dtype)

    return relative("left")[:, :, None], relative("right")[:, None, :]


def _sorted_power_iteration(factor: Array) -> Array:
    """One step of orthogonal iteration, the largest eigenvalues first."""
    # Without the shift, rounding errors would choose the basis of a singular factor's null space.
    image = factor + DAMPING / 3 * identity_like(factor)
    in_order = jax.vmap(lambda x, values: x[:, jnp.argsort(-values)])(image, diagonal(factor))
    return orthonormal(in_order)
