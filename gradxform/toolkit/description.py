"""`describe`: what an optimizer will do to each leaf, read from its plan."""

import collections
import dataclasses
import math
import re
from typing import Any

import jax

from gradxform.engine import boundary
from gradxform.engine.foreign import OptaxState
from gradxform.engine.plan import Part, Plan
from gradxform.engine.rule import Rule
from gradxform.engine.stage import Held
from gradxform.engine.units import Unit
from gradxform.interop.optax_stage import OptaxStage
from gradxform.interop.transformation import Transform, Transformation, as_stage
from gradxform.matrices.choice import Matrices
from gradxform.numerics.dtypes import is_array
from gradxform.numerics.sharding import split_spec, without_repeats
from gradxform.optimizers.adafactor import Shrink
from gradxform.optimizers.regularizers import WeightDecay
from gradxform.toolkit.table import Description, Row, repeats
from gradxform.trees.arrays import as_arrays
from gradxform.trees.checks import float_leaves
from gradxform.trees.paths import FlatTree, PyTree
from gradxform.trees.settings import is_users


def describe(tx: Transform, params: PyTree) -> Description:
    """What `tx` will do to each leaf, and what its state will weigh, from shapes alone.

    A parameter may be a `jax.ShapeDtypeStruct`, with or without a sharding: nothing is allocated.
    The result prints as a table, and has the `rows` and `state_bytes` as data. Leaves that differ
    only by a number in their paths share a row. Of an optax transformation it shows only the size.

    >>> layer = {"kernel": jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)}
    >>> print(gx.describe(gx.adam(), {"layers": [layer] * 4}))
    path             count  shape       dtype     state    slots             rules
    layers/*/kernel  4      (512, 512)  bfloat16  8.39 MB  mu, nu (float32)  adam, learning_rate
    Parameters: 2.1 MB. State: 8.39 MB, or 8.00 bytes for each parameter.
    """
    stage, given = as_stage(tx), FlatTree.of(params)
    shapes = {p: x for p, x in given.leaves.items() if hasattr(x, "shape") or type(x) is float}
    shardings = {path: getattr(x, "sharding", None) for path, x in shapes.items()}
    if given.leaves and not shapes:
        raise TypeError(
            "`params` holds no array. Pass the parameters, or a `jax.ShapeDtypeStruct` for each, "
            "as `jax.eval_shape` returns."
        )
    found = []

    def inspect(arrays: dict[str, Any]) -> None:
        tree = given.build(arrays)
        if isinstance(tx, Rule | Transformation):
            state = boundary.init(stage, tree)
        else:  # by itself, optax keeps its own dtypes
            state = OptaxState(None, tx.init(tree))  # type: ignore[arg-type]
        found.append(_description(Plan.of(stage, FlatTree.of(as_arrays(tree))), state, shardings))

    jax.eval_shape(inspect, shapes)
    return found[0]


def _description(plan: Plan, state: Any, shardings: dict[str, Any]) -> Description:
    parts = list(plan.walk(state))
    leaves = {path: x for path, x in plan.flat.leaves.items() if x is not None}
    held, rules = collections.defaultdict(list), collections.defaultdict(list)
    for part in parts:
        for each in part.plan.stage.held(*part) if part.state is not None else ():
            held[each.path].append(each)
        for path, unit in _rules(part):
            rules[path].append(unit)
    rows: dict[Row, list[str]] = collections.defaultdict(list)
    for path in leaves:
        rows[_row(plan, path, rules[path], held[path], shardings[path])].append(path)
    position = {path: index for index, path in enumerate(leaves)}
    merged = [row for item in rows.items() for row in _merged(*item)]
    merged.sort(key=lambda row: position[row.paths[0]])
    offloaded = [x.stored for each in held.values() for x in each if x.storage.on_host]
    total = _nbytes(state)
    shared = total - sum(row.state_bytes for row in merged)  # counts, and arrays of no one leaf
    return Description(
        rows=merged,
        parameters=sum(x.size for x in float_leaves(plan.flat).values()),
        param_bytes=_nbytes(leaves),
        state_bytes=total,
        device_param_bytes=sum(
            _on_device(x, *_placement(shardings[p], x)) for p, x in leaves.items()
        ),
        device_state_bytes=shared + sum(row.device_bytes for row in merged),
        host_state_bytes=_nbytes(offloaded),
    )


