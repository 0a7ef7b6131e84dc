"""States whose layout has changed since release 0.2.0, which saved them in this folder."""

import gradxform as gx

RECIPES = {
    "scanned_8bit": gx.compress(gx.adam(0.01), 8),
    "adapter": gx.soap(0.01),
    "paper_adapter": gx.soap(0.01, paper=True),
    "fused_kernel": gx.soap(0.01),
    "scanned_fused_kernel": gx.soap(0.01),
    "muon_head": gx.muon(0.01),
    "soap_head": gx.soap(0.01),
    "bare_array": gx.muon(0.01),
}

HEAD = {
    "trunk/kernel": (6, 8),
    "policy_head/Dense_0/kernel": (8, 8),
    "policy_head/Dense_1/kernel": (8, 3),
}
SHAPES = {
    "scanned_8bit": {
        "layers/dense/kernel": (3, 96, 8),
        "layers/dense/bias": (3, 8),
        "layers/norm/scale": (3, 96),
    },
    "adapter": {"query/lora_a": (66, 8), "query/lora_b": (8, 66)},
    "paper_adapter": {"query/lora_b": (8, 66)},
    "fused_kernel": {"attention/qkv/kernel": (8, 3, 2, 4), "attention/qkv/bias": (3, 2, 4)},
    "scanned_fused_kernel": {
        "layers/qkv/kernel": (2, 8, 3, 2, 4),
        "layers/qkv/bias": (2, 3, 2, 4),
        "layers/norm/scale": (2, 8),
    },
    "muon_head": HEAD,
    "soap_head": HEAD,
    "bare_array": {"mixer/in_proj/kernel": (8, 12), "mixer/A_log": (12, 4)},
}
