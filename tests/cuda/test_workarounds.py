"""What each workaround for XLA:GPU does to the compiled program."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks.cuda import hlo, target
from gradxform.numerics import xla
from gradxform.numerics.sharding import full_like

SHAPE = 1024, 4096
SIZE = 1024 * 4096


def array(shape=SHAPE, dtype=jnp.float32, **placement):
    return target.place(jax.ShapeDtypeStruct(shape, dtype), **placement)


def compiled(function, *args):
    return hlo.parse(target.compile_for(function, *args, keep_unused=True))


def test_sum_together_takes_a_few_kernels_for_many_arrays():
    def plain(arrays):
        return jnp.concatenate(arrays).sum()

    arrays = [array((1024 + 64 * index,)) for index in range(12)]
    assert hlo.count(compiled(xla.sum_together, arrays)).kernels <= 3
    assert hlo.count(compiled(plain, arrays)).kernels > 3


@pytest.mark.parametrize("axis", [0, 1])
def test_max_abs_writes_no_magnitudes_to_memory(axis):
    program = compiled(lambda x: xla.max_abs(x, [axis]), array())
    assert hlo.count(program).bytes < 4.1 * SIZE


def test_materialized_keeps_a_rows_arithmetic_out_of_the_large_kernel():
    def opcodes(keep):
        program = compiled(lambda x, row: x * keep((row << 23) + 1), codes, rows)
        (large,) = (kernel for kernel in hlo.kernels(program) if kernel.results[0].size == SIZE)
        return {instruction.opcode for instruction in large.callees[0]}

    codes, rows = array(dtype=jnp.int32), array((SHAPE[0], 1), jnp.int32)
    assert "shift-left" not in opcodes(xla.materialized)
    assert "shift-left" in opcodes(lambda x: x)


def test_opaque_true_costs_a_gpu_nothing():
    def bytes_moved(true):
        def choose(count, new, old):
            return xla.overwrite(true(count), 2 * new, old)

        return hlo.count(compiled(choose, array((), jnp.int32), array(), array())).bytes

    assert bytes_moved(xla.opaque_true) == 8 * SIZE
    assert bytes_moved(lambda count: count >= 0) >= 12 * SIZE


def test_full_like_keeps_the_sharding():
    def shard_shape(function):
        program = target.compile_for(
            function, array(devices=8, spec=jax.P("data")), keep_unused=True
        )
        return program.output_shardings.shard_shape(SHAPE)

    assert shard_shape(lambda x: full_like(x, jnp.float32(0))) == (128, 4096)
    assert shard_shape(lambda x: jnp.where(False, x, 0)) == SHAPE
