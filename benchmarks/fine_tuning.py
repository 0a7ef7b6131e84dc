"""Fine-tune pretrained models with `auto` and with AdamW at several rates.

Run as `python -m benchmarks.fine_tuning`. It downloads two models, and needs the `examples` and
`fine-tune` extras.
"""

import argparse
import functools
import math
import time
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradxform as gx
from benchmarks import report
from benchmarks.race.contestants import CONTESTANTS
from benchmarks.race.search import best_rate
from benchmarks.race.workloads.base import cross_entropy, dense, layer
from examples import digits, gpt2, resnet

STEPS, RATES_TRIED = 30, 4


class Task(NamedTuple):
    params: Any
    frozen: Any
    loss: Callable[[Any, Any, Any], jax.Array]  # of the parameters, the frozen arrays and a batch
    training: Sequence[Any]
    validation: Sequence[Any]
    pretrained: Any  # the argument of `auto`
    rate: float  # where the search for AdamW's rate begins


def full() -> Task:
    """All of distilgpt2, on Python's manual, with two passages of 64 tokens in each step."""
    params, tokenizer, heads = gpt2.load("distilbert/distilgpt2")
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    tokens = np.array(tokenizer.encode("\n".join(dict.fromkeys(paragraphs))).ids, np.int32)
    passages = np.random.default_rng(0).permutation(
        tokens[: len(tokens) // 65 * 65].reshape(-1, 65)
    )
    validation = passages[-32:].reshape(4, 8, 65)
    training = passages[: 2 * STEPS].reshape(STEPS, 2, 65)

    def loss(params: Any, frozen: None, batch: Any) -> jax.Array:
        return gpt2.loss(params, batch, heads)

    return Task(params, None, loss, training, validation, pretrained=True, rate=2e-4)


def lora() -> Task:
    """The same, through adapters of rank 8 on every matrix of the blocks."""
    task, rank, adapters = full(), 8, {}
    for index, (name, weight) in enumerate(sorted(task.params.items())):
        if name.startswith("h.") and weight.ndim == 2:
            inputs, outputs = weight.shape
            down = jax.random.normal(jax.random.key(index), (inputs, rank)) / math.sqrt(inputs)
            adapters[name] = {"lora_a": down, "lora_b": jnp.zeros((rank, outputs))}

    def loss(adapters: Any, weights: Any, batch: Any) -> jax.Array:
        adapted = {key: weights[key] + a["lora_a"] @ a["lora_b"] for key, a in adapters.items()}
        return task.loss(weights | adapted, None, batch)

    return task._replace(params=adapters, frozen=task.params, loss=loss, rate=4e-3)


def new_head() -> Task:
    """All of ResNet-18 and a new head, on enlarged digits, with 32 in each step."""
    body, statistics = resnet.load("timm/resnet18.a1_in1k")
    params = {"body": body, "head": layer(jax.random.key(0), resnet.FEATURES, 10)}
    training, validation, _ = digits.load()

    def loss(params: Any, statistics: Any, batch: Any) -> jax.Array:
        pixels, labels = batch
        images = jax.image.resize(pixels.reshape(-1, 8, 8, 1), (len(pixels), 48, 48, 3), "linear")
        features = resnet.features(params["body"], statistics, 4 * images - 2)
        return cross_entropy(dense(params["head"], features), labels).mean()

    batches = [[array[32 * i : 32 * (i + 1)] for array in training] for i in range(STEPS)]
    return Task(params, statistics, loss, batches, [validation], pretrained="body/*", rate=4e-4)


TASKS = {"full": full, "lora": lora, "new-head": new_head}


def fine_tuner(task: Task, make: Callable[[float], Any]) -> Callable[[float], float]:
    """A function from a rate, which `make` turns into an optimizer, to the validation loss."""

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def apply(rate: float, params: Any, state: Any, grads: Any) -> Any:
        updates, state = make(rate).update(grads, state, params)
        return optax.apply_updates(params, updates), state

    gradient, loss = jax.jit(jax.grad(task.loss)), jax.jit(task.loss)

    def fine_tune(rate: float) -> float:
        params, state = jax.tree.map(jnp.copy, task.params), make(rate).init(task.params)
        for batch in task.training:
            params, state = apply(rate, params, state, gradient(params, task.frozen, batch))
        return float(np.mean([loss(params, task.frozen, batch) for batch in task.validation]))

    return fine_tune


def compare(name: str, optimizers: list[str], scales: list[float]) -> None:
    task = TASKS[name]()

    def reported(label: str, fine_tune: Callable[[float], float], rate: float) -> float:
        began, loss = time.process_time(), fine_tune(rate)
        report.row(name, label, f"{rate:.2g}", f"{loss:.4f}", f"{time.process_time() - began:.0f}")
        return loss

    if "adamw" in optimizers:
        adamw = fine_tuner(task, lambda rate: CONTESTANTS["adamw"].make(rate, STEPS))
        best_rate(functools.partial(reported, "AdamW", adamw), task.rate, RATES_TRIED)
    if "auto" in optimizers:
        auto = fine_tuner(task, lambda s: gx.auto(STEPS, pretrained=task.pretrained, scale=s))
        for scale in scales:
            reported("gx.auto", auto, scale)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fine_tuning", description=__doc__)
    optimizers = ["adamw", "auto"]
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--optimizers", nargs="+", choices=optimizers, default=optimizers)
    parser.add_argument("--scales", nargs="+", type=float, default=[1.0], help="for `auto`")
    options = parser.parse_args()
    report.header("Task", "Optimizer", "Rate or scale", "Validation loss", "CPU seconds")
    for name in options.tasks:
        compare(name, options.optimizers, options.scales)


if __name__ == "__main__":
    main()
