"""Telling arrays apart by dtype, and widening them for arithmetic."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_array(value: Any) -> bool:
    """Tell a JAX or NumPy array, traced or not, from any other object."""
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_float(leaf: Any) -> bool:
    """Tell a real or complex floating-point array from any other leaf."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_half(leaf: Any) -> bool:
    """Tell bfloat16 and float16 from wider floats."""
    return leaf.dtype.itemsize < 4


def working_dtype(*arrays: Any) -> jnp.dtype:
    """The dtype for arithmetic on these arrays: their widest, and at least float32."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(jnp.float32, *(array.dtype for array in arrays))


def widen(x: Any) -> jax.Array:
    """The same values as an array of at least float32."""
    x = jnp.asarray(x)
    return x.astype(working_dtype(x))


def widen_with_result_dtype(x: Any) -> tuple[jax.Array, jnp.dtype]:
    """`widen(x)`, and the dtype to narrow a result to: that of `x`, if it is a float."""
    x = jnp.asarray(x)
    return widen(x), x.dtype if is_float(x) else working_dtype(x)


def sizes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A shape, for choosing a layout. A symbolic size counts as large."""
    return tuple(size if isinstance(size, int) else 2**16 for size in shape)


def is_smaller(shape: tuple[int, ...], size: int) -> bool:
    """Whether a shape has fewer than `size` elements. A symbolic one counts as large."""
    return isinstance(math.prod(shape), int) and math.prod(shape) < size
