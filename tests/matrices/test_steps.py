"""Steps of Muon and SOAP on kernels whose axes need telling, against their plain matrices."""

import equinox as eqx
import jax
import numpy as np
import pytest

import gradxform as gx
from tests.matrices.models import KEY
from tests.support import assert_close, at, scan

either = pytest.mark.parametrize("optimizer", [gx.muon, gx.soap])


def travel(tx, grads):
    """Where some steps take parameters that start at zero."""
    return scan(tx, jax.tree.map(np.zeros_like, at(grads, 0)), grads)[0]


@either
def test_query_key_and_value_step_separately_in_a_fused_kernel(optimizer):
    sizes = np.array([1e-3, 1e-3, 1])[:, None]
    grads = np.float32(np.random.default_rng(0).normal(size=(1, 16, 3, 16)) * sizes)
    tree = {"qkv": {"kernel": grads.reshape(1, 16, 3, 2, 8)}, "flat": grads.reshape(1, 16, 48)}
    tree["parts"] = [{"kernel": grads[:, :, part]} for part in range(3)]
    new = travel(optimizer(1.0, axes={"flat": {"inputs": 0, "outputs": 1, "splits": 3}}), tree)
    expected = np.stack([part["kernel"] for part in new["parts"]], 1)
    assert_close(np.sqrt(np.mean(expected**2, (0, 2))), 0.2, rtol=0.1)
    assert_close(new["qkv"]["kernel"].reshape(16, 3, 16), expected, atol=1e-3)
    assert_close(new["flat"].reshape(16, 3, 16), expected, atol=1e-3)


@either
def test_a_conv1d_without_a_bias_steps_as_one_matrix(optimizer):
    layers = [eqx.nn.Conv1d(32, 32, k, use_bias=False, key=KEY) for k in (3, 5)]
    grads = jax.tree.map(lambda x: x[None], layers)
    plain = travel(optimizer(1.0), [layer.weight.reshape(1, 32, -1) for layer in layers])
    new = travel(optimizer(1.0), grads)
    assert_close([layer.weight.reshape(32, -1) for layer in new], plain, atol=1e-3)
