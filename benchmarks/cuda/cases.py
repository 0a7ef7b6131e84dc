"""The recipes and trees to compile, and what is measured of each pair."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

import gradxform as gx
from benchmarks import trees
from benchmarks.cuda import hlo, target
from benchmarks.recipes import LR, RECIPES, clipped
from examples.llama_model import Llama


class Setup(NamedTuple):
    tx: Any
    dtype: str = "float32"
    devices: int = 1
    sharded_params: bool = False
    period: int = 1  # the number of calls for each run of its conditional block


class Measured(NamedTuple):
    """One device's counts for one call. Bytes and FLOPs are for each parameter."""

    bytes: float
    kernels: float
    matmul: float
    collectives: float
    waits: float
    state: float
    scratch: float


def _pair(name: str, **settings: Any) -> tuple[Setup, Setup]:
    return Setup(RECIPES[name].ours, **settings), Setup(RECIPES[name].theirs, **settings)


_adamw, _muon = Setup(clipped.theirs), Setup(RECIPES["muon"].theirs)
_soap = RECIPES["soap"].ours

# Ours, then optax's. It has no SOAP, so its Muon stands beside ours. Its float32 stands beside our
# bfloat16, since it does not round stochastically. On replicas it repeats what one device does.
CASES = {
    "adamw": _pair("adamw"),
    "clip": _pair("clip+adamw"),
    "noise": _pair("clip+noise+adamw"),
    "guard": _pair("skip_nonfinite"),
    "accumulate": (
        Setup(RECIPES["accumulate"].ours, period=8),
        Setup(RECIPES["accumulate"].theirs),
    ),
    "16-bit": (Setup(gx.compress(clipped.ours, 16), "bfloat16"), _adamw),
    "8-bit": (Setup(gx.compress(clipped.ours, 8), "bfloat16"), _adamw),
    "muon": _pair("muon"),
    "soap": (Setup(_soap, period=RECIPES["soap"].window), _muon),
    "auto": _pair("auto"),
    "sharded-params": _pair("skip_nonfinite", devices=8, sharded_params=True),
    "sharded-state": (Setup(gx.shard_state(clipped.ours, "data"), devices=8), _adamw),
    "sharded-muon": (Setup(gx.shard_state(gx.muon(LR), "data"), devices=8), _muon),
    "sharded-soap": (
        Setup(gx.shard_state(_soap, "data"), devices=8, period=RECIPES["soap"].window),
        _muon,
    ),
    "monitor": _pair("monitor"),
    "offload": (Setup(gx.offload(clipped.ours)), _adamw),
}


def llama(layers: int, scanned: bool = False) -> trees.Shapes:
    """With 8 layers it has 115 million parameters, 22% of them in the embedding at any depth."""
    model = Llama(3072 * layers, layers, width=1024, hidden=2816, heads=8, kv_heads=2)
    stack = (layers,) * scanned
    layer = {name: {"kernel": (*stack, *shape)} for name, shape in model.kernel_shapes().items()}
    layer |= {name: {"scale": (*stack, model.width)} for name in ("norm_0", "norm_1")}
    names = ["layers"] if scanned else [f"layer_{index}" for index in range(layers)]
    return {"embed": (model.vocabulary, model.width)} | dict.fromkeys(names, layer)


TREES: dict[str, Callable[[], trees.Shapes]] = {
    "llama": lambda: llama(8),
    "scanned": lambda: llama(8, scanned=True),
    "resnet": trees.resnet18,
    "1000-leaves": lambda: trees.small_leaves(1000),
}


@functools.cache
def measure(setup: Setup, tree: str) -> Measured:
    def abstract(shape: tuple[int, ...]) -> Any:
        is_split = setup.sharded_params and shape[0] % setup.devices == 0
        spec = jax.P("data") if is_split else jax.P()
        return target.place(jax.ShapeDtypeStruct(shape, setup.dtype), setup.devices, spec)

    params = trees.fill(TREES[tree](), abstract)
    program = target.compile_update(setup.tx, params)
    size = sum(x.size for x in jax.tree.leaves(params))
    counts = hlo.count(hlo.parse(program), setup.period)
    return Measured(
        counts.bytes / size,
        counts.kernels,
        counts.matmul / size,
        counts.collectives,
        counts.waits,
        _state_on_device(setup.tx, params, program) / size,
        program.memory_analysis().temp_size_in_bytes / size,
    )


def _state_on_device(tx: Any, params: Any, program: Any) -> int:
    def nbytes(x: Any, sharding: Any, is_offloaded: bool) -> int:
        return 0 if is_offloaded else x.dtype.itemsize * math.prod(sharding.shard_shape(x.shape))

    offloaded = target.is_offloaded(tx, params)
    state, shardings = program.out_info[1], program.output_shardings[1]
    return sum(jax.tree.leaves(jax.tree.map(nbytes, state, shardings, offloaded)))
