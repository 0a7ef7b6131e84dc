"""How a slot is held between steps: as floats, as the bits of bfloat16, or as 8-bit codes."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.numerics.dtypes import sizes, widen
from gradxform.numerics.elementwise import from_bits, saturate, to_bits
from gradxform.numerics.sharding import full_like, sharded_like
from gradxform.storage import codes
from gradxform.storage.rounding import round_stochastically

BLOCK = 256  # a float32 scale for each block of this many codes adds under 2% to them
TO_NEAREST = np.uint32(2**31)  # the dither that rounds to the nearest value


class Stored(NamedTuple):
    """The arrays that hold one slot of one leaf. Only 8-bit codes have a `scale`."""

    data: jax.Array
    scale: Any = None

    @property
    def format(self) -> "Format":
        """The format that these arrays are in. Nothing else reads a format from a dtype."""
        dtype = jax.dtypes.canonicalize_dtype(self.data.dtype)
        if self.scale is not None:
            return Codes(dtype, self.scale.shape, self.scale.dtype)
        return Bfloat16Bits() if dtype == jnp.uint16 else Floats(dtype)


@dataclasses.dataclass(frozen=True)
class Format:
    """A way to store a slot. `dtype` is that of the data."""

    dtype: Any

    @property
    def rounds(self) -> bool:
        """Whether it is narrower than the arithmetic, so that `encode` needs a dither."""
        return self.dtype.itemsize < 4

    def decode(self, stored: Stored) -> jax.Array:
        """The values, in at least float32."""
        raise NotImplementedError

    def encode(self, value: jax.Array, old: Stored, dither: Any, bound: Any = None) -> Stored:
        """What replaces `old` to hold `value`, rounded stochastically by uniform uint32 `dither`.

        An upper `bound` on each block's magnitudes saves 8-bit codes a pass to find their scale.
        """
        raise NotImplementedError

    def blank(self, like: jax.Array) -> Stored:
        """Arrays with the shapes, dtypes and shardings that `like` has in this format."""
        return Stored(jnp.zeros_like(like, self.dtype))

    def can_slice(self, shape: tuple[int, ...]) -> bool:
        """Whether each index of a slot's first axis is encoded without regard to the others."""
        return True

    @functools.partial(jax.jit, static_argnums=0)
    def pack(self, value: jax.Array, fill: Any = None) -> Stored:
        """Encode `value`, or `fill` broadcast to its shape, rounding to the nearest value.

        Filling here keeps a float32 copy of the slot out of memory.
        """
        value = value if fill is None else full_like(value, fill)
        stored = self.encode(value, self.blank(value), TO_NEAREST)
        if self.dtype == jnp.uint8:  # squares round relative to their old codes, so repeat it
            stored = self.encode(value, stored, TO_NEAREST)
        return stored._replace(data=full_like(value, stored.data))


@dataclasses.dataclass(frozen=True)
class Floats(Format):
    """A plain array. Values too large for its dtype saturate."""

    def __str__(self) -> str:
        return str(self.dtype)

    def decode(self, stored: Stored) -> jax.Array:
        return widen(stored.data)

    def encode(self, value: jax.Array, old: Stored, dither: Any, bound: Any = None) -> Stored:
        value = _round(value, self.dtype, dither) if self.rounds else saturate(value, self.dtype)
        return Stored(value.astype(self.dtype))


@dataclasses.dataclass(frozen=True)
class Bfloat16Bits(Format):
    """bfloat16 held as integers, since XLA:CPU widens bfloat16 arrays even to select one."""

    dtype: Any = np.dtype(np.uint16)  # noqa: RUF009

    def __str__(self) -> str:
        return "16-bit"

    def decode(self, stored: Stored) -> jax.Array:
        return from_bits(stored.data.astype(jnp.int32) << 16)

    def encode(self, value: jax.Array, old: Stored, dither: Any, bound: Any = None) -> Stored:
        rounded = _round(codes.no_derivative(value), jnp.bfloat16, dither)
        return Stored((to_bits(rounded) >> 16).astype(self.dtype))


@dataclasses.dataclass(frozen=True)
class Codes(Format):
    """8-bit codes in blocks, each of which shares one scale.

    A float32 scale is an upper bound on the block's magnitudes. A small block has a uint8 scale
    instead: the float32 exponent of a power of two.
    """

    scale_shape: tuple[int, ...]
    scale_dtype: Any

    @classmethod
    def of(
        cls, nonnegative: bool, shape: tuple[int, ...], layers: list[int], split_vectors: bool
    ) -> "Codes":
        """Blocks aim for 256 values, and never span layers or the longest axis of a layer.

        Each row of a table and each column of an output layer thus has its own scale. A vector is
        one block, or with `split_vectors` each element is: other sizes would not divide over every
        mesh. `layers` are the axes that stack layers, whose magnitudes may be far apart.
        """
        known = sizes(shape)
        spanned = [axis for axis in range(len(shape)) if axis not in layers]
        if len(spanned) > 1 or (spanned and split_vectors):
            spanned.remove(max(spanned, key=known.__getitem__))
        while math.prod(known[axis] for axis in spanned[1:]) >= BLOCK:
            spanned.pop(0)
        scale_shape = tuple(1 if axis in spanned else size for axis, size in enumerate(shape))
        is_large = math.prod(known[axis] for axis in spanned) >= BLOCK
        return cls(
            np.dtype(np.uint8 if nonnegative else np.int8),
            () if scale_shape == (1,) else scale_shape,
            np.dtype(np.float32 if is_large else np.uint8),
        )

    def __str__(self) -> str:
        return "8-bit"

    @property
    def keeps_bounds(self) -> bool:
        return self.scale_dtype == jnp.float32

    def decode(self, stored: Stored) -> jax.Array:
        return codes.decode(*stored)

    def encode(self, value: jax.Array, old: Stored, dither: Any, bound: Any = None) -> Stored:
        value = codes.no_derivative(value)
        bound = codes.block_bound(value, old.scale) if bound is None else bound
        bound = sharded_like(bound, old.scale)
        scale = bound if self.keeps_bounds else codes.exponent_of(bound).astype(self.scale_dtype)
        return Stored(codes.encode(value, scale, old.data, dither), scale)

    def blank(self, like: jax.Array) -> Stored:
        scale = codes.block_max(like, self.scale_shape).astype(self.scale_dtype)
        return super().blank(like)._replace(scale=scale)

    def can_slice(self, shape: tuple[int, ...]) -> bool:
        return self.scale_shape[:1] == shape[:1]


def _round(value: jax.Array, dtype: Any, dither: jax.Array) -> jax.Array:
    return round_stochastically(dtype, saturate(value, dtype).astype(jnp.float32), dither)
