"""Gradient descent, with or without momentum."""

from typing import Any

from jax import Array
from jax.typing import DTypeLike

from gradxform.engine.rule import Rule, Slots, Step
from gradxform.interop.transformation import Transformation, transformation
from gradxform.numerics.arguments import Decay, ScalarOrSchedule
from gradxform.optimizers.scaling import descend
from gradxform.storage.slot import Slot
from gradxform.wrappers.chain import chain


class ScaleByMomentum(Rule):
    """Follow a decaying sum of gradients, or with `nesterov` look one step further along it."""

    momentum: Decay
    nesterov: bool
    dtype: Any = None
    reach = "element"
    monotone = True

    @property
    def slots(self) -> dict[str, Slot]:
        return {"trace": Slot(dtype=self.dtype)}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        slots["trace"] = self.momentum * slots["trace"] + grad
        return grad + self.momentum * slots["trace"] if self.nesterov else slots["trace"]


@transformation
def scale_by_momentum(
    momentum: ScalarOrSchedule = 0.9,
    nesterov: bool = False,
    *,
    accumulator_dtype: DTypeLike | None = None,
) -> Rule:
    """The direction of `momentum` or `nesterov`, without the learning rate.

    >>> tx = gx.scale_by_momentum(0.5, nesterov=True)
    >>> float(tx.update(2.0, tx.init(0.0))[0])
    3.0
    """
    return ScaleByMomentum(momentum, nesterov, accumulator_dtype)


@transformation
def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
) -> Transformation:
    """Gradient descent: `p -= lr g`.

    With a `momentum`, this is the optimizer `momentum`, or `nesterov` if that flag is set.

    >>> tx = gx.sgd(0.25)
    >>> float(tx.update(2.0, tx.init(0.0))[0])
    -0.5
    """
    if momentum is not None:
        direction = scale_by_momentum(momentum, nesterov, accumulator_dtype=accumulator_dtype)
        return descend(direction, learning_rate)
    return descend(chain(), learning_rate)


@transformation
def momentum(learning_rate: ScalarOrSchedule, momentum: ScalarOrSchedule = 0.9) -> Transformation:
    """The heavy ball (Polyak, 1964): `a = momentum a + g`, `p -= lr a`.

    >>> tx = gx.momentum(1.0, momentum=0.5)
    >>> _, state = tx.update(2.0, tx.init(0.0))
    >>> float(tx.update(2.0, state)[0])
    -3.0
    """
    return sgd(learning_rate, momentum)


@transformation
def nesterov(learning_rate: ScalarOrSchedule, momentum: ScalarOrSchedule = 0.9) -> Transformation:
    """Nesterov's momentum: `a = momentum a + g`, `p -= lr (g + momentum a)`.

    The parameters are the classical method's look-ahead point (Sutskever et al., 2013).

    >>> tx = gx.nesterov(1.0, momentum=0.5)
    >>> float(tx.update(2.0, tx.init(0.0))[0])
    -3.0
    """
    return sgd(learning_rate, momentum, nesterov=True)
