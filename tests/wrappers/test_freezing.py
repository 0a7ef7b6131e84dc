"""The forms of `freeze`, and leaves that start late."""

import jax
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, assert_same, at, scan, tree
from tests.wrappers import support
from tests.wrappers.support import ADAMW, OURS, REFERENCE, kernel, spoil

PARAMS, GRADS = tree(0), tree(1, steps=(12,))
SCHEDULE = optax.linear_schedule(0.1, 0.01, 8)


def bias(tree):
    return tree["dense"]["bias"]


@pytest.mark.parametrize(
    "tx",
    [
        gx.freeze(gx.sgd(1.0), {"dense": {"kernel": False, "bias": True}}),
        gx.freeze(gx.sgd(1.0), lambda params: jax.tree.map(lambda p: p.ndim == 1, params)),
        gx.freeze(gx.sgd(1.0), except_for="*/kernel"),
        gx.freeze(gx.sgd(1.0), "dense/*", except_for="*/kernel"),
        gx.chain(gx.sgd(1.0), gx.freeze({"dense": {"kernel": False, "bias": True}})),
        optax.chain(gx.freeze(mask="*/bias"), gx.sgd(1.0)),
    ],
)
def test_every_way_to_name_the_frozen_leaves(tx):
    new = scan(tx, PARAMS, GRADS)[0]["dense"]
    assert_same(new["bias"], bias(PARAMS))
    assert_close(
        new["kernel"], PARAMS["dense"]["kernel"] - GRADS["dense"]["kernel"].sum(0), atol=1e-5
    )


@pytest.mark.parametrize(
    ("wrap", "every"),
    [
        (lambda tx, late: late(tx), 1),
        (lambda tx, late: gx.skip_nonfinite(gx.groups({"*/bias": late(tx), "*": gx.sgd(0.1)})), 1),
        (lambda tx, late: late(gx.skip_nonfinite(gx.accumulate(tx, 2))), 2),
        (lambda tx, late: gx.accumulate(gx.chain(optax.identity(), late(tx)), 2), 2),
    ],
)
def test_a_late_leaf_starts_as_under_a_fresh_optimizer_at_the_current_rate(wrap, every):
    tx = wrap(gx.adamw(SCHEDULE, weight_decay=0.5), lambda tx: gx.freeze(tx, "*/bias", until=3))
    grads = {"dense": GRADS["dense"] | {"bias": bias(GRADS).at[: 3 * every].set(np.nan)}}
    early, state = scan(tx, PARAMS, at(grads, slice(3 * every)))
    assert_same(bias(early), bias(PARAMS))
    new, _ = scan(tx, early, at(grads, slice(3 * every, None)), state)
    fresh = optax.adamw(lambda count: SCHEDULE(count + 3), weight_decay=0.5)
    means = bias(GRADS).reshape(-1, every, 32).mean(1)[3:]
    assert_close(bias(new), scan(fresh, bias(PARAMS), means)[0], atol=1e-5)


def test_a_late_leaf_has_no_share_of_the_norm_until_it_starts():
    tx = gx.chain(gx.clip_by_global_norm(1.0), gx.freeze(gx.sgd(1.0), "b", until=1))
    new, _ = scan(
        tx, {"a": np.zeros(()), "b": np.zeros(())}, {"a": np.full(2, 3.0), "b": np.full(2, 4.0)}
    )
    assert_close(new, {"a": -1.6, "b": -0.8})


@pytest.mark.parametrize(
    "make",
    [
        lambda: gx.freeze(optax.adam(0.1), "*/bias", until=3),
        lambda: gx.chain(optax.scale_by_adam(), gx.freeze(gx.sgd(0.1), "*/bias", until=3)),
    ],
)
def test_a_late_start_is_refused_under_optaxs_shared_count(make):
    with pytest.raises(TypeError, match="start afresh"):
        make().init(PARAMS)


@pytest.mark.parametrize(
    "tx",
    [
        gx.freeze(OURS, "*/bias"),
        gx.freeze(REFERENCE, "*/bias"),
        gx.chain(gx.freeze(gx.clip_by_global_norm(1.0), "*/bias"), gx.adamw(**ADAMW)),
    ],
)
def test_a_frozen_leaf_has_no_update_slots_or_share_of_the_norm(tx):
    grads = support.GRADS
    new, state = scan(tx, PARAMS, spoil(grads, 1, name="bias"))
    assert_same(new["dense"]["bias"], PARAMS["dense"]["bias"])
    assert_close(kernel(new), scan(REFERENCE, kernel(PARAMS), kernel(grads))[0])
    assert all(leaf.shape != (32,) for leaf in jax.tree.leaves(state))
