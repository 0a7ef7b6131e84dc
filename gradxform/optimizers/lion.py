"""Lion."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradxform.engine.rule import Rule, Slots, Step
from gradxform.interop.transformation import Transformation, transformation
from gradxform.numerics.arguments import (
    Decay,
    Positive,
    Scalar,
    ScalarOrSchedule,
    or_default,
)
from gradxform.optimizers.regularizers import decayed
from gradxform.optimizers.scaling import descend
from gradxform.storage.slot import Slot
from gradxform.trees.masks import MaskLike


class ScaleByLion(Rule):
    """Follow the sign of a blend of the gradient and its previous mean, or a softened sign."""

    b1: Decay
    b2: Decay
    mu_dtype: Any
    mode: str
    smooth_beta: Positive
    reach = "element"
    monotone = True
    role = "normalizer"

    @property
    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(dtype=self.mu_dtype)}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        blend = self.b1 * slots["mu"] + (1 - self.b1) * grad
        slots["mu"] = self.b2 * slots["mu"] + (1 - self.b2) * grad
        if self.mode == "smooth":
            return jnp.tanh(self.smooth_beta * blend)
        return jnp.sign(blend) if self.mode == "hard" else blend / jnp.maximum(jnp.abs(blend), 1)


@transformation
def scale_by_lion(
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.99,
    mu_dtype: DTypeLike | None = None,
    *,
    mode: str = "hard",
    smooth_beta: Scalar | None = None,
) -> Rule:
    """The direction of `lion`, without weight decay or the learning rate.

    In place of the sign of `x`, the `mode` "smooth" takes `tanh(smooth_beta x)`, by default with a
    factor of 1, and "refined" clips `x` to [-1, 1].

    >>> tx = gx.scale_by_lion()
    >>> float(tx.update(-30.0, tx.init(0.0))[0])
    -1.0
    """
    if mode not in ("hard", "smooth", "refined"):
        raise ValueError(f"`mode` must be 'hard', 'smooth' or 'refined', but is {mode!r}.")
    return ScaleByLion(b1, b2, mu_dtype, mode, or_default(smooth_beta, 1.0))


@transformation
def lion(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.99,
    weight_decay: ScalarOrSchedule = 1e-3,
    mask: MaskLike | None = None,
    *,
    mu_dtype: DTypeLike | None = None,
) -> Transformation:
    """Lion (Chen et al., 2023): `p -= lr (sign(b1 m + (1 - b1) g) + weight_decay p)`.

    Then `m = b2 m + (1 - b2) g`. `mask` selects the leaves that decay.

    >>> tx = gx.lion(0.5)
    >>> float(tx.update(30.0, tx.init(0.0), 0.0)[0])
    -0.5
    """
    direction = scale_by_lion(b1, b2, mu_dtype)
    return descend(decayed(direction, weight_decay, mask), learning_rate)
