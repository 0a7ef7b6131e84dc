"""The elementwise optimizers' directions, without their learning rates."""

from typing import Any

from gradxform.engine.rule import Rule
from gradxform.engine.transformation import transformation
from gradxform.numerics.arguments import (
    NonNegative,
    Positive,
    Scalar,
    ScalarOrSchedule,
    as_float_dtype,
    check_annotated,
    check_count,
)
from gradxform.rules.adafactor import ScaleByFactoredRms
from gradxform.rules.adam import ScaleByAdam
from gradxform.rules.adaptive import (
    ScaleByAdadelta,
    ScaleByAdagrad,
    ScaleByDeviation,
    ScaleByRms,
    ScaleByRowAdagrad,
)
from gradxform.rules.momentum import ScaleByLion, ScaleByMomentum


@transformation
def scale_by_momentum(
    momentum: ScalarOrSchedule = 0.9, nesterov: bool = False, *, accumulator_dtype: Any = None
) -> Rule:
    """The direction of `momentum` or `nesterov`, without the learning rate.

    >>> tx = gx.scale_by_momentum(0.5, nesterov=True)
    >>> float(tx.update(2.0, tx.init(0.0))[0])
    3.0
    """
    return ScaleByMomentum(momentum, nesterov, as_float_dtype(accumulator_dtype))


@transformation
def scale_by_adagrad(
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-8,
    eps_in_sqrt: bool = False,
    *,
    per_row: bool = False,
) -> Rule:
    """The direction of `adagrad`, without the learning rate.

    >>> tx = gx.scale_by_adagrad(initial_accumulator_value=9.0)
    >>> round(float(tx.update(4.0, tx.init(0.0))[0]), 5)
    0.8
    """
    check_annotated("per_row", per_row, bool)
    rule = ScaleByRowAdagrad if per_row else ScaleByAdagrad
    return rule(initial_accumulator_value, eps, eps_in_sqrt)


@transformation
def scale_by_adadelta(rho: ScalarOrSchedule = 0.9, eps: Scalar = 1e-6) -> Rule:
    """The direction of `adadelta`, without the learning rate.

    >>> tx = gx.scale_by_adadelta()
    >>> round(float(tx.update(1.0, tx.init(0.0))[0]), 5)
    0.00316
    """
    return ScaleByAdadelta(rho, eps)


@transformation
def scale_by_rms(
    decay: ScalarOrSchedule = 0.99,
    eps: Scalar = 1e-8,
    eps_in_sqrt: bool = False,
    centered: bool = False,
    *,
    initial_scale: Scalar | None = None,
    bias_correction: bool = False,
) -> Rule:
    """The direction of `rmsprop`, without momentum or the learning rate.

    >>> tx = gx.scale_by_rms(decay=0.75)
    >>> float(tx.update(3.0, tx.init(0.0))[0])
    2.0
    """
    check_annotated("centered", centered, bool)
    rule = ScaleByDeviation if centered else ScaleByRms
    return rule(decay, eps, eps_in_sqrt, _or(initial_scale, 0.0), bias_correction)


@transformation
def scale_by_adam(
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    nesterov: bool = False,
    eps_hat: bool = False,
    *,
    eps_root: Scalar | None = None,
    mu_dtype: Any = None,
) -> Rule:
    """The direction of `adam`, without the learning rate.

    >>> tx = gx.scale_by_adam()
    >>> round(float(tx.update(-30.0, tx.init(0.0))[0]), 4)
    -1.0
    """
    check_annotated("eps_root", _or(eps_root, 0.0), NonNegative)
    if eps_root is None or (isinstance(eps_root, int | float) and eps_root == 0):
        check_annotated("eps", eps, Positive)  # or a zero gradient would give 0 / 0
    return ScaleByAdam(b1, b2, eps, nesterov, eps_hat, eps_root, as_float_dtype(mu_dtype))


@transformation
def scale_by_lion(
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.99,
    mu_dtype: Any = None,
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
    return ScaleByLion(b1, b2, as_float_dtype(mu_dtype), mode, _or(smooth_beta, 1.0))


@transformation
def scale_by_adafactor(
    min_dim_size_to_factor: int = 128,
    decay_rate: Scalar = 0.8,
    decay_offset: Scalar = 0,
    eps: Scalar = 1e-30,
    factored: bool = True,
) -> Rule:
    """The direction of `adafactor`, before its clipping, scaling, momentum and decay.

    >>> state = gx.scale_by_adafactor().init(jnp.ones((128, 512)))
    >>> state.v_row.shape, state.v_col.shape, state.v
    ((128,), (512,), None)
    """
    check_count("min_dim_size_to_factor", min_dim_size_to_factor, minimum=0)
    return ScaleByFactoredRms(decay_rate, decay_offset, eps, factored, min_dim_size_to_factor)


def _or(value: Scalar | None, default: float) -> Scalar:
    """Some numbers default to `None`. `optax.inject_hyperparams` keeps each numeric argument in its
    state, so a numeric default for a new one would stop saved states from loading.
    """
    return default if value is None else value
