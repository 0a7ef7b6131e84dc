"""A column is one slot of one rule for all leaves: its fields in the state, and their checks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.engine.rule import Rule
from gradxform.engine.stacks import as_matrices, matrix_axes, matrix_shape
from gradxform.matrices.choice import Matrices
from gradxform.numerics.dtypes import working_dtype
from gradxform.numerics.sharding import unsharded, without_repeats
from gradxform.storage.formats import Stored
from gradxform.storage.policy import Storage
from gradxform.storage.slot import Slot
from gradxform.trees.boxes import Names, rename_axes
from gradxform.trees.checks import FRESH_STATE, check_slot
from gradxform.trees.paths import FlatTree, Leaves, describe


@dataclasses.dataclass(frozen=True)
class Column:
    rule: Rule
    storage: Storage
    name: str  # of the slot in the rule
    field: str  # of the slot in the state

    @property
    def fields(self) -> tuple[str, ...]:
        """The slot's field, and one that tells its format.

        Checkpoint libraries cast a saved array to the template's dtype, so a format that differed
        from another only in dtype would be misread.
        """
        suffix = {32: None, 16: "16bit", 8: "scale"}[self._bits]
        return (self.field, f"{self.field}_{suffix}") if suffix else (self.field,)

    def initial(self, params: Leaves, flat: FlatTree) -> dict[str, Stored]:
        """The first value for each of the rule's leaves that has this slot."""
        axes = matrix_axes(self.rule, params, flat)

        def first(slot: Slot, param: jax.Array, axes: Any) -> Stored:
            dtype = working_dtype(param)
            like = param if slot.axes is None else _in_slots_shape(slot, param, axes)
            fill = slot.initial(like) if callable(slot.initial) else slot.initial
            fill = jnp.asarray(fill, jnp.finfo(dtype).dtype if slot.nonnegative else dtype)
            return self.storage.pack(slot, like, flat, fill)

        return {p: first(s, params[p], axes.get(p)) for p, s in self.slots(params, flat).items()}

    def slots(self, leaves: Leaves, flat: FlatTree) -> dict[str, Slot]:
        """The slot that each of the rule's leaves has, if any."""
        shapes = self._shapes(leaves, flat)
        slots = {shape: self.rule.slots_for(shape).get(self.name) for shape in set(shapes.values())}
        return {path: slot for path, shape in shapes.items() if (slot := slots[shape])}

    def build(self, stored: Mapping[str, Stored], flat: FlatTree, zero: Any) -> dict[str, Any]:
        """This column's fields in a new state. `zero(dtype)` makes a scalar."""
        slots = self.slots({path: flat.leaves[path] for path in stored}, flat)

        def data_names(path: str, names: Names) -> Names:
            slot, data = slots[path], stored[path].data
            if slot.axes is not None and (
                self.rule.stacked or len(names) != flat.leaves[path].ndim
            ):
                return self.storage.names(data, (None,) * data.ndim)
            names = slot.select(names)
            return self.storage.names(data, names if slot.axes is None else without_repeats(names))

        def scale_names(path: str, names: Names) -> Names:
            data, scale = stored[path]
            sizes = zip(data_names(path, names), data.shape, scale.shape, strict=False)
            return tuple(name if n == rows else None for name, n, rows in sizes)

        data, companion = flat.build({p: s.data for p, s in stored.items()}), zero(jnp.uint8)
        if self.storage.axis or self.rule.slots[self.name].axes is not None:
            data = rename_axes(data, data_names)
        if self._bits == 8:
            companion = rename_axes(
                flat.build({p: s.scale for p, s in stored.items()}), scale_names
            )
        values = [data, companion]
        if not flat.leaves:  # to `optax.tree_map_params`, a leaf is "unlike the parameters"
            values = [data if self.rule.slots[self.name].axes is None else zero(), zero()]
        return dict(zip(self.fields, values, strict=False))

    def read(self, state: Any, grads: Leaves, flat: FlatTree) -> dict[str, Stored]:
        """What `state` holds for the leaves that have gradients."""
        data, *rest = (FlatTree.of(getattr(state, field)) for field in self.fields)
        slots, shapes = self.slots(grads, flat), self._shapes(grads, flat)
        self._check_choice(data, flat, slots)
        wanted = {
            path: grads[path].shape if slot.axes is None else slot.select(shapes[path])
            for path, slot in slots.items()
        }
        check_slot(self.field, data, wanted, flat)
        scales = rest[0].leaves if self._bits == 8 else {}
        stored = {path: Stored(data.leaves[path], scales.get(path)) for path in slots}
        for path, slot in slots.items():
            self._check_format(path, slot, stored[path])
        return stored

    def write(self, state: Any, stored: Mapping[str, Stored]) -> dict[str, Any]:
        """This column's fields after an update. Other leaves keep their slots."""
        values = {}
        for index, field in enumerate(self.fields[: 2 if self._bits == 8 else 1]):
            old = FlatTree.of(getattr(state, field))
            values[field] = old.build(old.leaves | {p: s[index] for p, s in stored.items()})
        return values

    @property
    def _bits(self) -> int:
        return self.storage.bits_of(self.rule.slots[self.name])

    def _shapes(self, leaves: Leaves, flat: FlatTree) -> dict[str, tuple[int, ...]]:
        """The parameters' shapes, as the rule sees them."""
        axes = matrix_axes(self.rule, leaves, flat)
        return {p: matrix_shape(x, axes[p]) if p in axes else x.shape for p, x in leaves.items()}

    def _check_format(self, path: str, slot: Slot, stored: Stored) -> None:
        dtype = stored.data.dtype
        # Under `shard_map`, a leaf too small to compress may be a shard of one that is not.
        packed = {32: (), 16: ("uint16",), 8: ("int8", "uint8")}[self._bits]
        is_float = jnp.issubdtype(dtype, jnp.inexact) and (
            dtype.itemsize > 2 or dtype == slot.dtype
        )
        has_scale = stored.scale is not None
        if not (is_float or dtype.name in packed) or has_scale != (dtype.itemsize == 1):
            raise TypeError(
                f"The state's `{self.field}` for {describe(path)} is {dtype}, but this optimizer "
                f"stores it as {self.storage.dtype(slot, jnp.zeros(stored.data.shape))}. "
                f"{FRESH_STATE}"
            )

    def _check_choice(self, data: FlatTree, flat: FlatTree, slots: Mapping[str, Slot]) -> None:
        """Tell how to continue a state that was saved under another choice of matrices."""
        mask = self.rule.mask
        if not isinstance(mask, Matrices) or mask.inverted or self.rule.slots[self.name].axes:
            return
        saved = {path for path, x in data.leaves.items() if hasattr(x, "shape")}
        if saved <= flat.leaves.keys() and not slots.keys() <= saved <= mask.select(flat):
            raise ValueError(
                "This state was saved under another choice of matrices. To continue it, pass "
                f"`matrices={sorted(saved)}`."
            )


@jax.jit(static_argnames="axes")
def _in_slots_shape(slot: Slot, param: jax.Array, axes: Any) -> jax.Array:
    """An array with a slot's axes, made from the parameter so that it inherits its sharding."""
    x = param if axes is None else as_matrices(param, axes)
    dims = slot.select(range(x.ndim))
    kept = list(dict.fromkeys(dims))
    x = jnp.sum(x, tuple(set(range(x.ndim)) - set(kept)))
    x = x.transpose([sorted(kept).index(dim) for dim in kept])
    if repeats := [index for index, dim in enumerate(dims) if dim in dims[:index]]:
        shape = [x.shape[kept.index(dim)] for dim in dims]
        return jnp.broadcast_to(jnp.expand_dims(unsharded(x), repeats), shape)
    return x
