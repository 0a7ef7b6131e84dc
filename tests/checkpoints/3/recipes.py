"""The layouts that release 0.3.0 added or changed. Once released, never add to them."""

import gradxform as gx

NOISY = gx.chain(gx.clip_by_global_norm(1.0), gx.gradient_noise(0.01, key=0), gx.adamw(0.01))
AUTO = gx.auto(100, pretrained=False)
RECIPES = {
    "auto": AUTO,
    "auto_8bit": gx.compress(AUTO, 8),
    "param_size": gx.chain(gx.scale_by_adam(), gx.scale_by_param_size(), gx.sgd(0.01)),
    "monitor": gx.monitor(gx.momentum(0.01)),
    "wide_8bit": gx.compress(NOISY, 8),  # a stack of matrices, and a vector with one scale
    "scanned_8bit": gx.compress(NOISY, 8),  # scales for each layer of a kernel and of a gain
    "adapter": gx.soap(0.01),  # a long side with only its factor's diagonal
    "paper_adapter": gx.soap(0.01, paper=True),
    "fused_kernel": gx.soap(0.01),  # factors for each of query, key and value
    "per_layer": gx.adafactor(0.01, min_dim_size_to_factor=4, per_layer=True),
}

TABLE = {"embed/embedding": (72, 4)}
LAYER = {"dense/kernel": (16, 16), "dense/bias": (16,)}
STACK = {"layers/dense/kernel": (6, 4, 8), "layers/dense/bias": (6, 8), "layers/norm/scale": (6, 4)}
ADAPTER = {"query/lora_a": (66, 8), "query/lora_b": (8, 66)}
SHAPES = {
    "auto": TABLE | LAYER | STACK,
    "auto_8bit": TABLE | LAYER | {"wide/kernel": (257, 257)},  # wide enough for Muon
    "param_size": TABLE | LAYER | STACK,
    "monitor": LAYER | STACK,
    "wide_8bit": {"kernel": (17, 16, 16), "bias": (256,)},
    "scanned_8bit": {
        "layers/dense/kernel": (3, 96, 8),
        "layers/dense/bias": (3, 8),
        "layers/norm/scale": (3, 96),
    },
    "adapter": ADAPTER,
    "paper_adapter": ADAPTER,
    "fused_kernel": {"attention/qkv/kernel": (8, 3, 2, 4), "attention/qkv/bias": (3, 2, 4)},
    "per_layer": STACK,
}
