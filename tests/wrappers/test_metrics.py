"""`metrics` of chains, groups and optax's wrappers."""

import jax
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, scan
from tests.wrappers.support import GRADS, PARAMS, SCHEDULE, spoil

SCALARS = {"a": 3.0, "b": 4.0}


@pytest.mark.parametrize("chain", [gx.chain, optax.chain])
def test_two_groups_in_one_chain_both_report(chain):
    norms = gx.groups({"a": gx.record_norm(), "b": gx.record_norm()})
    tx = chain(norms, gx.groups({"a": gx.sgd(0.5), "*": gx.sgd(0.25)}))
    groups = {
        "a": {"step": 1, "grad_norm": 3, "learning_rate": 0.5},
        "b": {"step": 1, "grad_norm": 4},
        "*": {"step": 1, "learning_rate": 0.25},
    }
    assert_close(gx.metrics(tx.update(SCALARS, tx.init(SCALARS))[1]), {"step": 1, "groups": groups})


def test_the_step_is_the_optimizers_though_groups_follow_it():
    tx = gx.chain(gx.accumulate(gx.sgd(0.5), 2), gx.groups({"*": gx.record_norm()}))
    assert gx.metrics(tx.update(SCALARS, tx.init(SCALARS))[1])["step"] == 0


def test_metrics_under_jit_and_through_optax():
    tx = optax.chain(
        gx.clip_by_global_norm(1.0), optax.identity(), gx.skip_nonfinite(gx.sgd(SCHEDULE))
    )
    assert gx.metrics(tx.init(PARAMS)) == {"step": 0, "learning_rate": 0, "skipped_steps": 0}
    report = jax.jit(gx.metrics)(scan(tx, PARAMS, spoil(GRADS, 3))[1])
    assert_close(report, {"step": 5, "learning_rate": 0.06, "skipped_steps": 1})


def test_the_step_of_an_accumulated_optax_optimizer_in_a_chain():
    tx = gx.chain(gx.accumulate(optax.adam(0.1), 3), optax.scale(0.5))
    assert gx.metrics(scan(tx, PARAMS, GRADS)[1]) == {"step": 2}
