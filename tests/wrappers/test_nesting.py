"""Groups, freezing, accumulation and the guard, each around the others."""

import functools
import itertools

import jax
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, assert_same, scan
from tests.wrappers.support import GRADS, OURS, PARAMS, REFERENCE, kernel, spoil

WRAPPERS = {
    "guard": gx.skip_nonfinite,
    "accumulate": lambda tx: gx.accumulate(tx, 2),
    "freeze": lambda tx: gx.freeze(tx, "*/bias"),
    "groups": lambda tx: gx.groups({"*": tx}),
}


@pytest.mark.parametrize("order", list(itertools.permutations(WRAPPERS)), ids="-".join)
def test_wrappers_nest_in_any_order(order):
    """A guard outside the accumulator loses a micro-batch, and one inside loses a window."""
    inner = OURS if order[0] in ("guard", "freeze") else REFERENCE
    tx = functools.reduce(lambda tx, name: WRAPPERS[name](tx), reversed(order), inner)
    new, state = scan(tx, PARAMS, spoil(GRADS, 2), lr_scale=np.full(6, 0.5))
    kept = [0, 1, 3, 4] if order.index("guard") < order.index("accumulate") else [0, 1, 4, 5]
    assert_close(kernel(new), two_halved_windows(np.asarray(kernel(GRADS))[kept]))
    assert_same(new["dense"]["bias"], PARAMS["dense"]["bias"])
    assert all(leaf.shape != (32,) for leaf in jax.tree.leaves(state))
    report = gx.metrics(state)
    assert (report["step"], (report | report["groups"]["*"])["skipped_steps"]) == (2, 1)


@jax.jit
def two_halved_windows(grads):
    tx = optax.chain(REFERENCE, optax.scale(0.5))
    return scan(tx, kernel(PARAMS), grads.reshape(2, 2, 16, 32).mean(1))[0]
