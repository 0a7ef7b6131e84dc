"""AdaDelta."""

from typing import Any

from jax import Array
from jax.lax import rsqrt

from gradxform.engine.rule import Rule, Slots, Step
from gradxform.interop.transformation import Transformation, transformation
from gradxform.numerics.arguments import Decay, Positive, Scalar, ScalarOrSchedule
from gradxform.numerics.elementwise import abs_sq, safe_sqrt
from gradxform.optimizers.regularizers import decayed
from gradxform.optimizers.scaling import scale_by_learning_rate
from gradxform.storage.slot import Slot
from gradxform.trees.masks import MaskLike
from gradxform.wrappers.chain import chain


class ScaleByAdadelta(Rule):
    """Multiply by the size of recent steps, `√(e_x + eps)`, over that of recent gradients."""

    rho: Decay
    eps: Positive
    reach = "element"
    slots = {"e_g": Slot(nonnegative=True), "e_x": Slot(nonnegative=True)}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        rho, eps, e_x = self.rho, self.eps, slots["e_x"]
        slots["e_g"] = rho * slots["e_g"] + (1 - rho) * abs_sq(grad)
        slots["e_x"] = rho * e_x + (1 - rho) * (e_x + eps) * (abs_sq(grad) / (slots["e_g"] + eps))
        return grad * safe_sqrt(e_x + eps) * rsqrt(slots["e_g"] + eps)


@transformation
def scale_by_adadelta(rho: ScalarOrSchedule = 0.9, eps: Scalar = 1e-6) -> Rule:
    """The direction of `adadelta`, without the learning rate.

    >>> tx = gx.scale_by_adadelta()
    >>> round(float(tx.update(1.0, tx.init(0.0))[0]), 5)
    0.00316
    """
    return ScaleByAdadelta(rho, eps)


@transformation
def adadelta(
    learning_rate: ScalarOrSchedule | None = 1.0,
    rho: ScalarOrSchedule = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: ScalarOrSchedule | None = None,
    weight_decay_mask: MaskLike | None = None,
) -> Transformation:
    """AdaDelta (Zeiler, 2012): `d = g √(H + eps) / √(G + eps)`, `p -= lr d`.

    `G` is a running mean of `g²` and `H` one of the earlier `d²`, both with decay `rho`.
    `weight_decay` adds `weight_decay p` to `g` first, within `weight_decay_mask`.

    >>> tx = gx.adadelta()
    >>> round(float(tx.update(1.0, tx.init(0.0))[0]), 5)
    -0.00316
    """
    penalty = chain()
    if weight_decay is not None:
        penalty = decayed(penalty, weight_decay, weight_decay_mask)
    direction = scale_by_adadelta(rho, eps)
    return chain(penalty, direction, scale_by_learning_rate(learning_rate))
