"""The optimizers, each a short sequence of rules.

In the equations `g` is the gradient, `p` the parameter, `lr` the learning rate (a number or a
function of the step), and `t` counts updates from 1.
"""

from typing import Any

import jax.numpy as jnp

from gradxform import directions, transforms
from gradxform.engine.transformation import Transformation, transformation
from gradxform.numerics.arguments import (
    Rate,
    Scalar,
    ScalarOrSchedule,
    as_float_dtype,
    check_annotated,
)
from gradxform.rules.adafactor import ClipByRms, ScaleByParameterRms, Shrink, SmoothSteps


@transformation
def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> Any:
    """Gradient descent: `p -= lr g`. Given `momentum`, it is `momentum` or `nesterov`.

    >>> tx = gx.sgd(0.25)
    >>> float(tx.update(2.0, tx.init(0.0))[0])
    -0.5
    """
    if momentum is not None:
        direction = directions.scale_by_momentum(
            momentum, nesterov, accumulator_dtype=accumulator_dtype
        )
        return descend(direction, learning_rate)
    return descend(transforms.chain(), learning_rate)


@transformation
def momentum(learning_rate: ScalarOrSchedule, momentum: ScalarOrSchedule = 0.9) -> Any:
    """The heavy ball (Polyak, 1964): `a = momentum a + g`, `p -= lr a`.

    >>> tx = gx.momentum(1.0, momentum=0.5)
    >>> _, state = tx.update(2.0, tx.init(0.0))
    >>> float(tx.update(2.0, state)[0])
    -3.0
    """
    return sgd(learning_rate, momentum)


@transformation
def nesterov(learning_rate: ScalarOrSchedule, momentum: ScalarOrSchedule = 0.9) -> Any:
    """Nesterov's momentum: `a = momentum a + g`, `p -= lr (g + momentum a)`.

    The parameters are the classical method's look-ahead point (Sutskever et al., 2013).

    >>> tx = gx.nesterov(1.0, momentum=0.5)
    >>> float(tx.update(2.0, tx.init(0.0))[0])
    -3.0
    """
    return sgd(learning_rate, momentum, nesterov=True)


@transformation
def adagrad(
    learning_rate: ScalarOrSchedule = 0.01,
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-8,
    eps_in_sqrt: bool = False,
    *,
    per_row: bool = False,
) -> Any:
    """AdaGrad (Duchi et al., 2011): `h += g²`, `p -= lr g / (√h + eps)`.

    With `per_row`, `h` is one number for each index of a leaf's first axis, and adds the mean `g²`.

    >>> tx = gx.adagrad(0.5)
    >>> float(tx.update(8.0, tx.init(0.0))[0])
    -0.5
    """
    direction = directions.scale_by_adagrad(
        initial_accumulator_value, eps, eps_in_sqrt, per_row=per_row
    )
    return descend(direction, learning_rate)


@transformation
def adadelta(
    learning_rate: ScalarOrSchedule | None = 1.0,
    rho: ScalarOrSchedule = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: ScalarOrSchedule | None = None,
    weight_decay_mask: Any = None,
) -> Any:
    """AdaDelta (Zeiler, 2012): `d = g √(H + eps) / √(G + eps)`, `p -= lr d`.

    `G` is a running mean of `g²` and `H` one of the earlier `d²`, both with decay `rho`.
    `weight_decay` adds `weight_decay p` to `g` first, within `weight_decay_mask`.

    >>> tx = gx.adadelta()
    >>> round(float(tx.update(1.0, tx.init(0.0))[0]), 5)
    -0.00316
    """
    penalty = transforms.chain()
    if weight_decay is not None:
        penalty = decayed(penalty, weight_decay, weight_decay_mask)
    direction = directions.scale_by_adadelta(rho, eps)
    return transforms.chain(penalty, direction, transforms.scale_by_learning_rate(learning_rate))


