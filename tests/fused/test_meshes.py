"""A fused step on a mesh, and with sharded or offloaded state, equals one on a single device."""

import jax
import pytest
from jax import P
from jax.sharding import AxisType

import gradxform as gx
from tests.fused.models import STACKS, TOKENS, loss, plain_step, train, weights
from tests.support import assert_close

pytestmark = pytest.mark.slow

CLIP = gx.clip_by_global_norm(0.1)
TXS = {
    "adam": gx.chain(CLIP, gx.gradient_noise(0.01, key=0), gx.adam(0.01, eps=1e-4)),
    "muon": gx.muon(0.01, eps=1e-4),
    "adafactor": gx.adafactor(0.01, 16),
}


def mesh(kind):
    return jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,)))


def assert_as_on_one_device(actual, tx):
    assert_close(actual, train(plain_step(loss, tx), tx, weights()), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("name", TXS)
def test_shard_state(name, kind):
    tx = gx.shard_state(TXS[name], "data")
    with mesh(kind):
        params, step = jax.device_put(weights(), P()), gx.fused_step(loss, tx)
        new, state, losses = train(step, tx, params)
        assert step.explain(params, state, TOKENS[0]).by_layer == STACKS
    assert_as_on_one_device((new, state, losses), TXS[name])
    assert all(x.is_fully_replicated for x in jax.tree.leaves(new))
    if name == "adam":
        assert state.mu["layers"]["up"]["kernel"].addressable_data(0).shape == (3, 4, 32)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded_parameters(kind):
    def gathered(params, tokens):
        layers = params["layers"]
        up = jax.reshard(layers["up"], P()) if kind == AxisType.Explicit else layers["up"]
        return loss(params | {"layers": layers | {"up": up}}, tokens)

    tx, params = TXS["adam"], weights()
    with mesh(kind):
        params["layers"]["up"] = jax.device_put(params["layers"]["up"], P(None, None, "data"))
        step = gx.fused_step(gathered, tx)
        new, state, losses = train(step, tx, params)
        assert step.explain(params, state, TOKENS[0]).by_layer == STACKS
    assert_as_on_one_device((new, state, losses), tx)
    for tree in new, state.nu:
        assert tree["layers"]["up"]["kernel"].addressable_data(0).shape == (3, 16, 8)


def test_offload():
    tx = gx.offload(TXS["adam"])
    new, state, losses = train(gx.fused_step(loss, tx), tx, weights())
    assert state.mu["layers"]["up"]["kernel"].sharding.memory_kind == "pinned_host"
    assert_as_on_one_device((new, state, losses), TXS["adam"])
