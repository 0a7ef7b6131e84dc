"""A fused step on a mesh, and with sharded or offloaded state, equals one on a single device."""

import jax
import pytest
from jax import P
from jax.sharding import AxisType

import gradxform as gx
from tests.fused.models import STACKS, TOKENS, block, loss, plain_step, train, weights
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


@pytest.mark.parametrize("spec", [P(), P(None, None, "data")], ids=["replicated", "sharded"])
def test_collectives_under_shard_map_are_no_side_effects(spec):
    def layer(x, own):
        if spec != P():
            own["up"] = jax.lax.all_gather(own["up"], "data", axis=1, tiled=True)
        return block(x, own)

    def mean_loss(params, tokens):
        value = loss(params, tokens, lambda x, layers: jax.lax.scan(layer, x, layers)[0])
        return jax.lax.pmean(value, "data")

    tx, found = gx.monitor(gx.chain(CLIP, gx.momentum(0.5))), []
    step = gx.fused_step(mean_loss, tx)

    def on_shard(*args):
        found.append(step.explain(*args))
        return step(*args)

    trees = weights(), tx.init(weights())
    specs = jax.tree.map(lambda x: spec if x.shape == (3, 16, 32) else P(), trees)
    with mesh(AxisType.Auto):
        sharded = jax.shard_map(on_shard, in_specs=(*specs, P("data")), out_specs=(*specs, P()))
        actual = train(sharded, tx, weights())
    assert found[0] == (2, STACKS, ["embed"], {})
    assert_as_on_one_device(actual, tx)


def test_offload():
    tx = gx.offload(TXS["adam"])
    new, state, losses = train(gx.fused_step(loss, tx), tx, weights())
    assert state.mu["layers"]["up"]["kernel"].sharding.memory_kind == "pinned_host"
    assert_as_on_one_device((new, state, losses), TXS["adam"])
