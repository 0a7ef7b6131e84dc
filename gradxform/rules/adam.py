"""Adam."""

from typing import Any

from jax import Array

from gradxform.engine.rule import Gradients, Rule, Slot, Slots, Step
from gradxform.numerics.arguments import Decay, NonNegative, Scalar
from gradxform.numerics.elementwise import abs_sq, safe_sqrt


class ScaleByAdam(Rule):
    """Divide the mean gradient by the root mean square, both corrected for starting at zero."""

    b1: Decay
    b2: Decay
    eps: NonNegative
    nesterov: bool
    eps_hat: bool = False
    eps_root: Scalar | None = None
    mu_dtype: Any = None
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