def _rules(part: Part) -> list[tuple[str, Unit | None]]:
    """Each leaf's units in one stage. `None` stands for an optax transformation."""
    if isinstance(part.plan.stage, OptaxStage):
        return [(path, None) for path in part.plan.leaves]
    return [item for units in part.plan.units for item in units.items()]


def _row(plan: Plan, path: str, rules: list[Unit | None], held: list[Held], sharding: Any) -> Row:
    """The row of one leaf, without its path."""
    x, leaf, units = plan.flat.leaves[path], plan.leaves.get(path), list(filter(None, rules))
    decays = [unit.rule.rate for unit in units if isinstance(unit.rule, WeightDecay)]
    decays += [unit.rule.weight_decay_rate for unit in units if isinstance(unit.rule, Shrink)]
    return Row(
        path="",
        paths=(),
        shape=x.shape,
        dtype=str(x.dtype),
        rules=tuple("optax" if unit is None else _name(unit) for unit in rules),
        decay="schedule" if any(map(callable, decays)) else sum(map(float, decays)),
        matrix=next((unit.shape for unit in units if unit.matrix), None),
        reason=_reason(units),
        frozen=True if leaf is None else leaf.first_step or False,
        slots=tuple((each.name, str(each.stored.format)) for each in held),
        state_bytes=_nbytes([each.stored for each in held]),
        device_bytes=sum(_device_bytes(each, *_placement(sharding, x)) for each in held),
    )


def _name(unit: Unit) -> str:
    """`adam` for `ScaleByAdam`. A user's rule keeps its name."""
    name = type(unit.rule).__name__
    words = re.findall("[A-Z][^A-Z]*", name.removeprefix("ScaleBy"))
    return name if is_users(unit.rule) else "_".join(words).lower()


def _reason(units: list[Unit]) -> str:
    """Why a leaf is a matrix or not, if any of its rules tells the two apart."""
    for unit in units:
        if unit.kernel:
            return "a bias, as one more row of its kernel"
        if isinstance(mask := unit.rule.mask, Matrices):
            return unit.leaf.tree.cached(mask.classify)[unit.leaf.path].reason
    return ""


def _merged(row: Row, paths: list[str]) -> list[Row]:
    """One row for those of some alike leaves whose paths differ only in their numbers."""
    return [
        dataclasses.replace(
            row,
            path=name,
            paths=tuple(group),
            state_bytes=len(group) * row.state_bytes,
            device_bytes=len(group) * row.device_bytes,
        )
        for name, group in repeats(paths)
    ]


def _nbytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree) if is_array(x))


def _placement(sharding: Any, param: Any) -> tuple[Any, tuple[Any, ...]]:
    """A parameter's mesh, and the mesh axes that split each of its dimensions."""
    if not isinstance(sharding, jax.NamedSharding):
        return jax.sharding.get_abstract_mesh(), (None,) * param.ndim
    return sharding.mesh, (*sharding.spec, *[None] * (param.ndim - len(sharding.spec)))


def _device_bytes(held: Held, mesh: Any, spec: tuple[Any, ...]) -> int:
    """A slot is sharded like the same axes of its parameter, and then over any replicas."""
    data, scale = held.stored
    if held.storage.on_host and data.ndim:
        return 0
    spec = without_repeats([None if axis is None else spec[axis] for axis in held.axes])
    if axis := held.storage.axis:
        spec = split_spec(data.shape, spec, mesh, axis, held.storage.first_split)
    return sum(_on_device(x, mesh, spec) for x in (data, scale) if x is not None)


def _on_device(x: Any, mesh: Any, spec: tuple[Any, ...]) -> int:
    shards = (math.prod(mesh.shape[name] for name in jax.tree.leaves(entry)) for entry in spec)
    sizes = (-(-size // count) for size, count in zip(x.shape, shards, strict=False))
    return math.prod(sizes) * x.dtype.itemsize
