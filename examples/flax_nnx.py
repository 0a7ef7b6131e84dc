"""Groups, a schedule, accumulation and resuming, in Flax NNX: `python -m examples.flax_nnx`.

Each run trains ten more epochs from the latest checkpoint in `output/nnx`.
"""

from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import gradxform as gx
from examples import digits


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> None:
    def loss(model: nnx.Module) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    optimizer.update(model, nnx.grad(loss)(model), weight=len(y))


def main() -> None:
    (x, y), (x_validation, y_validation), _ = digits.load()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs))

    rate = optax.exponential_decay(0.01, transition_steps=200, decay_rate=0.5)
    by_kind = gx.groups({"*/bias": gx.adam(rate), "*": gx.adamw(rate, weight_decay=0.1)})
    tx = gx.accumulate(gx.chain(gx.clip_by_global_norm(1.0), by_kind), every=4)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(Path("output/nnx").resolve(), options=options) as checkpoints:
        done = checkpoints.latest_step() or 0
        if done:
            target = ocp.args.StandardRestore(nnx.state((model, optimizer)))
            nnx.update((model, optimizer), checkpoints.restore(done, args=target))

        for epoch in range(done + 1, done + 11):
            order = np.random.default_rng(epoch).permutation(len(y))
            for rows in np.array_split(order, 64):
                train_step(model, optimizer, x[rows], y[rows])
            checkpoints.save(epoch, args=ocp.args.StandardSave(nnx.state((model, optimizer))))
            report = gx.metrics(optimizer.opt_state)
            accuracy = np.mean(model(x_validation).argmax(-1) == y_validation)
            print(
                f"epoch {epoch}, step {report['step']}, "
                f"rate {report['groups']['*']['learning_rate']:.4f}, accuracy {accuracy:.1%}"
            )


if __name__ == "__main__":
    main()
