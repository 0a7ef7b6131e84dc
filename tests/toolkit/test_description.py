"""`describe` tells from shapes alone what `init` and `update` will do."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P

import gradxform as gx
from benchmarks.cuda.llama_8b import MODEL
from tests.support import EVERYTHING, tree


def layer(width=32):
    return {"kernel": jnp.ones((width, width), jnp.bfloat16), "bias": jnp.ones(width, jnp.bfloat16)}


PARAMS = {"embed": jnp.ones((64, 32)), "block_1": [layer(), layer()], "step": jnp.int32(0)}
OPTAX = {
    "optax": optax.adam,
    "optax around ours": lambda lr: optax.chain(optax.clip(1.0), gx.adam(lr)),
    "ours around optax": lambda lr: gx.skip_nonfinite(optax.adafactor(lr, 16)),
    "monitor": lambda lr: gx.monitor(gx.adam(lr)),
}


@pytest.mark.parametrize("name", [*EVERYTHING, *OPTAX])
def test_the_bytes_are_those_of_the_state(name):
    tx, params = (EVERYTHING | OPTAX)[name](0.1), tree(0, jnp.bfloat16)
    state = jax.tree.leaves(jax.eval_shape(tx.init, params))
    found, total = gx.describe(tx, params), sum(x.size * x.dtype.itemsize for x in state)
    assert found.state_bytes == found.device_state_bytes == total
    assert 0 <= total - sum(row.state_bytes for row in found.rows) <= 40  # counts and rates


def test_each_row_tells_what_happens_to_its_leaves():
    tx = gx.compress(gx.muon(0.1, weight_decay=0.25, mask="*/kernel"), 8)
    tx = gx.freeze(gx.freeze(gx.chain(optax.clip(1.0), tx), "embed"), "*/bias", until=7)
    bias, kernel, embed, _ = gx.describe(tx, PARAMS).rows
    assert (kernel.path, kernel.paths) == (
        "block_1/*/kernel",
        ("block_1/0/kernel", "block_1/1/kernel"),
    )
    assert (kernel.shape, kernel.dtype, kernel.matrix) == ((32, 32), "bfloat16", (1, 32, 32))
    assert kernel.rules == ("optax", "momentum", "orthogonalize", "weight_decay", "learning_rate")
    assert (kernel.decay, kernel.frozen, kernel.slots) == (0.25, False, (("trace", "8-bit"),))
    assert kernel.state_bytes == 2 * (32 * 32 + 32)
    assert (bias.matrix, bias.reason, bias.decay, bias.frozen) == (None, "a bias", 0, 7)
    assert bias.slots == (("mu", "float32"), ("nu", "float32"))
    assert (embed.frozen, embed.rules, embed.state_bytes) == (True, (), 0)


def test_layers_that_are_treated_differently_keep_their_own_rows():
    found = gx.describe(gx.freeze(gx.adam(), "1/*"), [{"w": 1.0}] * 3)
    assert [row.paths for row in found.rows] == [("0/w", "2/w"), ("1/w",)]


@pytest.mark.parametrize("spec", [P(), P(None, "model")])
@pytest.mark.parametrize(
    "tx",
    [
        gx.adafactor(0.1, 16),
        gx.shard_state(gx.compress(gx.adam(), 8), "data"),
        gx.shard_state(gx.accumulate(gx.average(optax.adam(0.1), 0.9), 2), "data"),
    ],
)
def test_the_bytes_on_each_device(tx, spec):
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        params = {"w": jax.device_put(jnp.ones((64, 32)), spec)}
        state = tx.init(params)
        shapes = {"w": jax.ShapeDtypeStruct((64, 32), jnp.float32, sharding=params["w"].sharding)}
        found = gx.describe(tx, shapes)
    assert found.device_state_bytes == sum(
        x.addressable_data(0).nbytes for x in jax.tree.leaves(state)
    )
    assert found.device_param_bytes == params["w"].addressable_data(0).nbytes


def test_offloaded_state_is_on_the_host():
    found = gx.describe(gx.offload(gx.adam()), jnp.ones(1000))
    assert (found.host_state_bytes, found.device_state_bytes) == (8000, 8)
    assert "On the host: 8 kB" in str(found)


def test_an_8b_model_needs_no_memory():
    shapes = jax.eval_shape(lambda: MODEL.init(jax.random.key(0), jnp.bfloat16))
    found = gx.describe(gx.compress(gx.adamw(), 8), shapes)
    assert found.parameters > 8e9 and 2 < found.state_bytes / found.parameters < 2.01
    assert "State: 16.1 GB" in str(found)


def test_an_equinox_model_and_an_empty_tree():
    model = eqx.nn.MLP(4, 4, 4, 2, key=jax.random.key(0))
    assert [len(row.paths) for row in gx.describe(gx.adam(), model).rows] == [3, 3]
    assert gx.describe(gx.adam(), {}).rows == []


def test_quantized_weights_are_frozen_and_count_as_bytes():
    params = {"base": jax.ShapeDtypeStruct((100, 10), jnp.int8), "lora": jnp.ones(10)}
    found = gx.describe(gx.adam(), params)
    assert [(row.dtype, row.frozen) for row in found.rows] == [("int8", True), ("float32", False)]
    assert (found.parameters, found.param_bytes, found.device_param_bytes) == (10, 1040, 1040)


def test_tuples_are_not_taken_for_shapes():
    with pytest.raises(TypeError, match="ShapeDtypeStruct"):
        gx.describe(gx.adam(), {"w": (3, 4)})


def test_paths_stay_text_in_html():
    page = gx.describe(gx.sgd(0.1), {"<script>a&b": 1.0})._repr_html_()
    assert "&lt;script&gt;a&amp;b" in page and "<script>" not in page


def test_swapped_arguments_do_not_print_the_model():
    with pytest.raises(TypeError, match="Expected a transformation") as error:
        gx.describe(PARAMS, gx.adam())
    assert len(str(error.value)) < 300
