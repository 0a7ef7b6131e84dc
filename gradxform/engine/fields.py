"""One slot of one rule for all leaves, as fields of the state: building, reading and writing."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from gradxform.engine.plan import Plan
from gradxform.engine.units import Unit
from gradxform.matrices.choice import Matrices
from gradxform.numerics.sharding import without_repeats
from gradxform.storage.formats import Codes, Floats, Stored
from gradxform.trees.boxes import Names, rename_axes
from gradxform.trees.checks import FRESH_STATE, check_slot
from gradxform.trees.paths import FlatTree, describe


@dataclasses.dataclass(frozen=True)
class SlotField:
    name: str  # of the slot in the rule
    field: str  # of the slot in the state
    bits: int
    is_leaf_shaped: bool

    @property
    def fields(self) -> tuple[str, ...]:
        """The slot's field, and for a compressed slot a second one that tells its format.

        Checkpoint libraries cast a saved array to the template's dtype, so a format that differed
        from another only in dtype would be misread.
        """
        suffix = {32: None, 16: "16bit", 8: "scale"}[self.bits]
        return (self.field, f"{self.field}_{suffix}") if suffix else (self.field,)

    def build(
        self, stored: Mapping[str, Stored], units: Mapping[str, Unit], plan: Plan
    ) -> dict[str, Any]:
        """This slot's fields in a new state."""

        def data_names(path: str, names: Names) -> Names:
            unit, data = units[path], stored[path].data
            slot = unit.slots[self.name]
            if slot.axes is not None:
                is_known = unit.matrix is None and len(names) == len(unit.shape)
                names = without_repeats(slot.select(names)) if is_known else (None,) * data.ndim
            return unit.storage.names(data, names)

        def scale_names(path: str, names: Names) -> Names:
            data, scale = stored[path]
            sizes = zip(data_names(path, names), data.shape, scale.shape, strict=False)
            return tuple(name if size == blocks else None for name, size, blocks in sizes)

        flat = plan.flat
        data, marker = flat.build({p: s.data for p, s in stored.items()}), plan.zero(jnp.uint8)
        if not self.is_leaf_shaped or any(unit.storage.axis for unit in units.values()):
            data = rename_axes(data, data_names)
        if self.bits == 8:
            marker = rename_axes(flat.build({p: s.scale for p, s in stored.items()}), scale_names)
        if not flat.leaves:  # `optax.tree_map_params` takes an array here for "not like the params"
            data, marker = data if self.is_leaf_shaped else plan.zero(), plan.zero()
        return dict(zip(self.fields, (data, marker), strict=False))

    def read(self, state: Any, units: Mapping[str, Unit], flat: FlatTree) -> dict[str, Stored]:
        """What `state` holds for those of `units` that have this slot."""
        data, *rest = (FlatTree.of(getattr(state, field)) for field in self.fields)
        units = {path: unit for path, unit in units.items() if self.name in unit.slots}
        self._check_choice(data, units, flat)
        check_slot(self.field, data, {p: x.slot_shape(self.name) for p, x in units.items()}, flat)
        scales = rest[0].leaves if self.bits == 8 else {}
        stored = {path: Stored(data.leaves[path], scales.get(path)) for path in units}
        for path, unit in units.items():
            self._check_format(unit, stored[path])
        return stored

    def write(self, state: Any, stored: Mapping[str, Stored]) -> dict[str, Any]:
        """This slot's fields after an update. Leaves that are not in `stored` keep theirs."""
        values = {}
        for index, field in enumerate(self.fields[: 2 if self.bits == 8 else 1]):
            old = FlatTree.of(getattr(state, field))
            values[field] = old.build(old.leaves | {p: s[index] for p, s in stored.items()})
        return values

    def _check_format(self, unit: Unit, stored: Stored) -> None:
        """The format need not be the plan's: under `shard_map`, the plan sees only a shard."""
        found = stored.format
        if isinstance(found, Floats):
            is_float = jnp.issubdtype(found.dtype, jnp.inexact)
            fits = is_float and (not found.rounds or found.dtype == unit.slots[self.name].dtype)
        else:
            is_codes = isinstance(found, Codes) and found.dtype in (jnp.int8, jnp.uint8)
            fits = self.bits == 8 * found.dtype.itemsize and is_codes == (self.bits == 8)
        if not fits:
            raise TypeError(
                f"The state's `{self.field}` for {describe(unit.leaf.path)} is {found.dtype}, but "
                f"this optimizer stores it as {unit.format(self.name).dtype}. {FRESH_STATE}"
            )

    def _check_choice(self, data: FlatTree, units: Mapping[str, Unit], flat: FlatTree) -> None:
        """Tell how to continue a state that was saved under another choice of matrices."""
        mask = next((unit.rule.mask for unit in units.values()), None)
        if not isinstance(mask, Matrices) or mask.inverted or not self.is_leaf_shaped:
            return
        saved = {path for path, x in data.leaves.items() if hasattr(x, "shape")}
        chosen = flat.cached(mask.choose)
        taken = chosen.keys() | {matrix.bias for matrix in chosen.values()}
        if saved <= flat.leaves.keys() and not units.keys() <= saved <= taken:
            raise ValueError(
                "This state was saved under another choice of matrices. To continue it, pass "
                f"`matrices={sorted(saved)}`."
            )
