"""The optimizers, each a short sequence of rules.

In the equations `g` is the gradient, `p` the parameter, `lr` the learning rate (a number or a
function of the step), and `t` counts updates from 1.
"""

from collections.abc import Mapping
from typing import Any

from gradxform import transforms as pieces
from gradxform.engine.transformation import Transformation, transformation
from gradxform.numerics.arguments import Rate, Scalar, check_annotated


@transformation
def sgd(learning_rate: Rate, momentum: Scalar | None = None, nesterov: bool = False) -> Any:
    """Gradient descent: `p -= lr g`. Given `momentum`, it is `momentum` or `nesterov`.

    >>> tx = gx.sgd(0.25)
    >>> float(tx.update(2.0, tx.init(0.0))[0])
    -0.5
    """
    if momentum is not None:
        return _descend(pieces.scale_by_momentum(momentum, nesterov), learning_rate)
    if nesterov:
        raise ValueError("`nesterov=True` needs a `momentum`, such as 0.9.")
    return pieces.scale_by_learning_rate(learning_rate)


@transformation
def momentum(learning_rate: Rate, momentum: Scalar = 0.9) -> Any:
    """The heavy ball (Polyak, 1964): `a = momentum a + g`, `p -= lr a`.

    >>> tx = gx.momentum(1.0, momentum=0.5)
    >>> _, state = tx.update(2.0, tx.init(0.0))
    >>> float(tx.update(2.0, state)[0])
    -3.0
    """
    return sgd(learning_rate, momentum)


@transformation
def nesterov(learning_rate: Rate, momentum: Scalar = 0.9) -> Any:
    """Nesterov's momentum: `a = momentum a + g`, `p -= lr (g + momentum a)`.

    The parameters are the classical method's look-ahead point (Sutskever et al., 2013).

    >>> tx = gx.nesterov(1.0, momentum=0.5)
    >>> float(tx.update(2.0, tx.init(0.0))[0])
    -3.0
    """
    return sgd(learning_rate, momentum, nesterov=True)


@transformation
def adagrad(
    learning_rate: Rate = 0.01,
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
    return _descend(direction, learning_rate)


@transformation
def adadelta(learning_rate: Rate = 1.0, rho: Scalar = 0.9, eps: Scalar = 1e-6) -> Any:
    """AdaDelta (Zeiler, 2012): `d = g √(H + eps) / √(G + eps)`, `p -= lr d`.

    `G` is a running mean of `g²` and `H` one of the earlier `d²`, both with decay `rho`.

    >>> tx = gx.adadelta()
    >>> round(float(tx.update(1.0, tx.init(0.0))[0]), 5)
    -0.00316
    """
    return _descend(pieces.scale_by_adadelta(rho, eps), learning_rate)


@transformation
def rmsprop(
    learning_rate: Rate = 0.01,
    decay: Scalar = 0.99,
    eps: Scalar = 1e-8,
    eps_in_sqrt: bool = False,
    centered: bool = False,
    momentum: Scalar | None = None,
) -> Any:
    """RMSProp (Hinton, 2012): `h = decay h + (1 - decay) g²`, `p -= lr g / (√h + eps)`.

    `centered` divides by the running standard deviation instead. `momentum` acts before `lr`.

    >>> tx = gx.rmsprop(0.5, decay=0.75)
    >>> float(tx.update(3.0, tx.init(0.0))[0])
    -1.0
    """
    direction = pieces.scale_by_rms(decay, eps, eps_in_sqrt, centered)
    return pieces.chain(direction, sgd(learning_rate, momentum))


@transformation
def adam(
    learning_rate: Rate = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    nesterov: bool = False,
    eps_hat: bool = False,
) -> Any:
    """Adam (Kingma and Ba, 2015): `p -= lr m̂ / (√v̂ + eps)`.

    `m̂` and `v̂` are running means of `g` and `g²`, divided by `1 - b1ᵗ` and `1 - b2ᵗ`. `nesterov`
    looks ahead as NAdam does. `eps_hat` adds `eps` before the correction of `v`, as Keras does.

    >>> tx = gx.adam(0.1)
    >>> round(float(tx.update(30.0, tx.init(0.0))[0]), 5)
    -0.1
    """
    return _descend(pieces.scale_by_adam(b1, b2, eps, nesterov, eps_hat), learning_rate)


@transformation
def adamw(
    learning_rate: Rate = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    nesterov: bool = False,
    eps_hat: bool = False,
    weight_decay: Rate = 1e-4,
    mask: Any = None,
) -> Any:
    """AdamW (Loshchilov and Hutter, 2019): `adam`, and `p -= lr weight_decay p` within `mask`.

    >>> tx = gx.adamw(0.5, weight_decay=0.25)
    >>> float(tx.update(0.0, tx.init(8.0), 8.0)[0])
    -1.0
    """
    direction = pieces.scale_by_adam(b1, b2, eps, nesterov, eps_hat)
    return _descend(_decayed(direction, weight_decay, mask), learning_rate)


@transformation
def lion(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    weight_decay: Rate = 1e-3,
    mask: Any = None,
) -> Any:
    """Lion (Chen et al., 2023): `p -= lr (sign(b1 m + (1 - b1) g) + weight_decay p)`.

    Then `m = b2 m + (1 - b2) g`. `mask` selects the leaves that decay.

    >>> tx = gx.lion(0.5)
    >>> float(tx.update(30.0, tx.init(0.0), 0.0)[0])
    -0.5
    """
    return _descend(_decayed(pieces.scale_by_lion(b1, b2), weight_decay, mask), learning_rate)


@transformation
def muon(
    learning_rate: Rate,
    beta: Scalar = 0.95,
    weight_decay: Rate = 0.0,
    mask: Any = None,
    matrices: Any = None,
    axes: Mapping[Any, Any] | None = None,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
) -> Any:
    """Muon (Jordan et al., 2024) for hidden matrices and AdamW for the rest, at one learning rate.

    An m by n matrix moves along its orthogonalized Nesterov momentum times `0.2 √max(m, n)`.
    `matrices` is a pattern that replaces the default choice: 2-D leaves whose path names no
    embedding, head, bias or scale. `axes={pattern: (inputs, outputs)}` adds leaves of any rank;
    axes that it does not name stack separate matrices. `muon_matrices` shows the choice. `mask`
    selects the leaves that decay, and `b1`, `b2` and `eps` are AdamW's.

    >>> tx = gx.muon(1e-3, axes={"conv": ((0, 1, 2), 3)})
    >>> tx.init({"conv": jnp.ones((3, 3, 8, 16)), "bias": jnp.ones(16)}).trace["conv"].shape
    (3, 3, 8, 16)
    """
    direction = pieces.scale_by_muon(beta, matrices, axes, b1, b2, eps)
    return _descend(_decayed(direction, weight_decay, mask), learning_rate)


def _descend(direction: Transformation, learning_rate: Rate) -> Transformation:
    return pieces.chain(direction, pieces.scale_by_learning_rate(learning_rate))


def _decayed(direction: Transformation, weight_decay: Rate, mask: Any) -> Transformation:
    check_annotated("weight_decay", weight_decay, Rate)
    return pieces.chain(direction, pieces.weight_decay(weight_decay, mask))
