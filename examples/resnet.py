"""ResNet-18 in plain JAX, with pretrained weights from the Hugging Face Hub."""

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors.numpy import load_file

Layers = dict[str, dict[str, jax.Array]]  # under the published names, such as "layer1.0.conv1"
FEATURES = 512


def load(name: str) -> tuple[Layers, Layers]:
    """The weights of one of timm's models, without its head, and its batch-norm statistics."""
    arrays = load_file(hf_hub_download(name, "model.safetensors"))
    params: Layers = {}
    statistics: Layers = {}
    for key, array in arrays.items():
        layer = key.removesuffix(".weight")
        if array.ndim == 4:
            params[layer] = {"kernel": jnp.asarray(array.transpose(2, 3, 1, 0))}
        elif f"{layer}.running_mean" in arrays:
            params[layer] = {"scale": jnp.array(array), "bias": jnp.array(arrays[f"{layer}.bias"])}
            statistics[layer] = {
                s: jnp.array(arrays[f"{layer}.running_{s}"]) for s in ("mean", "var")
            }
    return params, statistics


def features(params: Layers, statistics: Layers, images: jax.Array) -> jax.Array:
    """The pooled features of (batch, height, width, 3) images. The statistics stay fixed."""

    def convolve(x: jax.Array, conv: str, norm: str, stride: int) -> jax.Array:
        kernel = params[conv]["kernel"]
        padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)
        x = (x - statistics[norm]["mean"]) * lax.rsqrt(statistics[norm]["var"] + 1e-5)
        return x * params[norm]["scale"] + params[norm]["bias"]

    x = jax.nn.relu(convolve(images, "conv1", "bn1", 2))
    padding = (0, 0), (1, 1), (1, 1), (0, 0)
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0" in params else 1
        y = jax.nn.relu(convolve(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = convolve(y, f"{block}.conv2", f"{block}.bn2", 1)
        if stride == 2:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = jax.nn.relu(x + y)
    return x.mean((1, 2))
