"""Adam."""

from typing import Any

from jax import Array

from gradxform.engine.rule import Gradients, Rule, Slot, Slots, Step
from gradxform.numerics.arguments import Decay, Positive
from gradxform.numerics.elementwise import abs_sq, safe_sqrt


class ScaleByAdam(Rule):
    """Divide the mean gradient by the root mean square, both corrected for starting at zero."""

    b1: Decay
    b2: Decay
    eps: Positive
    nesterov: bool
    eps_hat: bool
    slots = {"mu": Slot(), "nu": Slot(nonnegative=True)}

    def prepare(self, count: Array, grads: Gradients) -> tuple[Any, ...]:
        """Fold the bias corrections into three scalars, which leaves one division per element."""
        t = count + 1.0
        root = safe_sqrt(1 - self.b2**t)
        of_grad = root * (1 - self.b1) / (1 - self.b1**t)
        of_mu = (
            root * self.b1 / (1 - self.b1 ** (t + 1)) if self.nesterov else root / (1 - self.b1**t)
        )
        return of_mu, of_grad, self.eps if self.eps_hat else self.eps * root

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        of_mu, of_grad, eps = step.shared
        slots["mu"] = self.b1 * slots["mu"] + (1 - self.b1) * grad
        slots["nu"] = self.b2 * slots["nu"] + (1 - self.b2) * abs_sq(grad)
        mean = of_mu * slots["mu"] + of_grad * grad if self.nesterov else of_mu * slots["mu"]
        return mean / (safe_sqrt(slots["nu"]) + eps)
