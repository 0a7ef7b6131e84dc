"""The optimizers, each a short sequence of rules.

In the equations `g` is the gradient, `p` the parameter, `lr` the learning rate (a number or a
function of the step), and `t` counts updates from 1.
"""

from typing import Any

from gradxform import transforms as pieces
from gradxform.engine.transformation import Transformation, transformation
from gradxform.numerics.arguments import Rate, Scalar, ScalarOrSchedule, check_annotated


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
        direction = pieces.scale_by_momentum(
            momentum, nesterov, accumulator_dtype=accumulator_dtype
        )
        return descend(direction, learning_rate)
    if nesterov:
        raise ValueError("`nesterov=True` needs a `momentum`, such as 0.9.")
    return descend(pieces.chain(), learning_rate)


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
) -> Any:
    """AdaGrad (Duchi et al., 2011): `h += g²`, `p -= lr g / (√h + eps)`.

    >>> tx = gx.adagrad(0.5)
    >>> float(tx.update(8.0, tx.init(0.0))[0])
    -0.5
    """
    direction = pieces.scale_by_adagrad(initial_accumulator_value, eps, eps_in_sqrt)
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
    penalty = pieces.chain()
    if weight_decay is not None:
        penalty = decayed(penalty, weight_decay, weight_decay_mask)
    direction = pieces.scale_by_adadelta(rho, eps)
    return pieces.chain(penalty, direction, pieces.scale_by_learning_rate(learning_rate))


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
    direction = pieces.scale_by_rms(
        decay,
        eps,
        eps_in_sqrt,
        centered,
        initial_scale=initial_scale,
        bias_correction=bias_correction,
    )
    return pieces.chain(direction, sgd(learning_rate, momentum, nesterov))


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
    direction = pieces.scale_by_adam(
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
    direction = pieces.scale_by_adam(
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
    direction = pieces.scale_by_lion(b1, b2, mu_dtype)
    return descend(decayed(direction, weight_decay, mask), learning_rate)


def descend(direction: Transformation, learning_rate: ScalarOrSchedule) -> Transformation:
    """A direction, then the learning rate."""
    check_annotated("learning_rate", learning_rate, Rate)
    return pieces.chain(direction, pieces.scale_by_learning_rate(learning_rate))


def decayed(direction: Transformation, weight_decay: ScalarOrSchedule, mask: Any) -> Transformation:
    """A direction, then decoupled weight decay."""
    check_annotated("weight_decay", weight_decay, Rate)
    return pieces.chain(direction, pieces.weight_decay(weight_decay, mask))
