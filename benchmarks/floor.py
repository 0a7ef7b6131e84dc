"""AdamW beside PyTorch's fused kernel and the memory-bandwidth floor: `python -m benchmarks.floor`.

A float32 step reads four arrays and writes three: 28 bytes for each parameter. The floor is the
time to move that many at the rate of an in-place `a += 1`, which moves 8. A clip adds 4.
"""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from benchmarks import report
from benchmarks.callers import DONATE, Runner, donated
from benchmarks.recipes import LR, RECIPES
from benchmarks.timing import race
from benchmarks.trees import TREES, random_tree


def pytorch(params: Any, grads: Any, clip: bool) -> Callable[[], None]:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    leaves = []
    for param, grad in zip(jax.tree.leaves(params), jax.tree.leaves(grads), strict=True):
        leaves.append(torch.tensor(np.asarray(param), device=device, requires_grad=True))
        leaves[-1].grad = torch.tensor(np.asarray(grad), device=device)
    optimizer = torch.optim.AdamW(leaves, LR, weight_decay=1e-4, fused=True)

    def step() -> None:
        if clip:
            torch.nn.utils.clip_grad_norm_(leaves, 1.0, foreach=True)
        optimizer.step()
        torch.get_device_module(device).synchronize()

    return step


def increment(tree: Any, _: None) -> Any:
    return jax.tree.map(lambda x: x + 1, tree)


def main() -> None:
    has_torch = importlib.util.find_spec("torch") is not None  # the `torch` extra
    peers = ["gradxform ms", "optax ms", *["PyTorch ms"] * has_torch]
    report.header("Recipe", "Tree", *peers, "Floor ms", "Bandwidth GB/s")
    for tree in ("resnet", "transformer-23M", "transformer-124M"):
        params, grads = (random_tree(TREES[tree](), seed) for seed in (0, 1))
        for name, size in ("adamw", 28), ("clip+adamw", 32):
            runners = [donated(tx, params, grads) for tx in RECIPES[name][:2]]
            runners += [pytorch(params, grads, name != "adamw")] if has_torch else []
            # Four trees, so that no more of them stays in the cache than of a step's arrays.
            runners.append(Runner(increment, [params] * 4, None, DONATE))
            *seconds, stream = race(runners).seconds
            times = map(report.milliseconds, [*seconds, stream * size / 32])
            report.row(name, tree, *times, f"{32e-9 * optax.tree.size(params) / stream:.0f}")


if __name__ == "__main__":
    main()
