"""The counts of a step compiled for H100s. `make test-cuda` runs these, and needs no GPU."""

import jax
import jax.numpy as jnp
import pytest

import gradxform as gx
from benchmarks.cuda import hlo, target
from benchmarks.cuda.cases import CASES, measure


def ours(name):
    return measure(CASES[name][0], "llama")


def theirs(name):
    return measure(CASES[name][1], "llama")


def test_the_counts_of_a_program_that_is_counted_by_hand():
    x = target.place(jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16))
    program = target.compile_for(lambda x, y: x @ y, x, x)
    assert hlo.count(hlo.parse(program)).matmul == 2 * 1024**3
    program = target.compile_for(lambda x, y: x * y + x, x, x)
    assert hlo.count(hlo.parse(program)) == hlo.Counts(bytes=3 * 2 * 1024**2, kernels=1)


# Kernels are a share of optax's, as `make bench-cuda` counts them. Its noise is slow to compile.
@pytest.mark.parametrize(
    ("name", "most_bytes", "most_kernels"),
    [
        ("adamw", 28.1, 1.05 * 73),
        ("clip", 32.1, 0.85 * 203),
        ("noise", 32.1, 1.05 * 149),
        ("guard", 32.1, 0.7 * 262),
        ("16-bit", 16.1, 203),
        ("8-bit", 13.5, 1.25 * 203),
    ],
)
def test_adamw(name, most_bytes, most_kernels):
    assert ours(name).bytes <= most_bytes
    assert ours(name).kernels <= most_kernels
    assert ours(name).waits == 0


def test_a_monitor_adds_little_traffic():
    assert ours("monitor").bytes <= 1.15 * ours("clip").bytes


def test_accumulate():
    assert ours("accumulate").bytes <= 25.3
    assert ours("accumulate").waits == 1


def test_muon():
    assert ours("muon").matmul <= 0.42 * theirs("muon").matmul
    assert ours("muon").kernels <= 0.15 * theirs("muon").kernels
    assert ours("muon").bytes <= 0.4 * theirs("muon").bytes
    assert ours("muon").waits == 0


def test_auto_needs_less_state_than_adamw_and_fewer_products_than_optaxs_muon():
    assert ours("auto").state <= theirs("adamw").state
    assert ours("auto").matmul <= theirs("auto").matmul
    assert ours("auto").waits == 0


def test_soaps_stacks_take_turns_with_the_scratch_memory():
    assert ours("soap").scratch < ours("soap").state


def test_replicas_share_muons_products():
    assert 0 < ours("sharded-muon").matmul <= theirs("muon").matmul / 16


def test_a_guard_and_a_clip_share_one_collective():
    assert ours("sharded-params").collectives == 1


def test_sharded_state():
    assert ours("sharded-state").state == pytest.approx(1, rel=1e-3)
    assert ours("sharded-state").scratch <= 4.01  # one gradient


def test_offloaded_slots_visit_the_device_in_turns():
    assert ours("offload").state < 1e-3
    assert ours("offload").scratch <= 3.6  # the embedding's slots, old and new; all would be 8


@pytest.mark.parametrize(("dtype", "bits"), [("float32", 32), ("bfloat16", 8)])
def test_a_sparse_step_neither_copies_nor_passes_over_the_table(dtype, bits):
    def loss(params, ids):
        return jnp.sum(params["table"][ids].astype(jnp.float32) ** 2)

    def grad(params, ids):
        return gx.value_and_sparse_grad(loss, "table")(params, ids)[1]

    rows, tx = 10_000_000, gx.adam() if bits == 32 else gx.compress(gx.adam(), bits)
    params = target.place({"table": jax.ShapeDtypeStruct((rows, 32), dtype)})
    ids = target.place(jax.ShapeDtypeStruct((4096,), jnp.int32))
    program = target.compile_step(tx, params, ids, grad)
    assert program.memory_analysis().temp_size_in_bytes < rows
    writes = [k for k in hlo.kernels(hlo.parse(program)) if any(b.size >= rows for b in k.results)]
    assert len(writes) >= 3  # the table and its two slots
    for kernel in writes:
        assert [callee[-1].opcode for callee in kernel.callees] == ["scatter"]
