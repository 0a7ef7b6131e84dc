"""The optimizers whose states are saved in this folder. Once released, never add to them."""

import jax.numpy as jnp
import optax

import gradxform as gx

NOISY = gx.chain(gx.clip_by_global_norm(1.0), gx.gradient_noise(0.01, key=0), gx.adamw(0.01))
RECIPES = {
    "sgd": gx.sgd(0.01),
    "momentum": gx.momentum(0.01),
    "adagrad": gx.adagrad(0.01),
    "per_row": gx.adagrad(0.01, per_row=True),
    "adadelta": gx.adadelta(0.01),
    "rmsprop": gx.rmsprop(0.01),
    "centered": gx.rmsprop(0.01, centered=True, momentum=0.5),
    "adam": gx.adam(0.01),
    "mu_dtype": gx.adam(0.01, mu_dtype=jnp.bfloat16),
    "adafactor": gx.adafactor(0.01, min_dim_size_to_factor=16, momentum=0.5),
    "lion": gx.lion(0.01),
    "muon": gx.muon(0.01),
    "soap": gx.soap(0.01, max_factor_size=16),  # one square factor and one diagonal
    "paper_soap": gx.soap(0.01, max_factor_size=16, paper=True),
    "no_learning_rate": gx.chain(gx.scale_by_momentum(0.5), gx.scale_by_momentum(0.25)),
    "optax_stage": gx.chain(optax.trace(0.5), gx.sgd(0.01)),
    "record_norm": gx.chain(gx.record_norm(), gx.sgd(0.01)),
    "groups": gx.groups({"*/bias": gx.sgd(0.01), "*": gx.momentum(0.01)}),
    "wrappers": gx.skip_nonfinite(gx.accumulate(gx.freeze(NOISY, "*/bias"), 2)),
    "until": gx.freeze(gx.adam(0.01), "*/bias", until=2),
    "average": gx.average(gx.sgd(0.01), 0.9),
    "schedule_free": gx.schedule_free(gx.sgd(0.01)),
    "bfloat16": NOISY,
    "16bit": gx.compress(NOISY, 16),
    "8bit": gx.compress(NOISY, 8),  # narrow rows, with a byte for each scale
    "wide_8bit": gx.compress(NOISY, 8),  # wide rows, and a vector with one scale
    "vector_8bit": gx.compress(gx.momentum(0.01), 8),  # a scale for each element of a vector
}

# The parameters of the recipes that need others than one small layer's.
SHAPES = {
    "wide_8bit": {"kernel": (17, 16, 16), "bias": (256,)},
    "vector_8bit": {"kernel": (256, 51), "bias": (256,)},
}
