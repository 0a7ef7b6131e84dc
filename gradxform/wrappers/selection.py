"""Different treatment for different leaves: `groups` and `freeze`."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.engine.context import Context
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.plan import Plan
from gradxform.engine.rule import Leaf, Rule
from gradxform.engine.stage import Stage, Wrapper
from gradxform.interop.optax_stage import CANNOT_DELAY, OptaxStage
from gradxform.interop.transformation import Transform, as_stage, transformation
from gradxform.numerics.arguments import check_count
from gradxform.trees.checks import FRESH_STATE, float_leaves
from gradxform.trees.masks import Mask, MaskLike, Partition, PatternLike, as_mask, near_paths
from gradxform.trees.paths import FlatTree, Leaves, describe, only


@transformation
def groups(by_pattern: Mapping[str, Transform] | Mapping[PatternLike, Transform]) -> Stage:
    """Give each leaf the transform of the first pattern that matches its path.

    A leaf with no group is an error, as is a pattern that takes no leaf. End with `"*"` for
    "all the rest". The state is a dict from each pattern to its transform's state, so a
    pattern with `/` needs Orbax's default OCDBT storage.

    >>> tx = gx.groups({"*/bias": gx.sgd(1.0), "*": gx.sgd(0.5)})
    >>> ones = {"bias": 1.0, "kernel": 1.0}
    >>> tx.update(ones, tx.init(ones))[0]
    {'bias': Array(-1., dtype=float32), 'kernel': Array(-0.5, dtype=float32)}
    """
    return Groups(Partition.of(by_pattern), tuple(map(as_stage, by_pattern.values())))


@transformation
def freeze(
    tx: Transform | MaskLike | None = None,
    pattern: MaskLike | None = None,
    *,
    until: int | None = None,
    except_for: MaskLike | None = None,
    mask: MaskLike | None = None,
) -> Stage:
    """Hide the leaves that `pattern` selects from `tx`, and give them a zero update.

    They get no decay, no slots and no share of a clipping norm, whether from `tx` or from the
    gradxform chain and wrappers around it. `pattern` is any form of mask, and `except_for` takes
    leaves out of it, or alone freezes all but those. With no `tx`, this is a stage for a chain, as
    `optax.freeze(mask)` is.

    With `until`, the leaves have slots and are frozen for that many real steps. They then start as
    under a fresh optimizer, at the current learning rate.

    >>> tx = gx.freeze(gx.adam(), "encoder/*")
    >>> tx.init({"encoder": {"w": 1.0}, "head": 1.0}).mu
    {'encoder': {'w': None}, 'head': Array(0., dtype=float32)}
    """
    masks = [x for x in (pattern, mask) if x is not None]
    if not masks and except_for is None and not isinstance(tx, Rule) and not hasattr(tx, "init"):
        tx, masks = None, [tx] * (tx is not None)
    if len(masks) > 1 or (not masks and except_for is None):
        raise TypeError("Tell `freeze` the leaves once, as in `freeze(tx, 'encoder/*')`.")
    inner = Pipeline.of() if tx is None else as_stage(tx)
    if until is not None:
        check_count("until", until, minimum=0)
        if isinstance(inner, OptaxStage):
            raise TypeError(CANNOT_DELAY)
    chosen = as_mask(masks[0]) if masks else None
    return Freeze(inner, chosen, as_mask(except_for), None if until is None else int(until))


class Groups(Stage):
    partition: Partition
    stages: tuple[Stage, ...]

    @property
    def names(self) -> list[str]:
        return [str(pattern) for pattern in self.partition.patterns]

    def init(self, plan: Plan) -> dict[str, Any]:
        self._check_all_have_a_group(plan)
        return {name: part.init() for name, part in zip(self.names, plan.inside, strict=True)}

    def children(self, state: Any) -> list[tuple[Stage, Any]]:
        state = dict.fromkeys(self.names) if state is None else state
        if not isinstance(state, Mapping) or set(state) != set(self.names):
            raise TypeError(f"The state must be a dict with the keys {self.names}. {FRESH_STATE}")
        return [(stage, state[name]) for stage, name in zip(self.stages, self.names, strict=True)]

    def divide(self, plan: Plan) -> list[tuple[Stage, dict[str, Leaf]]]:
        groups = zip(self.stages, plan.flat.cached(self.partition.assign), strict=True)
        return [(stage, only(plan.leaves, paths)) for stage, paths in groups]

    def overall(self, progress: Iterable[jax.Array]) -> jax.Array:
        return functools.reduce(jnp.maximum, progress)

    def update(
        self, plan: Plan, grads: Leaves, state: Any, context: Context
    ) -> tuple[Leaves, dict[str, Any]]:
        self._check_all_have_a_group(plan)
        updates, new = {}, {}
        for name, part, (_, old) in zip(self.names, plan.inside, self.children(state), strict=True):
            result, new[name] = part.update(grads, old, context)
            updates.update(result)
        return updates, new

    def _check_all_have_a_group(self, plan: Plan) -> None:
        if orphans := sorted(set(plan.leaves).difference(*(part.leaves for part in plan.inside))):
            raise ValueError(
                f"No group takes {describe(orphans[0])}. {near_paths(orphans[0], orphans)} Add a "
                f"pattern to {self.names}, or a last group '*' for the rest."
            )


class Freeze(Wrapper):
    mask: Mask | None  # `None` means all leaves
    except_for: Mask | None
    until: int | None

    def init(self, plan: Plan) -> Any:
        return plan.inner.init()

    def update(self, plan: Plan, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, Any]:
        return plan.inner.update(grads, state, context)

    def frozen(self, plan: Plan) -> dict[str, float]:
        chosen = _at_least_one(self.mask, plan.flat) if self.mask else set(plan.flat.leaves)
        if self.except_for:
            chosen = chosen - _at_least_one(self.except_for, plan.flat)
        if chosen & float_leaves(plan.flat).keys() and not chosen & plan.leaves.keys():
            raise ValueError(
                "`freeze` in a group matches only leaves of other groups, such as "
                f"{describe(min(chosen))}. Put `freeze` around `groups`."
            )
        steps = math.inf if self.until is None else self.until
        return dict.fromkeys(chosen & plan.leaves.keys(), steps)


def _at_least_one(mask: Mask, flat: FlatTree) -> set[str]:
    """The leaves of a mask for `freeze`. An empty one would silently train all leaves, or none."""
    chosen = flat.cached(mask.select)
    # Under `optax.masked`, the chosen leaves may all belong to another optimizer.
    if flat.leaves and not chosen and not flat.masked:
        raise ValueError(
            f"The mask for `freeze` selects no leaf. {near_paths('', flat.leaves)} "
            "Set one to True, or remove `freeze`."
        )
    return chosen
