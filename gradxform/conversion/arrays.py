"""Moving one slot into the format and onto the devices that the new state has for it."""

from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.conversion.reading import Cell, Entry
from gradxform.engine import boundary
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.plan import Plan
from gradxform.engine.stage import Stage
from gradxform.engine.state import State
from gradxform.engine.units import Unit
from gradxform.storage import codes
from gradxform.storage.formats import Stored
from gradxform.trees.paths import PyTree, describe


def outline(stage: Stage, params: PyTree, omitted: Container[str]) -> Any:
    """`init`, with only shapes and shardings for the slots of some leaves, to save their memory."""

    def is_pipeline(node: Any) -> bool:
        return isinstance(node, Pipeline)

    def replace(node: Any) -> Any:
        return _Outline(node.rules, node.storages, omitted) if is_pipeline(node) else node

    return boundary.init(jax.tree.map(replace, stage, is_leaf=is_pipeline), params)


class _Outline(Pipeline):
    omitted: Container[str]

    def init(self, plan: Plan, fill: Callable[[Unit, str], Stored] = Unit.initial) -> State:
        def outlined(unit: Unit, name: str) -> Stored:
            stored = fill(unit, name)
            is_omitted = unit.leaf.path in self.omitted and fill is Unit.initial
            return jax.tree.map(_abstract, stored) if is_omitted else stored

        return super().init(plan, outlined)


def move(source: Entry, target: Entry) -> None:
    """Fill a slot from one of the same meaning, bit for bit if the format is the same too."""
    if _format(source) != _format(target) or _is_first_format(source):
        store(load(source, target), target)
        return
    put(target.data, source.data.value)
    if source.scale and target.scale:
        put(target.scale, source.scale.value)


def load(source: Entry, target: Entry) -> jax.Array:
    """A saved slot's values, on the devices of the slot that they are for."""
    sharding = _sharding(target.data.value)
    sharding = sharding and sharding.with_memory_kind("device")
    data = _place(source.data.value, sharding)
    if source.scale is None:
        if data.dtype.itemsize == 1:
            raise ValueError(
                f"The saved `{source.field}` of {describe(source.path)} is 8-bit codes with no "
                "scale. Restore the checkpoint whole, with no template."
            )
        return _decode(Stored(data))
    whole = sharding.update(spec=jax.P()) if isinstance(sharding, jax.NamedSharding) else sharding
    scale = _place(source.scale.value, whole)
    return _minifloats(data) * scale if _is_first_format(source) else _decode(Stored(data, scale))


def store(value: jax.Array, target: Entry) -> None:
    """Fill a slot with the nearest values that its format has."""
    form = Stored(target.data.value, target.scale and target.scale.value).format
    value = value if form.dtype.kind == "c" else jnp.real(value)  # optax's squares may be complex
    data, scale = form.pack(value)
    put(target.data, data)
    if target.scale:
        put(target.scale, scale)
    jax.block_until_ready(target.data.value)  # or the float32 values of many leaves would pile up


def put(cell: Cell, value: Any) -> None:
    """Replace an array by one that lives where it does."""
    cell.value = _place(value, _sharding(cell.value))


_decode, _minifloats = jax.jit(lambda x: x.format.decode(x)), jax.jit(codes.minifloats)


def _format(entry: Entry) -> list[Any]:
    return [(cell.value.shape, cell.value.dtype) for cell in (entry.data, entry.scale) if cell]


def _is_first_format(entry: Entry) -> bool:
    """Release 0.1.0 multiplied all of a leaf's codes by one number."""
    return entry.scale is not None and "scales" in entry.record.fields


def _abstract(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_sharding(x))


def _sharding(x: Any) -> Any:
    """Where an array must live, or `None` if it is free to follow the others in a computation."""
    is_free = isinstance(x, jax.Array) and not x.committed and not _is_on_host(x)
    return None if is_free else getattr(x, "sharding", None)


def _place(x: Any, sharding: Any) -> jax.Array:
    if sharding is None and isinstance(x, jax.Array) and x.sharding.num_devices > 1:
        x = jax.device_get(x)  # or it would stay on its mesh, and pull the parameters there
    if sharding is None and _is_on_host(x):
        sharding = x.sharding.with_memory_kind("device")
    return jax.device_put(x, sharding)


def _is_on_host(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.sharding.memory_kind == "pinned_host"
