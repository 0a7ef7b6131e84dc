"""Adam and AdamW."""

from typing import Any

from jax import Array
from jax.typing import DTypeLike

from gradxform.engine.rule import Gradients, Rule, Slots, Step
from gradxform.interop.transformation import Transformation, transformation
from gradxform.numerics.arguments import (
    Decay,
    NonNegative,
    Positive,
    Scalar,
    ScalarOrSchedule,
    check_annotated,
    or_default,
)
from gradxform.numerics.elementwise import abs_sq, safe_sqrt
from gradxform.optimizers.regularizers import decayed
from gradxform.optimizers.scaling import descend
from gradxform.storage.slot import Slot
from gradxform.trees.masks import MaskLike


class ScaleByAdam(Rule):
    """Divide the mean gradient by the root mean square, both corrected for starting at zero."""

    b1: Decay
    b2: Decay
    eps: NonNegative
    nesterov: bool
    eps_hat: bool = False
    eps_root: Scalar | None = None
    mu_dtype: Any = None
    reach = "element"
    role = "normalizer"
    monotone = True

    @property
    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(dtype=self.mu_dtype), "nu": Slot(nonnegative=True)}

    def prepare(self, count: Array, grads: Gradients) -> tuple[Any, ...]:
        """The bias corrections, and the weights of the mean and the gradient in the numerator."""
        b1, b2, t = self.b1, self.b2, count + 1.0
        of_mu = b1 / (1 - b1 ** (t + 1)) if self.nesterov else 1 / (1 - b1**t)
        of_nu = 1 / (1 - b2**t)
        eps = self.eps * safe_sqrt(of_nu) if self.eps_hat else self.eps
        return of_mu, (1 - b1) / (1 - b1**t), of_nu, eps

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        of_mu, of_grad, of_nu, eps = step.shared
        slots["mu"] = self.b1 * slots["mu"] + (1 - self.b1) * grad
        slots["nu"] = self.b2 * slots["nu"] + (1 - self.b2) * abs_sq(grad)
        m_hat = of_mu * slots["mu"] + of_grad * grad if self.nesterov else of_mu * slots["mu"]
        v_hat = of_nu * slots["nu"]
        return m_hat / (safe_sqrt(v_hat if self.eps_root is None else v_hat + self.eps_root) + eps)


@transformation
def scale_by_adam(
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    nesterov: bool = False,
    eps_hat: bool = False,
    *,
    eps_root: Scalar | None = None,
    mu_dtype: DTypeLike | None = None,
) -> Rule:
    """The direction of `adam`, without the learning rate.

    >>> tx = gx.scale_by_adam()
    >>> round(float(tx.update(-30.0, tx.init(0.0))[0]), 4)
    -1.0
    """
    check_annotated("eps_root", or_default(eps_root, 0.0), NonNegative)
    if eps_root is None or (isinstance(eps_root, int | float) and eps_root == 0):
        check_annotated("eps", eps, Positive)  # or a zero gradient would give 0 / 0
    return ScaleByAdam(b1, b2, eps, nesterov, eps_hat, eps_root, mu_dtype)


@transformation
def adam(
    learning_rate: ScalarOrSchedule = 1e-3,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    nesterov: bool = False,
    eps_hat: bool = False,
    *,
    eps_root: Scalar | None = None,
    mu_dtype: DTypeLike | None = None,
) -> Transformation:
    """Adam (Kingma and Ba, 2015): `p -= lr m̂ / (√v̂ + eps)`.

    `m̂` and `v̂` are running means of `g` and `g²`, divided by `1 - b1ᵗ` and `1 - b2ᵗ`. `nesterov`
    looks ahead as NAdam does. `eps_hat` adds `eps` before the correction of `v`, as Keras does.
    `eps_root` is added under the root, and `mu_dtype` stores `m`, rounded stochastically.

    >>> tx = gx.adam(0.1)
    >>> round(float(tx.update(30.0, tx.init(0.0))[0]), 5)
    -0.1
    """
    direction = scale_by_adam(b1, b2, eps, nesterov, eps_hat, eps_root=eps_root, mu_dtype=mu_dtype)
    return descend(direction, learning_rate)


@transformation
def adamw(
    learning_rate: ScalarOrSchedule = 1e-3,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    nesterov: bool = False,
    eps_hat: bool = False,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskLike | None = None,
    *,
    eps_root: Scalar | None = None,
    mu_dtype: DTypeLike | None = None,
) -> Transformation:
    """AdamW (Loshchilov and Hutter, 2019): `adam`, and `p -= lr weight_decay p` within `mask`.

    >>> tx = gx.adamw(0.5, weight_decay=0.25)
    >>> float(tx.update(0.0, tx.init(8.0), 8.0)[0])
    -1.0
    """
    direction = scale_by_adam(b1, b2, eps, nesterov, eps_hat, eps_root=eps_root, mu_dtype=mu_dtype)
    return descend(decayed(direction, weight_decay, mask), learning_rate)
