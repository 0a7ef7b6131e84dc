"""Fine-tune distilgpt2, and compress the run half way: `python -m examples.fine_tune TEXT_FILE`.

The first half runs with optax in float32. The second half runs twice: unbroken, and converted to
bfloat16 weights with 8-bit state, which Orbax saves and restores. Needs the `fine-tune` extra.
"""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from tqdm import tqdm

import gradxform as gx
from examples import gpt2

MODEL = "distilbert/distilgpt2"
TABLE = "wte.weight"

gradient = jax.jit(jax.value_and_grad(gpt2.loss), static_argnums=2)
loss = jax.jit(gpt2.loss, static_argnums=2)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def apply(tx: Any, params: gpt2.Params, state: Any, grads: gpt2.Params) -> Any:
    updates, state = tx.update(grads, state, params)
    return gx.apply_updates(params, updates), state


class Comparison:
    """Adam's updates from 8-bit state against those from optax's, on the same gradients."""

    exact, packed = optax.scale_by_adam(), gx.compress(gx.scale_by_adam(), bits=8)

    def __init__(self, params: gpt2.Params) -> None:
        self.states = self.exact.init(params), self.packed.init(params)

    def add(self, grads: gpt2.Params) -> None:
        self.states, self.errors, self.moved = self._step(self.states, grads)

    @staticmethod
    @functools.partial(jax.jit, donate_argnums=0)
    def _step(states: Any, grads: gpt2.Params) -> Any:
        exact, exact_state = Comparison.exact.update(grads, states[0])
        packed, packed_state = Comparison.packed.update(grads, states[1])
        norm = jnp.linalg.norm
        errors = jax.tree.map(lambda a, b: norm(a - b) / norm(b), packed, exact)
        return (exact_state, packed_state), errors, (packed[TABLE] != 0).mean(1)


def save_and_restore(run: Any) -> Any:
    template = jax.tree.map(ocp.utils.to_shape_dtype_struct, run)
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder) / "run", run)
        checkpointer.wait_until_finished()
        return checkpointer.restore(Path(folder) / "run", template)


def megabytes(tree: Any) -> int:
    return round(sum(x.nbytes for x in jax.tree.leaves(tree)) / 1e6)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=2, help="sequences in a step")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--rate", type=float, default=1e-4)
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    if args.steps < 2 or args.batch < 1 or not 1 <= args.length <= 1024:
        parser.error("give at least 2 steps, and at least 1 sequence of 1 to 1,024 tokens")
    return args


def batches(tokens: list[int], args: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    """One batch for each step, and up to 16 others for validation."""
    width = args.length + 1
    count = len(tokens) // (args.batch * width)
    if count < 2:
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, too few for two batches.")
    rows = np.array(tokens[: count * args.batch * width], np.int32).reshape(-1, width)
    shuffled = np.random.default_rng(0).permutation(rows).reshape(count, args.batch, width)
    held_out, rest = np.split(shuffled, [min(16, max(1, count // 10))])
    return rest[np.arange(args.steps) % len(rest)], held_out


def main() -> None:
    args = arguments()
    params, tokenizer, heads = gpt2.load(MODEL)
    training, held_out = batches(tokenizer.encode(args.text.read_text(encoding="utf-8")).ids, args)
    first, second = np.array_split(training, 2)

    def validate(name: str, params: gpt2.Params) -> None:
        value = np.mean([loss(params, batch, heads) for batch in held_out])
        print(f"Validation loss, {name}: {value:.4f}", flush=True)

    def train(name: str, tx: Any, run: Any, data: np.ndarray, comparison: Any = None) -> Any:
        for batch in (progress := tqdm(data, name)):
            value, grads = gradient(run[0], batch, heads)
            if comparison:
                comparison.add(grads)
            run = apply(tx, *run, grads)
            progress.set_postfix(loss=f"{value:.3f}")
        validate(name, run[0])
        return run

    old = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(args.rate))
    new = gx.compress(gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(args.rate)), bits=8)
    comparison = Comparison(params)
    validate("pretrained", params)
    run = train("float32, half way", old, (params, old.init(params)), first, comparison)

    half = optax.tree.cast(run[0], jnp.bfloat16)
    resumed = save_and_restore((half, gx.convert(run[1], new, half)))
    print(f"Weights and state: {megabytes(run)} MB before, {megabytes(resumed)} MB converted")

    train("float32, unbroken", old, run, second, comparison)
    train("bfloat16 with 8-bit state", new, resumed, second)

    print("Relative error of 8-bit Adam's last update:")
    for name, error in comparison.errors.items():
        print(f"  {name:<24}{error:6.1%}")
    unused = np.delete(np.asarray(comparison.moved), np.unique(training))
    print(f"Entries that it moves in {len(unused):,} unused rows of {TABLE}: {unused.mean():.1%}")


if __name__ == "__main__":
    main()
