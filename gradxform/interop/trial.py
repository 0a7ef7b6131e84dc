"""Learning what an optax transformation does to each leaf, by running it on tiny arrays."""

import functools
from typing import Any

import jax
import numpy as np

from gradxform.engine.rule import Role
from gradxform.numerics.dtypes import is_float
from gradxform.trees.paths import FlatTree


class Probe:
    """The roles of one transformation, remembered for each tree that it has met."""

    def __init__(self, tx: Any) -> None:
        self.tx = tx
        self.known: dict[Any, dict[str, Role | None]] = {}

    def roles(self, paths: set[str], flat: FlatTree) -> dict[str, Role | None]:
        ranks = {path: rank for path, rank in _ranks(flat).items() if path in paths}
        key = flat.structure, tuple(ranks.items())
        if key not in self.known:
            try:
                # Without `disable_jit`, each `jit` and `cond` would compile for the whole tree.
                with jax.ensure_compile_time_eval(), jax.disable_jit():
                    self.known[key] = self._run(ranks, flat)
            except Exception:  # it may need keywords, real shapes or a mesh, or hold tracers
                self.known[key] = dict.fromkeys(ranks, "unknown")
        return self.known[key]

    def untouched(self, flat: FlatTree) -> set[str]:
        """The leaves whose update it returns as it is, or replaces by a constant, in any state."""
        found: set[str] = set()

        def look(updates: Any, state: Any, params: Any) -> None:
            given = FlatTree.of(updates).leaves
            with jax.ensure_compile_time_eval():
                result = FlatTree.of(self.tx.update(updates, state, params)[0]).leaves
            found.update(
                p for p, x in result.items() if x is given[p] or not isinstance(x, jax.core.Tracer)
            )

        ones = _tiny(_ranks(flat), flat, 1)
        try:
            jax.eval_shape(look, ones, self.tx.init(ones), ones)
        except Exception:
            return set()
        return found

    def _run(self, ranks: dict[str, int], flat: FlatTree) -> dict[str, Role | None]:
        tree = functools.partial(_tiny, ranks, flat)
        # At step 0, a schedule that warms up from zero would hide what it scales.
        state = jax.tree.map_with_path(_after_one_step, self.tx.init(tree(1)))

        @functools.cache
        def response(grad: float, param: float) -> dict[str, float]:
            updates = FlatTree.of(self.tx.update(tree(grad), state, tree(param))[0]).leaves
            return {path: np.asarray(updates[path]).item() for path in ranks}

        # `optax.sgd(1.0)` negates too, but its state is a chain's.
        nodes = jax.tree.leaves(state, is_leaf=lambda node: type(node) is tuple)

        def role(path: str) -> Role | None:
            pushed, pulled = response(3, 1)[path], response(-3, 1)[path]
            if pushed == -3 and not nodes:
                return "negation"
            if pushed == pulled:  # a rate that warms up from zero gives -0.0
                return "learning_rate" if np.signbit(pushed) else "unknown"
            if pushed < pulled:
                return "learning_rate"
            if response(0, 2)[path] > response(0, 1)[path]:
                return "penalty"
            return "scale" if 0 < pushed < 3 and response(6, 1)[path] == 2 * pushed else None

        return {path: role(path) for path in ranks}


def _after_one_step(path: Any, x: Any) -> Any:
    return x + 1 if path[-1:] == (jax.tree_util.GetAttrKey("count"),) else x


def _ranks(flat: FlatTree) -> dict[str, int]:
    return {path: leaf.ndim for path, leaf in flat.leaves.items() if is_float(leaf)}


def _tiny(ranks: dict[str, int], flat: FlatTree, value: float) -> Any:
    """A tree with one element in each leaf. Masks may look at a leaf's rank, so that stays."""
    return flat.build({p: np.full((1,) * rank, value, np.float32) for p, rank in ranks.items()})
