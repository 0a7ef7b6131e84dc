"""What cannot continue is refused, with the cause and the fix."""

import jax.numpy as jnp
import optax
import pytest

import gradxform as gx
from tests.conversion.support import ADAM, BIAS, PARAMS, RATE, saved_by

pytestmark = pytest.mark.slow

FROZEN, WINDOW = gx.freeze(gx.adam(RATE), BIAS), gx.accumulate(gx.adam(RATE), 4)
REFUSED = [
    (optax.lion(RATE), gx.adam(), r"'dense/.*needs Adam's `mu`.*has Lion's `mu`"),
    (optax.lion(RATE), gx.groups({"*": gx.adam()}), "has Lion's `mu`"),
    (ADAM, gx.lion(0.1), r"needs Lion's `mu`.*has Adam's `mu`"),
    (ADAM, gx.rmsprop(), "needs RMSProp's `nu`"),
    (optax.adabelief(0.1), gx.adam(), "ScaleByBeliefState"),
    (ADAM, gx.sgd(0.1), r"Adam's `mu` for leaf 'dense/bias', and `tx` has no slot"),
    (optax.amsgrad(0.1), gx.adam(), "ScaleByAmsgradState"),
    (FROZEN, gx.adam(), r"no slots for leaf 'dense/bias'.*until=3.*group of their own"),
    (FROZEN, gx.freeze(gx.adam(), BIAS, until=2), "until=3"),
    (WINDOW, gx.adam(), r"accumulated 3 gradients of leaf 'dense/.*end of the window"),
    (WINDOW, gx.accumulate(gx.adam(), 2), "`every` above 3"),
    (gx.freeze(WINDOW, BIAS), gx.freeze(WINDOW, BIAS, until=0), r"'dense/bias'.*until=1"),
    (gx.muon(0.1, matrices=[]), gx.muon(0.1), r"`matrices=\[\]`"),
    (gx.muon(0.1), gx.muon(0.1, matrices=[]), r"`matrices=\['dense/kernel'\]`"),
]


@pytest.mark.parametrize(("old", "new", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_cannot_continue_is_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        gx.convert(saved_by(old), new, PARAMS)


def test_other_parameters_and_other_arguments_are_refused():
    saved, tx, dense = saved_by(ADAM), gx.adam(), PARAMS["dense"]
    with pytest.raises(ValueError, match=r"'dense/bias' has shape \(32,\).*\(1,\)"):
        gx.convert(saved, tx, {"dense": dense | {"bias": jnp.ones(1)}})
    with pytest.raises(ValueError, match="'dense/bias', which `params` lacks"):
        gx.convert(saved, tx, {"dense": {"kernel": dense["kernel"]}})
    with pytest.raises(ValueError, match="`step` is 7, but the saved state is at step 3"):
        gx.convert(saved, tx, PARAMS, step=7)
    with pytest.raises(ValueError, match="`optimizer` must be"):
        gx.convert(saved, tx, PARAMS, optimizer="yogi")
    with pytest.raises(TypeError, match="only the optimizer's state"):
        gx.convert({"params": PARAMS, "state": saved}, tx, PARAMS)
    with pytest.raises(TypeError, match="Restore a checkpoint first"):
        gx.convert("run/100", tx, PARAMS)
    plateau = optax.contrib.reduce_on_plateau().init(PARAMS)
    with pytest.raises(ValueError, match="no place for the saved '1/"):
        gx.convert((saved, plateau), tx, PARAMS)


@pytest.mark.parametrize("name", ["kernel", "weight", "b1"])
def test_slots_under_other_paths_are_refused_whatever_their_leaves_are_named(name):
    params = {"layer": {name: jnp.ones(3)}}
    with pytest.raises(ValueError, match=f"mu/layer/{name}.*paths that they were saved with"):
        gx.convert(ADAM.init(params), gx.groups({"*": gx.adam()}), {"model": params})
