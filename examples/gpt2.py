"""GPT-2 in plain JAX, with pretrained weights from the Hugging Face Hub."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Tokenizer

Params = dict[str, jax.Array]  # under the names of the published file, such as "h.0.ln_1.weight"


def load(name: str) -> tuple[Params, CompiledTokenizer, int]:
    """A model's weights, its tokenizer and its number of attention heads."""
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    params = {
        key.removeprefix("transformer."): jnp.asarray(array)
        for key, array in load_file(hf_hub_download(name, "model.safetensors")).items()
        if not key.endswith((".attn.bias", ".attn.masked_bias"))  # the causal mask
    }
    return params, Tokenizer.from_pretrained(name).compile(), config["n_head"]


def loss(params: Params, tokens: jax.Array, heads: int) -> jax.Array:
    """The mean cross-entropy of each next token. Arithmetic is in float32, whatever the weights."""
    p = optax.tree.cast(params, jnp.float32)

    def dense(x: jax.Array, name: str) -> jax.Array:
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

    def norm(x: jax.Array, name: str) -> jax.Array:
        x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * p[f"{name}.weight"] + p[f"{name}.bias"]

    def attend(x: jax.Array, name: str) -> jax.Array:
        qkv = jnp.split(dense(x, f"{name}.c_attn"), 3, axis=-1)
        q, k, v = (y.reshape(*x.shape[:2], heads, -1) for y in qkv)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return dense(mixed.reshape(x.shape), f"{name}.c_proj")

    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    x = p["wte.weight"][inputs] + p["wpe.weight"][: inputs.shape[1]]
    for layer in range(sum(key.endswith("ln_1.weight") for key in p)):
        h = f"h.{layer}"
        x += attend(norm(x, f"{h}.ln_1"), f"{h}.attn")
        x += dense(jax.nn.gelu(dense(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")), f"{h}.mlp.c_proj")
    logits = norm(x, "ln_f") @ p["wte.weight"].T  # the embedding is tied to the output
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()
