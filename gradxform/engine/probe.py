"""Learning what an optax transformation does to each leaf, by running it on tiny arrays."""

from typing import Any

import jax
import numpy as np
import optax

from gradxform.engine.stage import Role
from gradxform.numerics.dtypes import is_float
from gradxform.trees.paths import FlatTree


class Probe:
    """The roles of one transformation, remembered for each tree that it has met."""

    def __init__(self, tx: Any) -> None:
        self.tx = tx
        self.known: dict[Any, dict[str, Role | None]] = {}

    def roles(self, paths: set[str], flat: FlatTree) -> dict[str, Role | None]:
        # Masks may look at a leaf's rank, so the tiny arrays keep it.
        ranks = {p: x.ndim for p, x in flat.leaves.items() if p in paths and is_float(x)}
        key = flat.structure, tuple(ranks.items())
        if key not in self.known:
            try:
                self.known[key] = self._run(ranks, flat)
            except Exception:  # it may need keywords, real shapes or a mesh, or hold tracers
                self.known[key] = dict.fromkeys(ranks, "unknown")
        return self.known[key]

    def _run(self, ranks: dict[str, int], flat: FlatTree) -> dict[str, Role | None]:
        def tree(value: float) -> Any:
            return flat.build({p: np.full((1,) * n, value, np.float32) for p, n in ranks.items()})

        def response(grad: float, param: float) -> dict[str, float]:
            updates = FlatTree.of(self.tx.update(tree(grad), state, tree(param))[0]).leaves
            return {path: np.asarray(updates[path]).item() for path in ranks}

        with jax.ensure_compile_time_eval():
            state = self.tx.init(tree(1))
            pushed, idle, heavier = response(3, 1), response(0, 1), response(0, 2)

        def role(path: str) -> Role | None:
            if pushed[path] == -3 and type(state) is optax.EmptyState:
                return "negation"
            if pushed[path] == idle[path]:  # a rate that warms up from zero gives -0.0
                return "learning_rate" if np.signbit(pushed[path]) else "unknown"
            if pushed[path] < idle[path]:
                return "learning_rate"
            return "penalty" if heavier[path] > idle[path] else None

        return {path: role(path) for path in ranks}
