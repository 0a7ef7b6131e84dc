"""Each gradxform transform beside its nearest equivalent in optax."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import gradxform as gx
from gradxform.matrices.choice import Matrices
from gradxform.trees.paths import FlatTree

LR = 1e-3


class Recipe(NamedTuple):
    ours: Any
    theirs: Any
    window: int = 1  # time the mean over this many calls
    dtype: Any = jnp.float32


def by_name(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: str(path[-1].key == "bias"), params)


def optax_muon(rate: Any, **settings: float) -> Any:
    """optax's Muon on the leaves and axes that ours takes, with steps of the same size."""

    def dimension_numbers(params: Any) -> Any:
        flat = FlatTree.of(params)
        chosen = Matrices.of(None, None).choose(flat).items()
        numbers = optax.contrib.MuonDimensionNumbers
        return flat.build({path: numbers(m.inputs, m.outputs) for path, m in chosen})

    return optax.contrib.muon(
        rate, consistent_rms=0.2, muon_weight_dimension_numbers=dimension_numbers, **settings
    )


clipped = Recipe(
    gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(LR)),
    optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(LR)),
)

RECIPES = {
    "clip+adamw": clipped,
    "clip+noise+adamw": Recipe(
        gx.chain(gx.clip_by_global_norm(1.0), gx.gradient_noise(0.01, key=0), gx.adamw(LR)),
        optax.chain(
            optax.clip_by_global_norm(1.0), optax.add_noise(0.01, 0.55, key=0), optax.adamw(LR)
        ),
    ),
    "skip_nonfinite": Recipe(
        gx.skip_nonfinite(clipped.ours), optax.apply_if_finite(clipped.theirs, 10)
    ),
    "accumulate": Recipe(gx.accumulate(clipped.ours, 8), optax.MultiSteps(clipped.theirs, 8), 8),
    "adamw-16bit": Recipe(gx.compress(gx.adamw(LR), 16), optax.adamw(LR)),
    "adamw-8bit": Recipe(gx.compress(gx.adamw(LR), 8), optax.adamw(LR)),
    "adamw-bf16": Recipe(gx.compress(gx.adamw(LR), 16), optax.adamw(LR), dtype=jnp.bfloat16),
    "muon": Recipe(gx.muon(LR), optax_muon(LR)),
    "sgd": Recipe(gx.sgd(LR), optax.sgd(LR)),
    "momentum": Recipe(gx.momentum(LR), optax.sgd(LR, 0.9)),
    "nesterov": Recipe(gx.nesterov(LR), optax.sgd(LR, 0.9, nesterov=True)),
    "adagrad": Recipe(gx.adagrad(LR), optax.adagrad(LR)),
    "adadelta": Recipe(gx.adadelta(), optax.adadelta(1.0)),
    "rmsprop": Recipe(gx.rmsprop(LR), optax.rmsprop(LR)),
    "adam": Recipe(gx.adam(LR), optax.adam(LR)),
    "adamw": Recipe(gx.adamw(LR), optax.adamw(LR)),
    "lion": Recipe(gx.lion(LR), optax.lion(LR)),
    "adafactor": Recipe(gx.adafactor(LR), optax.adafactor(LR)),
    "average": Recipe(
        gx.average(gx.adamw(LR), 0.999), optax.chain(optax.adamw(LR), optax.ema(0.999))
    ),
    "schedule_free": Recipe(
        gx.schedule_free(gx.adamw(LR, b1=0.0)),
        optax.contrib.schedule_free(optax.adamw(LR, b1=0.0), LR),
    ),
    "soap": Recipe(gx.soap(LR), optax_muon(LR), window=10),  # optax has no SOAP
    "auto": Recipe(gx.auto(10_000, pretrained=False), optax_muon(LR), window=10),
    "monitor": Recipe(gx.monitor(clipped.ours), clipped.theirs),
    "decay+sgd": Recipe(
        gx.chain(gx.weight_decay(0.1), gx.sgd(LR)),
        optax.chain(optax.add_decayed_weights(0.1), optax.sgd(LR)),
    ),
    "l1+sgd": Recipe(
        gx.chain(gx.l1_penalty(0.1), gx.sgd(LR)),
        optax.chain(
            optax.stateless_with_tree_map(lambda g, p: g + 0.1 * jnp.sign(p)), optax.sgd(LR)
        ),
    ),
    "groups": Recipe(
        gx.groups({"*/bias": gx.sgd(LR), "*": gx.adamw(LR)}),
        optax.partition({"True": optax.sgd(LR), "False": optax.adamw(LR)}, by_name),
    ),
    "freeze": Recipe(
        gx.freeze(gx.adamw(LR), "*/bias"),
        optax.partition({"True": optax.set_to_zero(), "False": optax.adamw(LR)}, by_name),
    ),
}
