"""The memory of a whole step of an 8B Llama on H100s: `python -m benchmarks.cuda.llama_8b`.

With `--largest` it finds the deepest such model that fits each card, in about ten minutes.
"""

import argparse
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import gradxform as gx
from benchmarks import report
from benchmarks.cuda import hlo, target
from benchmarks.recipes import LR, clipped
from examples.llama_model import Llama

MODEL = Llama(vocabulary=128_256, layers=32, width=4096, hidden=14_336, heads=32, kv_heads=8)
MODEL_32B = Llama(vocabulary=128_256, layers=64, width=5120, hidden=27_648, heads=40, kv_heads=8)
TOKENS = 2048  # on each device


class Recipe(NamedTuple):
    tx: Any
    dtype: str = "bfloat16"
    is_fused: bool = True


class Counts(NamedTuple):
    parameters: int
    gigabytes: float  # on one device: parameters, state, gradients, activations and other scratch
    scratch: float  # bytes for each parameter
    matmul: float


OPTAX = "optax's clip + AdamW, float32"
RECIPES = {
    OPTAX: Recipe(clipped.theirs, "float32", is_fused=False),
    "AdamW, float32": Recipe(gx.adamw(LR), "float32"),
    "AdamW, 8 bits": Recipe(gx.compress(gx.adamw(LR), 8)),
    "clip + AdamW, 8 bits": Recipe(gx.compress(clipped.ours, 8)),
    "Muon, 8 bits": Recipe(gx.compress(gx.muon(LR), 8)),
    "auto, 8 bits": Recipe(gx.compress(gx.auto(10_000, pretrained=False), 8)),
    "Adafactor, per_layer": Recipe(gx.adafactor(LR, per_layer=True)),
}


@functools.cache
def measure(
    recipe: Recipe, model: Llama = MODEL, devices: int = 1, is_split: bool = False
) -> Counts:
    """Compile a step. With `is_split`, each layer's parameters are sharded over the devices."""

    def place(x: Any) -> Any:
        is_matrix = x.ndim > 1 and x.shape[-2] >= model.width  # and not a stack of gains
        spec = jax.P(*[None] * (x.ndim - 2), "data") if is_split and is_matrix else jax.P()
        return target.place(x, devices, spec)

    params = jax.tree.map(
        place, jax.eval_shape(lambda: model.init(jax.random.key(0), recipe.dtype))
    )
    tokens = jax.ShapeDtypeStruct((devices, TOKENS + 1), jnp.int32)
    tokens = target.place(tokens, devices, jax.P("data"))
    if recipe.is_fused:
        program = target.compile_fused(recipe.tx, params, tokens, model.loss)
    else:
        program = target.compile_step(recipe.tx, params, tokens, jax.grad(model.loss))
    memory, size = program.memory_analysis(), sum(x.size for x in jax.tree.leaves(params))
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    peak = memory.argument_size_in_bytes + new_outputs + memory.temp_size_in_bytes
    matmul = hlo.count(hlo.parse(program)).matmul
    return Counts(size, peak / 1e9, memory.temp_size_in_bytes / size, matmul)


def largest(recipe: Recipe, gigabytes: int, devices: int = 1) -> str:
    """The deepest model of this width that fits. A straight line gives the first depth to try."""

    def at(layers: int) -> Counts:
        return measure(recipe, MODEL._replace(layers=layers), devices, devices > 1)

    slope = (at(64).gigabytes - at(32).gigabytes) / 32
    layers = 32 + int((gigabytes - at(32).gigabytes) // slope)
    while layers > 1 and (excess := at(layers).gigabytes - gigabytes) > 0:
        layers -= int(excess // slope) + 1
    return f"{at(layers).parameters / 1e9:.1f}B" if layers > 1 else "none"


def print_peaks() -> None:
    report.header("GB", "Plain", "Fused", "Scratch, bytes", "Matmul, over plain", "Each of eight")
    print_row(OPTAX, f"{measure(RECIPES[OPTAX]).gigabytes:.1f}")
    for name, recipe in list(RECIPES.items())[1:]:
        sharded = recipe._replace(tx=gx.shard_state(recipe.tx, "data"))
        print_row(name, *compared(recipe, MODEL), f"{measure(sharded, MODEL, 8).gigabytes:.1f}")
    print_row("The same, 32B", *compared(recipe, MODEL_32B))
    unrolled = MODEL._replace(layers=8, is_scanned=False)
    for name in "AdamW, 8 bits", "clip + AdamW, 8 bits":
        print_row(f"{name}, 8 unrolled layers", *compared(RECIPES[name], unrolled))


def compared(recipe: Recipe, model: Llama) -> list[str]:
    plain, fused = measure(recipe._replace(is_fused=False), model), measure(recipe, model)
    peaks = [f"{counts.gigabytes:.1f}" for counts in (plain, fused)]
    return [*peaks, f"{fused.scratch:.2f}", f"{fused.matmul / plain.matmul:.2f}"]


def print_row(*cells: str) -> None:
    report.row(*cells, *[""] * (6 - len(cells)))


def print_largest() -> None:
    report.header("Largest model", "24 GB", "40 GB", "80 GB", "Eight of 80 GB, sharded")
    for name, recipe in RECIPES.items():
        report.row(name, *(largest(recipe, size) for size in (24, 40, 80)), largest(recipe, 80, 8))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", action="store_true")
    print_largest() if parser.parse_args().largest else print_peaks()
