"""`chain` joins rules into one state."""

import jax.numpy as jnp
import pytest

import gradxform as gx
from tests.support import scan


def test_rules_with_the_same_slot_name_do_not_share_it():
    tx = gx.chain(gx.scale_by_momentum(0.5), gx.scale_by_momentum(0.25))
    _, state = scan(tx, jnp.zeros(()), jnp.ones(2))
    assert (state.trace, state.trace_2) == (1.5, 1.75)


@pytest.mark.parametrize("name", ["count", "last_learning_rate", "records"])
def test_a_slot_may_be_named_like_a_field_of_the_state(name):
    class Total(gx.Rule):
        slots = {name: gx.Slot()}

        def update(self, grad, slots, param, step):
            slots[name] += grad
            return slots[name]

    tx = gx.chain(gx.record_norm(), Total(), gx.sgd(1.0))
    new, state = scan(tx, jnp.zeros(()), jnp.ones(2))
    assert new == -3
    assert gx.metrics(state) == {"step": 2, "learning_rate": 1, "grad_norm": 1}
