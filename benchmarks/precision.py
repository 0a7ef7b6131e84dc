"""What half precision and compressed state cost and save: `python -m benchmarks.precision`."""

import functools
import multiprocessing
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradxform as gx
from benchmarks import language_model as lm
from benchmarks import report
from benchmarks.callers import step
from benchmarks.trees import TREES, fill

SEEDS, STEPS = range(3), 1000
USUAL = optax.warmup_cosine_decay_schedule(0.0, 3e-3, 50, STEPS)
SMALL = 3e-5

SETUPS: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "optax, float32": (jnp.float32, optax.adamw),
    "optax, bfloat16": (jnp.bfloat16, optax.adamw),
    "gradxform, bfloat16": (jnp.bfloat16, gx.adamw),
    "gradxform, bfloat16, 16-bit state": (jnp.bfloat16, lambda lr: gx.compress(gx.adamw(lr), 16)),
    "gradxform, bfloat16, 8-bit state": (jnp.bfloat16, lambda lr: gx.compress(gx.adamw(lr), 8)),
}


def train(tx: Any, dtype: Any, starts: list[Any], steps: int, first_seed: int) -> list[Any]:
    """Train from each start. All set-ups begin with the same values: those of bfloat16."""
    run, ends = lm.trainer(tx), []
    for seed, start in enumerate(starts, first_seed):
        params = optax.tree.cast(optax.tree.cast(start, jnp.bfloat16), dtype)
        ends.append(run((params, tx.init(params)), lm.batches(seed, steps))[0])
    return ends


def summary(models: list[Any]) -> str:
    losses = [float(lm.validation_loss(params)) for params in models]
    return f"{np.mean(losses):.3f} ± {np.std(losses, ddof=1):.3f}"


def memory(name: str) -> tuple[str, str]:
    """Bytes per parameter in a 124M transformer's arrays, and the process's peak memory."""
    dtype, make = SETUPS[name]
    tx, shapes = make(SMALL), TREES["transformer-124M"]()
    create = jax.jit(lambda: fill(shapes, lambda shape: jnp.full(shape, 0.5, dtype)))
    params = jax.eval_shape(create)
    run = jax.jit(functools.partial(step, tx), donate_argnums=0)
    run = run.lower((params, jax.eval_shape(tx.init, params)), params).compile()
    params, grads = create(), create()
    carry = params, tx.init(params)
    for _ in range(3):
        carry = jax.block_until_ready(run(carry, grads))
    held = sum(x.nbytes for x in jax.tree.leaves((carry, grads))) / optax.tree.size(grads)
    return f"{held:.2f}", f"{peak_bytes() / 1e6:.0f}"


def peak_bytes() -> int:
    """Linux's record of the most memory that this process has had resident."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def main() -> None:
    fresh = [lm.init(seed) for seed in SEEDS]
    pretrained = train(optax.adamw(USUAL), jnp.float32, fresh, STEPS // 2, first_seed=100)
    print(f"Validation loss before fine-tuning: {summary(pretrained)}")
    report.header(
        "Set-up", "Bytes per parameter", "Peak MB", "Loss from scratch", "Loss fine-tuned"
    )
    for name, (dtype, make) in SETUPS.items():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            sizes = pool.apply(memory, [name])
        plans = (USUAL, fresh), (SMALL, pretrained)
        losses = [summary(train(make(lr), dtype, starts, STEPS, 0)) for lr, starts in plans]
        report.row(name, *sizes, *losses)


if __name__ == "__main__":
    main()
