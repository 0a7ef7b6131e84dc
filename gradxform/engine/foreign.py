"""The state of an optax stage. Saved pickles name this module, so it must stay here."""

from typing import Any, NamedTuple

import jax


class OptaxState(NamedTuple):
    """The state of an optax transformation, and how often it has run."""

    steps: jax.Array
    inner: Any


class HalfOptaxState(OptaxState):
    """The same for parameters in half precision: see `State.for_half`."""

    __slots__ = ()
    for_half = True
