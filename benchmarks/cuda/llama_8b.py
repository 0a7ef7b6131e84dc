"""The memory of a whole step of an 8B Llama on H100s: `python -m benchmarks.cuda.llama_8b`."""

import jax
import jax.numpy as jnp

import gradxform as gx
from benchmarks import report
from benchmarks.cuda import target
from benchmarks.cuda.cases import Setup
from benchmarks.recipes import LR, clipped
from examples.llama_model import Llama

MODEL = Llama(vocabulary=128_256, layers=32, width=4096, hidden=14_336, heads=32, kv_heads=8)
TOKENS = 2048  # on each device

_muon = gx.chain(gx.clip_by_global_norm(1.0), gx.muon(LR))
RECIPES = {
    "optax's AdamW, float32": Setup(clipped.theirs),
    "AdamW, float32": Setup(clipped.ours),
    "AdamW, bfloat16, 16-bit state": Setup(gx.compress(clipped.ours, 16), "bfloat16"),
    "AdamW, bfloat16, 8-bit state": Setup(gx.compress(clipped.ours, 8), "bfloat16"),
    "Muon, bfloat16, 8-bit state": Setup(gx.compress(_muon, 8), "bfloat16"),
}


def peak_gigabytes(setup: Setup) -> float:
    """What one device holds: parameters, state, gradients, activations and other scratch."""
    shapes = jax.eval_shape(lambda: MODEL.init(jax.random.key(0), setup.dtype))
    tokens = jax.ShapeDtypeStruct((setup.devices, TOKENS + 1), jnp.int32)
    params = target.place(shapes, setup.devices)
    tokens = target.place(tokens, setup.devices, jax.P("data"))
    memory = target.compile_step(setup.tx, params, tokens, jax.grad(MODEL.loss)).memory_analysis()
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return (memory.argument_size_in_bytes + new_outputs + memory.temp_size_in_bytes) / 1e9


def main() -> None:
    report.header("With a clip", "GB on one H100", "GB on each of eight")
    for name, setup in RECIPES.items():
        tx = setup.tx if name.startswith("optax") else gx.shard_state(setup.tx, "data")
        setups = setup, setup._replace(tx=tx, devices=8)
        report.row(name, *(f"{peak_gigabytes(setup):.1f}" for setup in setups))


if __name__ == "__main__":
    main()
