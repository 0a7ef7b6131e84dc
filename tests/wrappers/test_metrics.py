"""`metrics` of chains that hold several `groups`."""

import optax
import pytest

import gradxform as gx
from tests.support import assert_close

GRADS = {"a": 3.0, "b": 4.0}


@pytest.mark.parametrize("chain", [gx.chain, optax.chain])
def test_two_groups_in_one_chain_both_report(chain):
    norms = gx.groups({"a": gx.record_norm(), "b": gx.record_norm()})
    tx = chain(norms, gx.groups({"a": gx.sgd(0.5), "*": gx.sgd(0.25)}))
    groups = {
        "a": {"step": 1, "grad_norm": 3, "learning_rate": 0.5},
        "b": {"step": 1, "grad_norm": 4},
        "*": {"step": 1, "learning_rate": 0.25},
    }
    assert_close(gx.metrics(tx.update(GRADS, tx.init(GRADS))[1]), {"step": 1, "groups": groups})


def test_the_step_is_the_optimizers_though_groups_follow_it():
    tx = gx.chain(gx.accumulate(gx.sgd(0.5), 2), gx.groups({"*": gx.record_norm()}))
    assert gx.metrics(tx.update(GRADS, tx.init(GRADS))[1])["step"] == 0
