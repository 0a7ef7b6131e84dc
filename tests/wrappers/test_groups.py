"""`groups` gives each leaf the transform of its first matching pattern."""

import gradxform as gx
from tests.support import assert_close, scan
from tests.wrappers.support import GRADS, PARAMS, REFERENCE, either, kernel


@either
def test_the_first_matching_group_takes_a_leaf(inner):
    new, state = scan(gx.groups({"*/bias": gx.sgd(0.5), "*": inner}), PARAMS, GRADS)
    assert_close(kernel(new), scan(REFERENCE, kernel(PARAMS), kernel(GRADS))[0])
    bias = PARAMS["dense"]["bias"] - 0.5 * GRADS["dense"]["bias"].sum(0)
    assert_close(new["dense"]["bias"], bias)
    report = gx.metrics(state)
    assert report["step"] == report["groups"]["*"]["step"] == 6
    assert report["groups"]["*/bias"] == {"step": 6, "learning_rate": 0.5}
