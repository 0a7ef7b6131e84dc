"""Adafactor, and the rules that it is made of."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradxform.engine.rule import Gradients, Leaf, Rule, Slots, Step
from gradxform.interop.transformation import Transformation, transformation
from gradxform.numerics.arguments import (
    Decay,
    Finite,
    Limit,
    Positive,
    Rate,
    Scalar,
    ScalarOrSchedule,
    check_annotated,
    check_count,
)
from gradxform.numerics.elementwise import abs_sq, safe_sqrt, saturate
from gradxform.numerics.sharding import require_whole
from gradxform.numerics.xla import summable
from gradxform.optimizers.sgd import sgd
from gradxform.storage.slot import Slot
from gradxform.trees.masks import MaskLike
from gradxform.wrappers.chain import chain


class ScaleByFactoredRms(Rule):
    """Divide by the root of `v`, which for a large matrix is `v_row v_colᵀ / mean(v_row)`."""

    decay_rate: Positive
    decay_offset: Finite
    eps: Positive
    factored: bool
    min_dim_size_to_factor: int
    per_layer: bool
    averaged: tuple[tuple[str, int], ...] = ()  # for one leaf, the axis that each factor averages
    slots = {
        "v_row": Slot(nonnegative=True, axes=(), compress=False),
        "v_col": Slot(nonnegative=True, axes=(), compress=False),
        "v": Slot(nonnegative=True),
    }
    role = "normalizer"

    def specialize(self, leaf: Leaf) -> Self:
        """A leaf is factored along its longest axis and the next, if both are long enough."""
        axes = sorted(range(len(leaf.shape)), key=leaf.shape.__getitem__)
        axes = [axis for axis in axes if not (self.per_layer and axis in leaf.layers)]
        if not self.factored or len(axes) < 2 or leaf.shape[axes[-2]] < self.min_dim_size_to_factor:
            return self.replace(reach="element")
        return self.replace(reach="matrix", averaged=(("v_row", axes[-1]), ("v_col", axes[-2])))

    def slots_for(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        slots = {
            name: self.slots[name].replace(axes=tuple(a for a in range(len(shape)) if a != axis))
            for name, axis in self.averaged
        }
        return slots or {"v": self.slots["v"]}

    def prepare(self, count: Array, grads: Gradients) -> Array:
        return 1 - jnp.maximum(count + 1.0 - self.decay_offset, 1) ** -self.decay_rate

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        require_whole(grad, "Adafactor")
        decay, axes = step.shared, dict(self.averaged)
        if not axes:
            slots["v"] = decay * slots["v"] + (1 - decay) * (abs_sq(grad) + self.eps)
            return grad / safe_sqrt(slots["v"])
        squares = abs_sq(summable(grad))
        for name, axis in axes.items():
            slots[name] = decay * slots[name] + (1 - decay) * (squares.mean(axis) + self.eps)
        rows, columns = (jnp.expand_dims(slots[name], axis) for name, axis in axes.items())
        mean = jnp.sum(rows / rows.shape[axes["v_col"]], axes["v_col"], keepdims=True)
        mean = saturate(mean, mean.dtype)  # saturated rows may add up to infinity by rounding
        return grad * (safe_sqrt(mean) / safe_sqrt(rows)) * (1 / safe_sqrt(columns))


class ClipByRms(Rule):
    """Shrink each leaf to a root mean square of at most `clipping_threshold`."""

    clipping_threshold: Limit
    per_layer: bool
    rms_of = "grad"
    reach = "element"

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return grad / jnp.maximum(1, step.rms / self.clipping_threshold)


class ScaleByParameterRms(Rule):
    """Make the step relative to the size of its leaf, or to 0.001 for a smaller one."""

    per_layer: bool
    rms_of = "param"
    reach = "element"
    needs_params = True

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return grad * jnp.maximum(step.rms, 1e-3)


class SmoothSteps(Rule):
    """Follow a running mean of the steps."""

    momentum: Decay
    dtype: Any
    reach = "element"
    monotone = True

    @property
    def slots(self) -> dict[str, Slot]:
        return {"ema": Slot(dtype=self.dtype)}

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        slots["ema"] = self.momentum * slots["ema"] + (1 - self.momentum) * grad
        return slots["ema"]


class Shrink(Rule):
    """Take a share of each weight away, whatever the learning rate."""

    weight_decay_rate: Rate
    reach = "element"
    needs_params = True

    def update(self, grad: Array, slots: Slots, param: Any, step: Step) -> Array:
        return grad - self.weight_decay_rate * param


@transformation
def scale_by_adafactor(
    min_dim_size_to_factor: int = 128,
    decay_rate: Scalar = 0.8,
    decay_offset: Scalar = 0,
    eps: Scalar = 1e-30,
    factored: bool = True,
    *,
    per_layer: bool = False,
) -> Rule:
    """The direction of `adafactor`, before its clipping, scaling, momentum and decay.

    >>> state = gx.scale_by_adafactor().init(jnp.ones((128, 512)))
    >>> state.v_row.shape, state.v_col.shape, state.v
    ((128,), (512,), None)
    """
    check_count("min_dim_size_to_factor", min_dim_size_to_factor, minimum=0)
    return ScaleByFactoredRms(
        decay_rate, decay_offset, eps, factored, min_dim_size_to_factor, per_layer
    )


@transformation
def adafactor(
    learning_rate: ScalarOrSchedule | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Scalar = 0.8,
    decay_offset: Scalar = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Scalar | None = 1.0,
    momentum: ScalarOrSchedule | None = None,
    dtype_momentum: DTypeLike = jnp.float32,
    weight_decay_rate: ScalarOrSchedule | None = None,
    eps: Scalar = 1e-30,
    factored: bool = True,
    weight_decay_mask: MaskLike | None = None,
    *,
    per_layer: bool = False,
) -> Transformation:
    """Adafactor (Shazeer and Stern, 2018): RMSProp with a mean square for each row and column.

    The mean's decay is `1 - t^-decay_rate`, with `t` counted from `decay_offset`. The direction is
    clipped to a root mean square of `clipping_threshold`, and multiplied by `lr` (1 if there is
    none) and by the leaf's own root mean square. `momentum` averages the steps, and then
    `p -= weight_decay_rate p`. The arguments and the numbers are optax's.

    With `per_layer`, each of a stack of scanned layers is treated as a leaf of its own. The numbers
    are then those of the unrolled model, and `fused_step` needs only one backward pass.

    >>> tx = gx.adafactor(0.125)
    >>> round(float(tx.update(30.0, tx.init(4.0), 4.0)[0]), 5)
    -0.5
    """
    check_annotated("multiply_by_parameter_scale", multiply_by_parameter_scale, bool)
    steps: list[Any] = [
        scale_by_adafactor(
            min_dim_size_to_factor, decay_rate, decay_offset, eps, factored, per_layer=per_layer
        )
    ]
    if clipping_threshold is not None:
        steps.append(ClipByRms(clipping_threshold, per_layer))
    steps.append(sgd(1.0 if learning_rate is None else learning_rate))
    if multiply_by_parameter_scale:
        steps.append(ScaleByParameterRms(per_layer))
    if momentum is not None:
        steps.append(SmoothSteps(momentum, dtype_momentum))
    if weight_decay_rate is not None:
        steps.append(Shrink(weight_decay_rate, mask=weight_decay_mask))
    return chain(*steps)
