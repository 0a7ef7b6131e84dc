"""The state of an optax stage. Saved pickles name this module, so it must stay here."""

from typing import Any, NamedTuple

import jax


class OptaxState(NamedTuple):
    """The state of an optax transformation, and how often it has run."""

    steps: jax.Array
    inner: Any


CANNOT_DELAY = (
    "An optax transformation counts one step for all leaves, so those of `freeze(until=...)` "
    "would not start afresh. Use a gradxform optimizer for them."
)
