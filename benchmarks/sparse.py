"""A whole training step on an embedding table, with row-sparse and with dense gradients.

`python -m benchmarks.sparse --help`. With the `torch` extra, it times PyTorch too.
"""

import argparse
import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradxform as gx
from benchmarks import report
from benchmarks.callers import DONATE, Runner, step
from benchmarks.recipes import LR
from benchmarks.timing import race

WIDTH, LOOKUPS = 32, 4096
OPTIMIZERS = {
    "adam": (gx.adam(LR), optax.adam(LR), "SparseAdam"),
    "adagrad": (gx.adagrad(LR), optax.adagrad(LR), "Adagrad"),
    "sgd": (gx.sgd(LR), optax.sgd(LR), "SGD"),
    "adam-8bit": (gx.compress(gx.adam(LR), 8), optax.adam(LR), "SparseAdam"),
}


def loss(table: Any, batch: Any) -> Any:
    ids, targets = batch
    return ((table[ids] - targets) ** 2).mean()


def jax_runner(tx: Any, value_and_grad: Any, rows: int, batch: Any) -> Runner:
    def train(carry: Any, batch: Any) -> Any:
        return step(tx, carry, value_and_grad(loss)(carry[0], batch)[1])

    table = jnp.full((rows, WIDTH), 0.1)
    return Runner(train, (table, tx.init(table)), jax.device_put(batch), DONATE)


def pytorch_runner(name: str, rows: int, batch: Any) -> Callable[[], None]:
    import torch

    table = torch.full((rows, WIDTH), 0.1, requires_grad=True)
    optimizer, (ids, targets) = getattr(torch.optim, name)([table], LR), map(torch.tensor, batch)

    def train() -> None:
        optimizer.zero_grad()
        ((torch.nn.functional.embedding(ids, table, sparse=True) - targets) ** 2).mean().backward()
        optimizer.step()

    return train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[3_000, 10_000, 100_000, 2_000_000])
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    args, has_torch = parser.parse_args(), importlib.util.find_spec("torch") is not None
    peers = ["optax", *["PyTorch"] * has_torch]
    report.header("Optimizer", "Rows", "ms", "Scratch kB", *(f"Speed against {p}" for p in peers))
    sparse = functools.partial(gx.value_and_sparse_grad, pattern="*")
    for name, rows in itertools.product(args.optimizers, args.rows):
        (ours, theirs, torch_name), rng = OPTIMIZERS[name], np.random.default_rng(0)
        ids = rng.permutation(rows)[np.int64(rows ** rng.random(LOOKUPS)) - 1]  # Zipf's law
        batch = np.int32(ids), rng.standard_normal((LOOKUPS, WIDTH), np.float32)
        runner = jax_runner(ours, sparse, rows, batch)
        rivals = [functools.partial(jax_runner, theirs, jax.value_and_grad)]
        rivals += [functools.partial(pytorch_runner, torch_name)] * has_torch
        results = [race([runner, make(rows, batch)]) for make in rivals]
        time, scratch = report.milliseconds(results[-1].seconds[0]), runner.scratch_bytes // 1000
        report.row(name, rows, time, scratch, *(f"{result.ratios[1]:.3g}x" for result in results))


if __name__ == "__main__":
    main()
