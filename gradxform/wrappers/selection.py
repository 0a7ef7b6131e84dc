"""Different treatment for different leaves: `groups` and `freeze`."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.engine.foreign import CANNOT_DELAY
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.rule import Rule
from gradxform.engine.stage import Context, Part, Stage, Wrapper, only
from gradxform.interop.optax_stage import OptaxStage
from gradxform.interop.transformation import as_stage, transformation
from gradxform.numerics.arguments import check_count
from gradxform.trees.checks import FRESH_STATE
from gradxform.trees.masks import Difference, Mask, Partition, as_mask, near_paths
from gradxform.trees.paths import FlatTree, Leaves, describe


@transformation
def groups(by_pattern: Mapping[Any, Any]) -> Stage:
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
    tx: Any = None,
    pattern: Any = None,
    *,
    until: int | None = None,
    except_for: Any = None,
    mask: Any = None,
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
    chosen = Difference(as_mask(masks[0]) if masks else None, as_mask(except_for))
    return Freeze(inner, chosen, None if until is None else int(until))


class Groups(Stage):
    partition: Partition
    stages: tuple[Stage, ...]

    @property
    def names(self) -> list[str]:
        return [str(pattern) for pattern in self.partition.patterns]

    def init(self, params: Leaves, flat: FlatTree) -> dict[str, Any]:
        groups = zip(self.names, self.stages, self._assign(params, flat), strict=True)
        return {name: stage.init(only(params, paths), flat) for name, stage, paths in groups}

    def children(self, state: Any) -> list[tuple[Stage, Any]]:
        state = dict.fromkeys(self.names) if state is None else state
        if not isinstance(state, Mapping) or set(state) != set(self.names):
            raise TypeError(f"The state must be a dict with the keys {self.names}. {FRESH_STATE}")
        return [(stage, state[name]) for stage, name in zip(self.stages, self.names, strict=True)]

    def parts(self, paths: set[str], flat: FlatTree | None, state: Any) -> list[Part]:
        if flat is None:
            return []
        groups = zip(self.children(state), self._assign({}, flat), strict=True)
        return [Part(stage, mine & paths, part) for (stage, part), mine in groups]

    def steps(self, state: Any) -> jax.Array:
        counts = [stage.steps(part) for stage, part in self.children(state)]
        return functools.reduce(jnp.maximum, counts)

    def has_stepped(self, old: Any, new: Any) -> jax.Array:
        return functools.reduce(jnp.logical_or, self.children_stepped(old, new))

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, dict[str, Any]]:
        updates, new = {}, {}
        groups = zip(
            self.names, self.children(state), self._assign(grads, context.flat), strict=True
        )
        for name, (stage, part), paths in groups:
            result, new[name] = stage.update(only(grads, paths), part, context.within(paths))
            updates.update(result)
        return updates, new

    def _assign(self, leaves: Leaves, flat: FlatTree) -> list[set[str]]:
        """Each group's paths. All of `leaves` must have a group."""
        assigned = flat.cached(self.partition.assign)
        if orphans := sorted(set(leaves).difference(*assigned)):
            raise ValueError(
                f"No group takes {describe(orphans[0])}. {near_paths(orphans[0], orphans)} Add a "
                f"pattern to {self.names}, or a last group '*' for the rest."
            )
        return assigned


class Freeze(Wrapper):
    mask: Mask
    until: int | None

    def init(self, params: Leaves, flat: FlatTree) -> Any:
        return self.inner.init(params, flat)

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, Any]:
        return self.inner.update(grads, state, context)

    def frozen(self, paths: set[str], flat: FlatTree) -> dict[str, int | None]:
        chosen = flat.cached(self.mask.select)
        if chosen and not chosen & paths:
            raise ValueError(
                "`freeze` in a group matches only leaves of other groups, such as "
                f"{describe(min(chosen))}. Put `freeze` around `groups`."
            )
        return dict.fromkeys(chosen & paths, self.until)
