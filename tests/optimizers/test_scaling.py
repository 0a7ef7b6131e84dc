"""`scale_by_path`: factors for leaves and for layers."""

import numpy as np
import pytest

import gradxform as gx
from tests.support import assert_close, scan, tree

PARAMS, GRADS = tree(0), tree(1, steps=(6,))


def test_the_first_matching_pattern_scales_a_leaf_and_a_vector_scales_its_layers():
    ones = {"a": {"w": np.ones((3, 2)), "b": np.ones(3)}, "c": np.ones(3), "d": np.ones(3)}
    factors = {"a/b": 0.0, "a/*": np.array([1, 2, 4]), "c": lambda count: count + 0.5}
    tx = gx.scale_by_path(factors)
    expected = {"a": {"w": np.array([[1, 1], [2, 2], [4, 4]]), "b": 0}, "c": 0.5, "d": 1}
    assert_close(tx.update(ones, tx.init(ones))[0], expected)
    with pytest.raises(ValueError, match="first axis"):
        scan(gx.scale_by_path({"*": [1.0, 2.0]}), PARAMS, GRADS)
    with pytest.raises(ValueError, match="`factor` must be in"):
        gx.scale_by_path({"*": [1.0, -2.0]})
