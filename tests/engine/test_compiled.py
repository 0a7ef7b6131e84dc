"""Facts about the step compiled for a CPU, which are what its speed rests on."""

import functools
import re

import jax
import numpy as np
import optax
import pytest

import gradxform as gx
from benchmarks.callers import step
from benchmarks.recipes import RECIPES
from benchmarks.trees import fill
from gradxform.numerics import xla
from tests.support import assert_close

SHAPES = {"a": {"kernel": (512, 512), "bias": (512,)}, "b": (512, 512), "c": (3, 3, 128, 256)}
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are facts about XLA:CPU")


def compiled(tx, shapes, dtype, step=step):
    params = fill(shapes, lambda shape: jax.ShapeDtypeStruct(shape, dtype))
    carry = params, jax.eval_shape(tx.init, params)
    run = jax.jit(functools.partial(step, tx), donate_argnums=0)
    return run.lower(carry, params).compile(), sum(x.size for x in jax.tree.leaves(params))


@on_cpu
@pytest.mark.parametrize(
    "name", sorted(RECIPES.keys() - {"muon", "soap", "auto", "adafactor", "monitor"})
)
def test_no_scratch_and_no_copies(name):
    if name in ("lion", "adadelta") and jax.__version_info__ < (0, 11):
        pytest.skip("this XLA copies a slot whose old value the update reads")
    program, size = compiled(RECIPES[name].ours, SHAPES, RECIPES[name].dtype)
    row_maxima = 0.15 * size if name == "adamw-8bit" else 0
    assert program.memory_analysis().temp_size_in_bytes < 0.05 * size + row_maxima
    assert not re.findall(r"\[(512,512|3,3,128,256)\]\S* copy\(", program.as_text())


@on_cpu
@pytest.mark.parametrize("name", ["clip+noise+adamw", "adamw-8bit", "adamw-bf16"])
def test_a_loop_keeps_no_random_bits_in_memory(name):
    def loop(tx, carry, grads):
        def body(index, carry):
            return step(tx, carry, optax.tree.scale(index, grads))

        return jax.lax.fori_loop(0, 9, body, carry)

    program, _ = compiled(RECIPES[name].ours, [(512, 512), (2**18,)], RECIPES[name].dtype, loop)
    assert not re.findall(r"= u32\[(512,512|262144)\]\S* fusion\(", program.as_text())


def test_a_rule_is_traced_once_for_each_shape():
    shapes = []

    class Watched(gx.Rule):
        def update(self, grad, slots, param, step):
            shapes.append(grad.shape)
            return grad

    tx = gx.chain(gx.gradient_noise(0.1, key=0), Watched(), gx.adam())
    compiled(tx, [(2,), (3,)] * 10, "float32")
    assert sorted(shapes) == [(2,), (3,)]


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
@pytest.mark.usefixtures("accelerator_paths")
def test_the_norm_that_accelerators_run_is_right_and_has_no_branch(size):
    tree = [np.full((40, 10, 100), 3 * size), np.full(40_000, 4 * size), np.zeros(3)]
    assert_close(gx.global_norm(tree), 1000 * size, atol=0)
    assert not re.search("while|cond", str(jax.make_jaxpr(gx.global_norm)(tree)))


def scratch(function, *shapes):
    arrays = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    program = jax.jit(function, donate_argnums=(0, 1)).lower(*arrays).compile()
    return program.memory_analysis().temp_size_in_bytes / arrays[0].size


@on_cpu
def test_overwrite_lets_a_slot_be_updated_in_place():
    def momentum(slot, param, grad, count):
        slot = xla.overwrite(xla.opaque_true(count), 0.9 * slot + grad, slot)
        return slot, param - slot

    assert scratch(momentum, *[(512, 512)] * 3, ()) < 0.05


@on_cpu
def test_run_if_copies_no_buffer():
    def maybe(a, b, count):
        return xla.run_if(count > 0, lambda carry: (carry[0] + 1, carry[1] * 2), (a, b))

    assert scratch(maybe, *[(512, 512)] * 2, ()) < 0.05


@on_cpu
@pytest.mark.parametrize("axis", [0, 1])
def test_max_abs_is_right_and_writes_no_magnitudes_to_memory(axis):
    x = np.float32(np.random.default_rng(0).normal(size=(512, 512)))
    x[3, 5] = np.nan
    np.testing.assert_array_equal(xla.max_abs(x, [axis]), np.abs(x).max(axis, keepdims=True))
    assert scratch(lambda a, b: (a, b, xla.max_abs(a * b, [axis])), x.shape, x.shape) < 0.5


@on_cpu
def test_summable_moves_no_data():
    assert scratch(lambda a, b: (a, b, (xla.summable(a) ** 2).sum()), *[(512, 512)] * 2) < 0.05
