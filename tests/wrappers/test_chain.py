"""`chain` joins rules into one state."""

import jax.numpy as jnp

import gradxform as gx
from tests.support import scan


def test_rules_with_the_same_slot_name_do_not_share_it():
    tx = gx.chain(gx.scale_by_momentum(0.5), gx.scale_by_momentum(0.25))
    _, state = scan(tx, jnp.zeros(()), jnp.ones(2))
    assert (state.trace, state.trace_2) == (1.5, 1.75)
