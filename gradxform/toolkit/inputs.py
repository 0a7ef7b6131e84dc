"""The toolkit's data as JAX arrays: from NumPy, data frames and string labels, or an error."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# Rounding may move the values in a column by this share of their range, and no more.
MOST_ROUNDING = 0.01


class Names(NamedTuple):
    """The column names or the sorted string labels of the leaf at `path`."""

    path: str
    columns: tuple[Any, ...] = ()
    classes: tuple[str, ...] = ()


_RECORDED: contextvars.ContextVar[list[Names]] = contextvars.ContextVar("recorded")


@contextlib.contextmanager
def recording_names() -> Iterator[list[Names]]:
    """Collect the names of the data that a user's function reads. Its traced result has none."""
    recorded: list[Names] = []
    token = _RECORDED.set(recorded)
    try:
        yield recorded
    finally:
        _RECORDED.reset(token)


def names_in(name: str, tree: Any) -> tuple[Names, ...]:
    """List the names in `tree`, so that `as_arrays` can give later data the same meaning."""
    found = []
    for keys, leaf in jax.tree.leaves_with_path(tree):
        path = jax.tree_util.keystr(keys)
        columns = tuple(getattr(leaf, "columns", ()))
        if len(columns) < 2 and _is_foreign(leaf) and is_text(array := to_numpy(name + path, leaf)):
            found.append(Names(path, classes=tuple(np.unique(array).tolist())))
        elif columns:
            found.append(Names(path, columns=columns))
    _RECORDED.get([]).extend(found)
    return tuple(found)


def as_arrays(name: str, tree: Any, names: tuple[Names, ...] = ()) -> Any:
    """Convert each array or frame in `tree`, with the columns and the classes of `names`."""
    by_path = {each.path: each for each in names}

    def convert(keys: Any, leaf: Any) -> Any:
        if not _is_foreign(leaf):
            return leaf
        path = jax.tree_util.keystr(keys)
        _, columns, classes = by_path.get(path, Names(path))
        if columns and hasattr(leaf, "columns"):
            leaf = _select_columns(name + path, leaf, columns)
        elif columns and hasattr(leaf, "keys") and set(leaf.keys()) == set(columns):
            leaf = leaf.loc[list(columns)]  # one row of a frame
        if classes and is_text(labels := to_numpy(name + path, leaf)):
            leaf = _class_numbers(name + path, labels, classes)
        return as_array(name + path, leaf)

    return jax.tree.map_with_path(convert, tree)


def as_array(name: str, value: Any) -> jax.Array:
    """Do as `jnp.asarray`, but take frames of mixed columns, and refuse what JAX would garble."""
    if not _is_foreign(value):
        return jnp.asarray(value)
    array = to_numpy(name, value)
    if array.dtype.kind in "UMm":  # strings, dates and durations
        raise TypeError(
            f"`{name}` must hold numbers, but holds {'strings' if is_text(array) else array.dtype}."
            " Encode categories as numbers or one-hot, and times as offsets from a start."
        )
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype != array.dtype and array.size and not _fits(array, dtype):
        raise ValueError(
            f"`{name}` ranges from {np.nanmin(array)} to {np.nanmax(array)}, and JAX's {dtype} "
            "would lose its values. Subtract an offset or rescale it, or turn on `jax_enable_x64`."
        )
    if dtype.kind == "f":
        _refuse_rounded_integers(name, value, dtype)
    return jnp.asarray(array)


