"""`chain`, and the transforms that scale, regularize or record what passes along one."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.engine.chain import join
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.rule import Rule
from gradxform.engine.stage import Stage, find, walk
from gradxform.engine.transformation import as_stage, transformation
from gradxform.numerics.arguments import Scalar, ScalarOrSchedule, check_annotated, check_number
from gradxform.rules.learning_rate import Scale, ScaleByLearningRate, ScaleLayers
from gradxform.rules.regularizers import (
    BUILT_IN_METRICS,
    ClipByGlobalNorm,
    GradientNoise,
    L1Penalty,
    RecordNorm,
    WeightDecay,
)
from gradxform.trees.masks import FirstMatch, Partition


@transformation
def chain(*txs: Any) -> Stage:
    """Apply gradxform transforms, optax transforms and rules in order.

    Neighbouring gradxform transforms become one sequence with one state.

    >>> tx = gx.chain(gx.clip_by_global_norm(1.0), gx.sgd(0.5), optax.scale(0.5))
    >>> float(tx.update(8.0, tx.init(0.0))[0])
    -0.25
    """
    stage = join(map(as_stage, txs))
    pipelines = [part.stage for part in walk(stage, None) if isinstance(part.stage, Pipeline)]
    names = [rule.name for rule in find(pipelines, RecordNorm)]
    if len(set(names)) < len(names):
        raise ValueError(f"This chain records the norms {names}. Give each its own `name`.")
    return stage


@transformation
def scale_by_learning_rate(
    learning_rate: ScalarOrSchedule | None = None, *, flip_sign: bool = True
) -> Any:
    """Multiply by `-learning_rate`, a number or a function of the step counted from 0.

    With `flip_sign=False` it keeps the sign, and with no rate it does nothing.

    >>> tx = gx.scale_by_learning_rate(optax.linear_schedule(0.5, 0.0, 100))
    >>> float(tx.update(2.0, tx.init(0.0))[0])
    -1.0
    """
    check_annotated("flip_sign", flip_sign, bool)
    if learning_rate is None:
        return chain()
    return (ScaleByLearningRate if flip_sign else Scale)(learning_rate)


@transformation
def scale_by_path(factors: Mapping[Any, Any]) -> Any:
    """Multiply each leaf by the factor of the first pattern that matches it, if any does.

    A factor is a number, a schedule, or a vector that runs along the leaf's first axis, for scanned
    layers. For layer-wise learning rates, put this after the optimizer.

    >>> tx = gx.chain(gx.sgd(1.0), gx.scale_by_path({"layers": [0.25, 0.5]}))
    >>> ones = {"head": 1.0, "layers": jnp.ones(2)}
    >>> jax.tree.map(lambda x: x.tolist(), tx.update(ones, tx.init(ones))[0])
    {'head': -1.0, 'layers': [-0.25, -0.5]}
    """
    partition, rules = Partition.of(factors), []
    for index, factor in enumerate(factors.values()):
        mask = FirstMatch(partition, index)
        is_vector = isinstance(factor, list | tuple) or getattr(factor, "ndim", 0) > 0
        if is_vector and not isinstance(factor, jax.core.Tracer):
            for each in factor:
                check_number("factor", each, "[0, inf)")
        rules.append(
            ScaleLayers(jnp.asarray(factor), mask=mask) if is_vector else Scale(factor, mask=mask)
        )
    return chain(*rules)


@transformation
def weight_decay(rate: ScalarOrSchedule, mask: Any = None) -> Rule:
    """Add `rate * param` on the leaves that `mask` selects, by default all.

    Before an optimizer this is the L2 penalty. Just before `scale_by_learning_rate` it is AdamW's
    decoupled decay. `mask` is a pattern, a tree of booleans or a function that returns one.

    >>> tx = gx.weight_decay(0.5, mask="kernel")
    >>> params, zeros = {"bias": 2.0, "kernel": 2.0}, {"bias": 0.0, "kernel": 0.0}
    >>> jax.tree.map(float, tx.update(zeros, tx.init(params), params)[0])
    {'bias': 0.0, 'kernel': 1.0}
    """
    return WeightDecay(rate, mask=mask)


@transformation
def l1_penalty(rate: ScalarOrSchedule, mask: Any = None) -> Rule:
    """Add `rate * sign(param)` on the leaves that `mask` selects, by default all.

    >>> tx = gx.l1_penalty(0.5)
    >>> float(tx.update(0.0, tx.init(-3.0), -3.0)[0])
    -0.5
    """
    return L1Penalty(rate, mask=mask)


@transformation
def gradient_noise(eta: Scalar, gamma: Scalar = 0.55, *, key: int | jax.Array) -> Rule:
    """Add Gaussian noise of variance `eta / t**gamma` at update `t` (Neelakantan et al., 2015).

    The noise depends only on `key`, the step and the leaf's path, so it needs no state.

    >>> tx, zeros = gx.gradient_noise(4.0, key=0), jnp.zeros(10_000)
    >>> round(float(tx.update(zeros, tx.init(zeros))[0].std()), 1)
    2.0
    """
    return GradientNoise(eta, gamma, key)


@transformation
def clip_by_global_norm(max_norm: Scalar) -> Rule:
    """Shrink all gradients by one factor, so that their joint norm is at most `max_norm`.

    >>> tx, grad = gx.clip_by_global_norm(5.0), jnp.array([3e19, 4e19])
    >>> tx.update(grad, tx.init(grad))[0].round(4)
    Array([3., 4.], dtype=float32)
    """
    return ClipByGlobalNorm(max_norm)


@transformation
def record_norm(name: str = "grad_norm") -> Rule:
    """Change nothing, and give `metrics` the global norm of what passes, under `name`.

    Just before a clip, it shares the clip's pass over the gradients.

    >>> tx = gx.chain(gx.record_norm(), gx.sgd(0.5), gx.record_norm("update_norm"))
    >>> report = gx.metrics(tx.update([3.0, 4.0], tx.init([0.0, 0.0]))[1])
    >>> float(report["grad_norm"]), float(report["update_norm"])
    (5.0, 2.5)
    """
    if not isinstance(name, str) or name in BUILT_IN_METRICS:
        raise ValueError(f"`name` must be a string that `metrics` does not use, but is {name!r}.")
    return RecordNorm(name)