@transformation
def rmsprop(
    learning_rate: ScalarOrSchedule = 0.01,
    decay: ScalarOrSchedule = 0.99,
    eps: Scalar = 1e-8,
    eps_in_sqrt: bool = False,
    centered: bool = False,
    momentum: ScalarOrSchedule | None = None,
    *,
    nesterov: bool = False,
    initial_scale: Scalar | None = None,
    bias_correction: bool = False,
) -> Any:
    """RMSProp (Hinton, 2012): `h = decay h + (1 - decay) g²`, `p -= lr g / (√h + eps)`.

    `centered` divides by the running standard deviation instead. `momentum` acts before `lr`.
    `h` starts at `initial_scale`, by default 0, and `bias_correction` divides it by `1 - decayᵗ`.

    >>> tx = gx.rmsprop(0.5, decay=0.75)
    >>> float(tx.update(3.0, tx.init(0.0))[0])
    -1.0
    """
    direction = directions.scale_by_rms(
        decay,
        eps,
        eps_in_sqrt,
        centered,
        initial_scale=initial_scale,
        bias_correction=bias_correction,
    )
    return transforms.chain(direction, sgd(learning_rate, momentum, nesterov))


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
    mu_dtype: Any = None,
) -> Any:
    """Adam (Kingma and Ba, 2015): `p -= lr m̂ / (√v̂ + eps)`.

    `m̂` and `v̂` are running means of `g` and `g²`, divided by `1 - b1ᵗ` and `1 - b2ᵗ`. `nesterov`
    looks ahead as NAdam does. `eps_hat` adds `eps` before the correction of `v`, as Keras does.
    `eps_root` is added under the root, and `mu_dtype` stores `m`, rounded stochastically.

    >>> tx = gx.adam(0.1)
    >>> round(float(tx.update(30.0, tx.init(0.0))[0]), 5)
    -0.1
    """
    direction = directions.scale_by_adam(
        b1, b2, eps, nesterov, eps_hat, eps_root=eps_root, mu_dtype=mu_dtype
    )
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
    mask: Any = None,
    *,
    eps_root: Scalar | None = None,
    mu_dtype: Any = None,
) -> Any:
    """AdamW (Loshchilov and Hutter, 2019): `adam`, and `p -= lr weight_decay p` within `mask`.

    >>> tx = gx.adamw(0.5, weight_decay=0.25)
    >>> float(tx.update(0.0, tx.init(8.0), 8.0)[0])
    -1.0
    """
    direction = directions.scale_by_adam(
        b1, b2, eps, nesterov, eps_hat, eps_root=eps_root, mu_dtype=mu_dtype
    )
    return descend(decayed(direction, weight_decay, mask), learning_rate)


@transformation
def lion(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.99,
    weight_decay: ScalarOrSchedule = 1e-3,
    mask: Any = None,
    *,
    mu_dtype: Any = None,
) -> Any:
    """Lion (Chen et al., 2023): `p -= lr (sign(b1 m + (1 - b1) g) + weight_decay p)`.

    Then `m = b2 m + (1 - b2) g`. `mask` selects the leaves that decay.

    >>> tx = gx.lion(0.5)
    >>> float(tx.update(30.0, tx.init(0.0), 0.0)[0])
    -0.5
    """
    direction = directions.scale_by_lion(b1, b2, mu_dtype)
    return descend(decayed(direction, weight_decay, mask), learning_rate)


@transformation
def adafactor(
    learning_rate: ScalarOrSchedule | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Scalar = 0.8,
    decay_offset: Scalar = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Scalar | None = 1.0,
    momentum: ScalarOrSchedule | None = None,
    dtype_momentum: Any = jnp.float32,
    weight_decay_rate: ScalarOrSchedule | None = None,
    eps: Scalar = 1e-30,
    factored: bool = True,
    weight_decay_mask: Any = None,
) -> Any:
    """Adafactor (Shazeer and Stern, 2018): RMSProp with a mean square for each row and column.

    The mean's decay is `1 - t^-decay_rate`, with `t` counted from `decay_offset`. The direction is
    clipped to a root mean square of `clipping_threshold`, and multiplied by `lr` (1 if there is
    none) and by the leaf's own root mean square. `momentum` averages the steps, and then
    `p -= weight_decay_rate p`. The arguments and the numbers are optax's.

    >>> tx = gx.adafactor(0.125)
    >>> round(float(tx.update(30.0, tx.init(4.0), 4.0)[0]), 5)
    -0.5
    """
    check_annotated("multiply_by_parameter_scale", multiply_by_parameter_scale, bool)
    steps: list[Any] = [
        directions.scale_by_adafactor(
            min_dim_size_to_factor, decay_rate, decay_offset, eps, factored
        )
    ]
    if clipping_threshold is not None:
        steps.append(ClipByRms(clipping_threshold))
    steps.append(sgd(1.0 if learning_rate is None else learning_rate))
    if multiply_by_parameter_scale:
        steps.append(ScaleByParameterRms())
    if momentum is not None:
        steps.append(SmoothSteps(momentum, as_float_dtype(dtype_momentum)))
    if weight_decay_rate is not None:
        steps.append(Shrink(weight_decay_rate, mask=weight_decay_mask))
    return transforms.chain(*steps)


def descend(direction: Transformation, learning_rate: ScalarOrSchedule) -> Transformation:
    """A direction, then the learning rate."""
    check_annotated("learning_rate", learning_rate, Rate)
    return transforms.chain(direction, transforms.scale_by_learning_rate(learning_rate))


def decayed(direction: Transformation, weight_decay: ScalarOrSchedule, mask: Any) -> Transformation:
    """A direction, then decoupled weight decay."""
    check_annotated("weight_decay", weight_decay, Rate)
    return transforms.chain(direction, transforms.weight_decay(weight_decay, mask))
