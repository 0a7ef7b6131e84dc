"""Checks of what users pass to a factory: numbers, counts and keys."""

import numbers
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.numerics.dtypes import is_array

Scalar = float | jax.Array
ScalarOrSchedule = Scalar | Callable[[jax.Array], Scalar]

# A rule's field with one of these types is checked against the interval when the rule is made.
# A `Decay` or a `Rate` may be a schedule, whose value at the step is what the rule then sees.
Decay = Annotated[Any, "[0, 1)"]
Rate = Annotated[Any, "[0, inf)"]
Limit = Annotated[Scalar, "(0, inf]"]
Positive = Annotated[Scalar, "(0, inf)"]
NonNegative = Annotated[Scalar, "[0, inf)"]
Finite = Annotated[Scalar, "(-inf, inf)"]


def check_annotated(name: str, value: Any, annotation: Any) -> None:
    """Check a setting against its type: `bool`, or one of the annotated types above."""
    if annotation is bool and not isinstance(value, bool):
        raise TypeError(f"`{name}` must be True or False, but is {value!r}.")
    has_interval = annotation in (Decay, Rate, Limit, Positive, NonNegative, Finite)
    if has_interval and not _is_schedule(value, annotation):
        check_number(name, value, annotation.__metadata__[0])
    elif is_array(value):
        check_precision(name, value)


def scheduled(name: str, value: Any, annotation: Any, count: jax.Array | None) -> Any:
    """A setting's value after `count` updates."""
    if not _is_schedule(value, annotation):
        return value
    if count is None:
        raise TypeError(f"`{name}` is a schedule, which needs the step.")
    value = value(count)
    check_number(f"{name}(step)", value, annotation.__metadata__[0])
    return value


def _is_schedule(value: Any, annotation: Any) -> bool:
    """A dtype is callable but is no schedule. optax's positional order can put one here."""
    return annotation in (Decay, Rate) and callable(value) and not isinstance(value, type)


def check_number(name: str, value: Any, interval: str) -> None:
    """Require a real scalar inside `interval`, written like "[0, 1)".

    A traced value has no value to look at, so only its shape and dtype are checked.
    """
    if is_array(value):
        if value.shape != ():
            raise ValueError(
                f"`{name}` must be a scalar, but has shape {value.shape}. "
                "To try several values at once, use `jax.vmap`."
            )
        if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer)):
            raise TypeError(f"`{name}` must be a real number, but is {value.dtype}.")
        check_precision(name, value)
    elif isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number in {interval}, but is {value!r}.")
    if isinstance(value, jax.core.Tracer):
        return
    number = jax.dtypes.canonicalize_dtype(float).type(value)  # in float32, 1 - 1e-9 is 1
    low, high = (float(bound) for bound in interval[1:-1].split(","))
    above = number >= low if interval[0] == "[" else number > low
    below = number <= high if interval[-1] == "]" else number < high
    if not (above and below):
        raise ValueError(f"`{name}` must be in {interval}, but is {number}.")


def check_precision(name: str, value: Any) -> None:
    """Refuse a half-precision hyperparameter."""
    if jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize < 4:
        raise TypeError(
            f"`{name}` is {value.dtype}, which is too coarse for a hyperparameter (0.999 becomes "
            "1.0 in bfloat16). Pass a Python float or a float32; with `optax.inject_hyperparams`, "
            "set `hyperparam_dtype=jnp.float32`."
        )


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    """Require a whole number, known before tracing, of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        hint = f" With `optax.inject_hyperparams`, pass `static_args='{name}'`." * is_array(value)
        raise TypeError(f"`{name}` must be a Python int, but is {value!r}.{hint}")
    if value < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, but is {value}.")


def as_key(key: Any) -> jax.Array:
    """Turn an int seed, a typed key or a `jax.random.PRNGKey` into one typed key."""
    dtype, shape = getattr(key, "dtype", np.dtype(object)), getattr(key, "shape", None)
    if jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key
    if dtype == np.uint32 and shape is not None and len(shape) == 1:
        return jax.random.wrap_key_data(key)
    if isinstance(key, numbers.Integral) or (shape == () and jnp.issubdtype(dtype, jnp.integer)):
        return jax.random.key(key)
    raise TypeError(f"`key` must be an int or one key from `jax.random.key`, but is {key!r}.")


def or_default(value: Scalar | None, default: float) -> Scalar:
    """The value of an argument whose default is written as `None`.

    `optax.inject_hyperparams` keeps each numeric argument in its state. A numeric default for a new
    argument would therefore stop older saved states from loading.
    """
    return default if value is None else value
