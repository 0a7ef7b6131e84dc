"""`fused_step` beside the plain step, on a Llama of 545M parameters: `python -m benchmarks.fused`.

Each step has a process of its own, whose peak memory is measured. The two take turns.
"""

import argparse
import multiprocessing
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp

import gradxform as gx
from benchmarks import report
from benchmarks.precision import peak_bytes
from benchmarks.recipes import LR, clipped
from examples.llama_model import Llama

MODEL = Llama(vocabulary=32_000, layers=18, width=1536, hidden=4096, heads=12, kv_heads=3)
TOKENS, ROUNDS = 128, 3
RECIPES = {
    "adamw": (gx.adamw(LR), "float32"),
    "clip": (clipped.ours, "float32"),
    "8-bit": (gx.compress(gx.adamw(LR), 8), "bfloat16"),
    "adafactor": (gx.adafactor(LR, per_layer=True), "float32"),
}

_run: dict[str, Any] = {}  # in a worker: its compiled step, and that step's arguments


def start(name: str, is_fused: bool) -> float:
    """Compile a step, and return the seconds that took."""
    tx, dtype = RECIPES[name]

    def plain(params: Any, state: Any, tokens: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(MODEL.loss)(params, tokens)
        updates, state = tx.update(grads, state, params)
        return gx.apply_updates(params, updates), state, loss

    def create() -> Any:  # drawing random weights would take more memory than the step
        shapes = jax.eval_shape(lambda: MODEL.init(jax.random.key(0), dtype))
        return jax.tree.map(lambda x: jnp.full(x.shape, 0.01, dtype), shapes)

    params, tokens = jax.eval_shape(create), jnp.arange(TOKENS + 1)[None]
    step = jax.jit(gx.fused_step(MODEL.loss, tx) if is_fused else plain, donate_argnums=(0, 1))
    state = jax.eval_shape(tx.init, params)
    began = time.perf_counter()
    _run["step"] = step.lower(params, state, tokens).compile()
    seconds = time.perf_counter() - began
    params = jax.jit(create)()
    _run["args"] = jax.block_until_ready((params, tx.init(params), tokens))
    return seconds


def advance() -> float:
    began = time.perf_counter()
    params, state, _ = jax.block_until_ready(_run["step"](*_run["args"]))
    _run["args"] = params, state, _run["args"][2]
    return time.perf_counter() - began


def measure(name: str) -> list[str]:
    context = multiprocessing.get_context("spawn")
    with context.Pool(1) as plain, context.Pool(1) as fused:
        workers = plain, fused
        compiling = [worker.apply(start, (name, worker is fused)) for worker in workers]
        rounds = [[worker.apply(advance) for worker in workers] for _ in range(1 + ROUNDS)][1:]
        peaks = [worker.apply(peak_bytes) / 1e9 for worker in workers]
    seconds = [statistics.median(each) for each in zip(*rounds, strict=True)]
    return ["{:.1f} / {:.1f}".format(*pair) for pair in (peaks, seconds, compiling)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    names = parser.parse_args().recipes
    report.header("Plain / fused", "Peak GB", "Step, seconds", "Compiling, seconds")
    for name in names:
        report.row(name, *measure(name))


if __name__ == "__main__":
    main()
