"""Running work on leaves. `fused_step` replaces the runner, to do the work a layer at a time."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from gradxform.numerics import xla
from gradxform.numerics.norms import ScaledNorm, rms, scaled_norm
from gradxform.numerics.sharding import is_on_host
from gradxform.numerics.windows import RowWindow, Window
from gradxform.trees.paths import Leaves, describe

# `work(window, arrays, stored, shared) -> (arrays, stored)`. The arrays, such as the gradient and
# the parameter, and the stored slots are trees of arrays that run along the leaf's first axis. The
# work gets only the window's part of them. All else that it needs is in the tree `shared`.
Work = Callable[[Window | None, Any, Any, Any], tuple[Any, Any]]


class Runner:
    """Runs work at once, on a whole leaf or on the rows of a table whose gradient is `Rows`."""

    def __init__(self, rows: dict[str, RowWindow] | None = None) -> None:
        self.rows = rows or {}  # a table's gradient and parameter are already only these rows
        self._offloaded: list[Any] = []

    def run(
        self, paths: Sequence[str], work: Work, arrays: Any, stored: Any, shared: Any
    ) -> tuple[Any, Any]:
        """Do some work on the leaves at `paths`, and return its arrays and their new slots."""
        if window := self.rows.get(paths[0]):
            arrays, part = work(window, arrays, jax.tree.map(window.take, stored), shared)
            return arrays, jax.tree.map(window.put, stored, part)
        if not any(map(is_on_host, jax.tree.leaves(stored))):
            return work(None, arrays, stored, shared)
        # XLA would fetch all slots at once. This way one leaf's arrive while another's leave.
        if len(self._offloaded) > 1:
            stored = xla.after(self._offloaded[-2], stored)
        arrays, stored = work(None, arrays, stored, shared)
        self._offloaded.append(stored)
        return arrays, stored

    def norm(self, leaves: Leaves) -> ScaledNorm:
        """The norm over some leaves."""
        return scaled_norm(list(leaves.values()))

    def measure(self, path: str, reduce: Callable[..., Any], x: Any, keep: tuple[int, ...]) -> Any:
        """`reduce(x, keep)`, which sums a leaf's arrays over the axes that are not in `keep`.

        The result keeps all axes. If the leaf is done a layer at a time, it has each layer's sum.
        """
        return reduce(x, keep)

    def rms(self, path: str, x: jax.Array, keep: tuple[int, ...]) -> jax.Array:
        """The root mean square of a leaf's array, for each index of some axes."""
        result = self.measure(path, rms, x, keep)
        return rms(result, keep) if self.is_sliced(path) and 0 not in keep else result

    def is_deferred(self, path: str) -> bool:
        """Whether the work on this leaf will run later, by itself."""
        return False

    def is_sliced(self, path: str) -> bool:
        """Whether the work on this leaf gets a window."""
        return path in self.rows

    def cannot_slice(self, path: str, reason: str) -> None:
        """Learn that the next work on a sliced leaf needs all of it."""
        raise ValueError(
            f"The gradient of {describe(path)} cannot be `Rows`: {reason}. Give this table a dense "
            "gradient, or other transforms with `groups`."
        )

    def needs_whole(self, paths: Iterable[str], stage: str) -> None:
        """Learn that a stage works on whole gradients by itself, and not through `run`."""
        for path in filter(self.is_sliced, paths):
            self.cannot_slice(path, f"{stage} needs whole gradients")
