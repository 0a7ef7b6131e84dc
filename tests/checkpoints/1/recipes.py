"""The optimizers whose states release 0.1.0 saved in this folder. Never add to them."""

import optax

import gradxform as gx

NOISY = gx.chain(gx.clip_by_global_norm(1.0), gx.gradient_noise(0.01, key=0), gx.adamw(0.01))
RECIPES = {
    "sgd": gx.sgd(0.01),
    "momentum": gx.momentum(0.01),
    "adagrad": gx.adagrad(0.01),
    "adadelta": gx.adadelta(0.01),
    "rmsprop": gx.rmsprop(0.01),
    "centered": gx.rmsprop(0.01, centered=True, momentum=0.5),
    "adam": gx.adam(0.01),
    "lion": gx.lion(0.01),
    "muon": gx.muon(0.01, beta=0.95, b2=0.999, nesterov=False),  # that release's defaults
    "no_learning_rate": gx.chain(gx.scale_by_momentum(0.5), gx.scale_by_momentum(0.25)),
    "optax_stage": gx.chain(optax.trace(0.5), gx.sgd(0.01)),
    "groups": gx.groups({"*/bias": gx.sgd(0.01), "*": gx.momentum(0.01)}),
    "wrappers": gx.skip_nonfinite(gx.accumulate(gx.freeze(NOISY, "*/bias"), 2)),
    "16bit": gx.compress(NOISY, 16),
    "8bit": gx.compress(NOISY, 8),
    "bfloat16": NOISY,
}