def to_numpy(name: str, value: Any) -> np.ndarray:
    """Return an array of one type. NumPy alone makes objects of a frame's mixed columns."""
    array = np.asarray(value)
    if np.ma.is_masked(value):
        array = np.where(np.ma.getmaskarray(value), np.nan, array)
    if array.dtype == bool and hasattr(value, "columns"):  # on booleans, `x.T @ x` would not count
        return array.astype(np.float32)
    if array.dtype.kind == "S":  # bytes
        return array.astype(str)
    if array.dtype.kind not in "OT":  # objects, or strings of varying length
        return array
    if hasattr(value, "isna"):
        array = np.where(np.asarray(value.isna()), np.nan, array)
    is_string = np.vectorize(lambda item: isinstance(item, str), otypes=[bool])(array)
    if len(getattr(value, "columns", ())) > 1 and is_string.any():
        columns = [value.columns[i] for i in np.flatnonzero(is_string.any(0))]
        raise TypeError(
            f"`{name}` has strings in the columns {columns}. Encode them, as with "
            "`pandas.get_dummies`, or pass labels as an array of their own."
        )
    if is_string.any() and not is_string.all():
        raise ValueError(
            f"`{name}` holds strings, but also {array[~is_string][0]!r}. Fill in or drop the "
            "missing labels."
        )
    array = np.array(array.tolist()).reshape(array.shape)
    try:
        return array.astype(float) if array.dtype == object else array  # None, Decimal, 10**30
    except TypeError as error:
        raise TypeError(f"`{name}` must hold numbers, with times as offsets: {error}.") from error


def is_text(array: np.ndarray) -> bool:
    return array.dtype.kind == "U"


def _is_foreign(leaf: Any) -> bool:
    """Tell an array or a frame that is not yet JAX's."""
    return not isinstance(leaf, jax.Array) and hasattr(leaf, "__array__")


def _fits(array: np.ndarray, dtype: np.dtype) -> bool:
    """Tell whether a narrower `dtype` keeps these values, but for harmless rounding."""
    if array.dtype.kind in "iu":
        return np.iinfo(dtype).min <= int(array.min()) and int(array.max()) <= np.iinfo(dtype).max
    limits, finite = np.finfo(dtype), np.isfinite(array)
    largest = np.abs(array).max(where=finite, initial=0)
    if largest > limits.max or 0 < largest < limits.tiny:
        return False
    if largest * limits.eps < 1 or array.ndim == 0 or array.dtype.kind == "c":
        return True
    # Large values that lie close together, such as timestamps, round to the same few numbers.
    high = array.max(0, where=finite, initial=-np.inf)
    low = array.min(0, where=finite, initial=np.inf)
    values = np.where(finite, array, 0)
    error = np.abs(values - values.astype(dtype)).max(0)
    return not np.any((high > low) & (error >= np.maximum(0.5, MOST_ROUNDING * (high - low))))


def _refuse_rounded_integers(name: str, frame: Any, dtype: np.dtype) -> None:
    """Beside float columns, a frame's integers become floats. They may be IDs, so must be exact."""
    for label in getattr(frame, "columns", ()):
        column = frame[label]
        values = np.asarray(column)  # floats, if a column of nullable integers has a gap
        kind = getattr(getattr(column, "dtype", None), "kind", None)
        if values.dtype.kind not in "iu" and kind not in ("i", "u"):
            continue
        values = to_numpy(name, column)
        if not np.array_equal(values.astype(dtype).astype(values.dtype), values, equal_nan=True):
            raise ValueError(
                f"The column {label!r} of `{name}` holds integers that {dtype} would round. Pass "
                "IDs as an array of their own, or turn on `jax_enable_x64`. If rounding is "
                "harmless, convert the column with `astype(float)`."
            )


def _select_columns(name: str, frame: Any, columns: tuple[Any, ...]) -> Any:
    if tuple(frame.columns) == columns:
        return frame
    if set(frame.columns) != set(columns):
        raise ValueError(
            f"`{name}` has the columns {list(frame.columns)}, but the training data has "
            f"{list(columns)}. Pass the same ones."
        )
    return frame[list(columns)]


def _class_numbers(name: str, labels: np.ndarray, classes: tuple[str, ...]) -> np.ndarray:
    if unknown := np.setdiff1d(labels, classes).tolist():
        raise ValueError(
            f"`{name}` has the labels {unknown}, which the training data lacks. Drop them, or "
            "number the classes of both sets with `np.unique(labels, return_inverse=True)`."
        )
    return np.searchsorted(classes, labels)
