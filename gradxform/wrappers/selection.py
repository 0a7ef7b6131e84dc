"""Different treatment for different leaves: `groups` and `freeze`."""

from collections.abc import Mapping
from typing import Any

from gradxform.engine.stage import Context, Stage, only
from gradxform.engine.transformation import as_stage, transformation
from gradxform.trees.checks import FRESH_STATE
from gradxform.trees.masks import Pattern, near_paths
from gradxform.trees.paths import FlatTree, Leaves, describe


@transformation
def groups(by_pattern: Mapping[Any, Any]) -> Stage:
    """Give each leaf the transform of the first pattern that matches its path.

    A leaf with no group is an error, as is a pattern that takes no leaf. End with `"*"` for
    "all the rest". The state is a dict from each pattern to its transform's state.

    >>> tx = gx.groups({"*/bias": gx.sgd(1.0), "*": gx.sgd(0.5)})
    >>> ones = {"bias": 1.0, "kernel": 1.0}
    >>> tx.update(ones, tx.init(ones))[0]
    {'bias': Array(-1., dtype=float32), 'kernel': Array(-0.5, dtype=float32)}
    """
    if not isinstance(by_pattern, Mapping) or not by_pattern:
        raise TypeError(f"`groups` takes a dict from patterns to transforms, not {by_pattern!r}.")
    return Groups(tuple(map(Pattern.of, by_pattern)), tuple(map(as_stage, by_pattern.values())))


@transformation
def freeze(tx: Any, pattern: str | list[str]) -> Stage:
    """Hide the leaves that match `pattern` from `tx`, and give them a zero update.

    They get no decay, no slots and no share of a clipping norm, whether from `tx` or from the
    gradxform chain and wrappers around it.

    >>> tx = gx.freeze(gx.adam(), "encoder/*")
    >>> tx.init({"encoder": {"w": 1.0}, "head": 1.0}).mu
    {'encoder': {'w': None}, 'head': Array(0., dtype=float32)}
    """
    return Freeze(as_stage(tx), Pattern.of(pattern))


class Groups(Stage):
    patterns: tuple[Pattern, ...]
    stages: tuple[Stage, ...]

    def init(self, params: Leaves, flat: FlatTree) -> dict[str, Any]:
        return {
            name: stage.init(only(params, paths), flat)
            for name, stage, paths in self._assign(params, flat)
        }

    def calls(self, state: Any) -> Any:
        self._check(state)
        return self.stages[0].calls(state[str(self.patterns[0])])

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, dict[str, Any]]:
        self._check(state)
        updates, new = {}, {}
        for name, stage, paths in self._assign(grads, context.flat):
            part, new[name] = stage.update(only(grads, paths), state[name], context.within(paths))
            updates.update(part)
        return updates, new

    def frozen(self, flat: FlatTree) -> set[str]:
        frozen: set[str] = set()
        for name, stage, paths in self._assign({}, flat):
            chosen = stage.frozen(flat)
            if chosen and not chosen & paths:
                raise ValueError(
                    f"`freeze` in the group '{name}' matches only leaves of other groups, such as "
                    f"{describe(min(chosen))}. Put `freeze` around `groups`."
                )
            frozen |= chosen & paths
        return frozen

    def _check(self, state: Any) -> None:
        names = {str(pattern) for pattern in self.patterns}
        if not isinstance(state, Mapping) or set(state) != names:
            raise TypeError(f"The state must be a dict with the keys {names}. {FRESH_STATE}")

    def _assign(self, leaves: Leaves, flat: FlatTree) -> list[tuple[str, Stage, set[str]]]:
        free, assigned = set(flat.leaves), []
        for pattern, stage in zip(self.patterns, self.stages, strict=True):
            paths = pattern.select(flat) & free
            if flat.leaves and not paths:
                raise ValueError(
                    f"The group '{pattern}' takes no leaf, since earlier patterns took all that it "
                    f"matches. {near_paths(str(pattern), flat.leaves)} Move it up, or remove it."
                )
            free -= paths
            assigned.append((str(pattern), stage, paths))
        if orphans := sorted(free & leaves.keys()):
            raise ValueError(
                f"No group takes {describe(orphans[0])}. {near_paths(orphans[0], orphans)} Add a "
                f"pattern to {[str(p) for p in self.patterns]}, or a last group '*' for the rest."
            )
        return assigned


class Freeze(Stage):
    inner: Stage
    pattern: Pattern

    def init(self, params: Leaves, flat: FlatTree) -> Any:
        return self.inner.init(params, flat)

    def calls(self, state: Any) -> Any:
        return self.inner.calls(state)

    def update(self, grads: Leaves, state: Any, context: Context) -> tuple[Leaves, Any]:
        return self.inner.update(grads, state, context)

    def frozen(self, flat: FlatTree) -> set[str]:
        return self.pattern.select(flat) | self.inner.frozen(flat)
