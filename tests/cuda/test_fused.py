"""The memory of a fused step, compiled for H100s."""

import re

import jax
import jax.numpy as jnp
import pytest

import gradxform as gx
from benchmarks.cuda import target
from benchmarks.cuda.llama_8b import MODEL, MODEL_32B, RECIPES, measure

ADAMW, CLIPPED = RECIPES["AdamW, 8 bits"], RECIPES["clip + AdamW, 8 bits"]


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("AdamW, 8 bits", 36),
        ("clip + AdamW, 8 bits", 36),
        ("Muon, 8 bits", 29),
        ("auto, 8 bits", 29),
        ("Adafactor, per_layer", 20),
    ],
)
def test_an_8b_llama_fits(name, gigabytes):
    assert measure(RECIPES[name]).gigabytes < gigabytes
    assert measure(RECIPES[name]).scratch < 0.6


def test_unrolled_layers_drop_their_gradients_under_a_clip():
    """A whole gradient takes 2 bytes for each parameter. The logits take most of the rest."""
    assert measure(CLIPPED, MODEL._replace(layers=8, is_scanned=False)).scratch < 1.2


def test_a_32b_llama_fits_one_card():
    counts = measure(RECIPES["Adafactor, per_layer"], MODEL_32B)
    assert counts.parameters > 32e9 and counts.gigabytes < 80


def test_only_a_clip_adds_matrix_products():
    plain = measure(CLIPPED._replace(is_fused=False))
    assert plain.gigabytes < 50
    assert measure(ADAMW).matmul <= plain.matmul
    assert measure(CLIPPED).matmul <= 1.75 * plain.matmul


def test_sharded_state_gathers_no_whole_stack():
    assert measure(ADAMW._replace(tx=gx.shard_state(ADAMW.tx, "data")), MODEL, 8).scratch < 0.4


def test_offloaded_slots_stay_on_the_host_through_the_backward_scan():
    def loss(stack, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0].sum()

    shapes = (32, 1024, 1024), (8, 1024)
    stack, x = (target.place(jax.ShapeDtypeStruct(shape, jnp.float32)) for shape in shapes)
    program = target.compile_fused(gx.offload(gx.adam()), stack, x, loss)
    backward = re.findall(r"= (.*) while\(", program.as_text())[-1]
    assert (
        len(re.findall(r"f32\[32,1024,1024\]\{2,1,0:S\(5\)\}", backward)) == 2
    )  # S(5) is the host
    assert program.memory_analysis().temp_size_in_bytes < 1.5 * stack.size  # its slots take 8
