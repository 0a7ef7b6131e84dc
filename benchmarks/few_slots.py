"""What optimizers with fewer slots cost in loss: `python -m benchmarks.few_slots`."""

import jax.numpy as jnp
import optax

import gradxform as gx
from benchmarks import language_model as lm
from benchmarks import report
from benchmarks.precision import SEEDS, STEPS, summary, train

# Each optimizer, and the peak rates to try. Adafactor's rate is relative to the weights' size.
# By default it would not factor matrices as small as this model's.
OPTIMIZERS = {
    "AdamW, 8-bit state": (lambda lr: gx.compress(gx.adamw(lr), 8), (1e-3, 3e-3, 1e-2)),
    "Muon, 8-bit state": (lambda lr: gx.compress(gx.muon(lr), 8), (3e-3, 1e-2, 3e-2)),
    "Adafactor": (lambda lr: gx.adafactor(lr, min_dim_size_to_factor=32), (3e-2, 1e-1, 3e-1)),
}


def main() -> None:
    first, *others = [lm.init(seed) for seed in SEEDS]
    report.header("Optimizer", "Loss at each rate, first seed", "Loss at the best rate")
    for name, (make, rates) in OPTIMIZERS.items():
        txs = {r: make(optax.warmup_cosine_decay_schedule(0.0, r, 50, STEPS)) for r in rates}
        models = {r: train(tx, jnp.bfloat16, [first], STEPS, 0)[0] for r, tx in txs.items()}
        losses = {r: float(lm.validation_loss(model)) for r, model in models.items()}
        best = min(losses, key=losses.get)
        rest = train(txs[best], jnp.bfloat16, others, STEPS, 1)
        sweep = ", ".join(f"{rate:g}: {loss:.3f}" for rate, loss in losses.items())
        report.row(name, sweep, summary([models[best], *rest]))


if __name__ == "__main__":
    main()
