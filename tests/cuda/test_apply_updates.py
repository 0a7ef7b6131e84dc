"""The compiled GPU program for `apply_updates` in half precision."""

import jax
import jax.numpy as jnp

import gradxform as gx
from benchmarks.cuda import hlo, target


def test_rounding_again_adds_no_pass_over_the_weights():
    tx, params = gx.sgd(1e-4), target.place(jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16))

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return gx.apply_updates(params, 0.3 * updates), state

    state = target.first_state(tx, params)
    program = target.compile_for(step, params, state, params, donate_argnums=(0, 1))
    assert program.memory_analysis().temp_size_in_bytes < params.size / 100

    def reads_everything(kernel):
        body = [instruction for callee in kernel.callees for instruction in callee] or [kernel]
        readers = [x for x in body if any(b.size == params.size for b in x.inputs)]
        return any(reader.opcode != "slice" for reader in readers)

    assert sum(map(reads_everything, hlo.kernels(hlo.parse(program)))) == 1
