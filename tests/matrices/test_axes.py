"""Telling a kernel's inputs, outputs and layers, on real models and on trees written by hand."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import gradxform as gx
from gradxform.matrices.choice import Matrices, layer_axes
from gradxform.trees.paths import FlatTree
from tests.matrices.models import (
    ATTENTION,
    HWIO,
    INTO_HEADS,
    KEY,
    OIHW,
    PER_LAYER,
    PLAIN,
    STACKED,
    choose,
    linen,
    scanned,
    shaped,
    under,
)
from tests.support import import_nnx


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("layers", [None, 2, 3, 4, 8])  # as many as heads, dim and width, too
@pytest.mark.parametrize("whole_block", [True, False])
def test_linen_attention(bias, layers, whole_block):
    def block(x):
        x = nn.MultiHeadDotProductAttention(2, use_bias=bias)(x)
        if whole_block:
            x = nn.Dense(8, use_bias=bias, name="mix")(nn.LayerNorm(use_bias=bias)(x))
        return x

    expected = under("MultiHeadDotProductAttention_0/", ATTENTION)
    expected |= {"mix/kernel": PLAIN} if whole_block else {}
    params = linen(scanned(block, layers) if layers else block, 5, 8)
    assert choose(params) == (under("blocks/", expected, 1) if layers else expected)


def test_as_many_heads_as_features():
    params = linen(lambda x: nn.MultiHeadAttention(4, qkv_features=8, name="a")(x), 5, 4)
    assert choose(params) == under("a/", ATTENTION)


def test_a_scanned_llama_with_an_unnamed_head():
    def block(x):
        def dense(name, features, x):
            return nn.Dense(features, use_bias=False, name=name)(x)

        h = nn.RMSNorm()(x)
        x = dense("o_proj", 8, sum(dense(f"{name}_proj", 8, h) for name in "qkv"))
        return dense("down", 8, dense("gate", 24, x) * dense("up", 24, nn.RMSNorm()(x)))

    def model(tokens):
        return nn.Dense(50)(scanned(block, 3)(nn.Embed(50, 8)(tokens)))

    names = ["q_proj", "k_proj", "v_proj", "o_proj", "gate", "up", "down"]
    expected = {f"blocks/{name}/kernel": ((1,), (2,)) for name in names}
    assert choose(linen(model, 5, dtype=int)) == expected


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("window", [(3,), (3, 3), (3, 3, 3)])
def test_a_linen_resnet(bias, window):
    def block(x):
        depthwise = nn.Conv(8, window, feature_group_count=8, use_bias=bias)
        return x + nn.Conv(8, (1,) * len(window), use_bias=bias)(nn.GroupNorm(2)(depthwise(x)))

    def model(x):
        x = block(nn.Conv(8, window, use_bias=bias, name="conv_init")(x))
        return nn.Dense(10)(scanned(block, 3)(x))

    axes = (tuple(range(len(window) + 1)), (len(window) + 1,))
    convolutions = {"Conv_0/kernel": axes, "Conv_1/kernel": axes}
    expected = convolutions | {"conv_init/kernel": axes} | under("blocks/", convolutions, 1)
    assert choose(linen(model, 1, *window, 3)) == expected


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("layers", [None, 4])
def test_linen_experts(bias, layers):
    def block(x):
        mapped = nn.vmap(nn.Dense, in_axes=None, axis_size=4, **PER_LAYER)
        x = nn.RMSNorm()(x)
        return jnp.einsum("te,etd->td", nn.Dense(4, name="router")(x), mapped(8, bias)(x))

    expected = {"router/kernel": PLAIN, "VmapDense_0/kernel": ((1,), (2,))}
    params = linen(scanned(block, layers) if layers else block, 5, 8)
    assert choose(params) == (under("blocks/", expected, 1) if layers else expected)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("stack", [(), (3,), (2, 3)])
def test_nnx(bias, stack):
    nnx = import_nnx()

    class Block(nnx.Module):
        def __init__(self, key):
            settings = {"use_bias": bias, "rngs": nnx.Rngs(key)}
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, **settings)
            self.norm = nnx.LayerNorm(8, **settings)
            self.up = nnx.Linear(8, 16, **settings)
            self.local = nnx.Conv(8, 8, (3, 3), **settings)

    def build():
        make = Block
        for _ in stack:
            make = nnx.vmap(make)
        return nnx.state(make(jax.random.split(KEY, stack)), nnx.Param)

    expected = under("attention/", ATTENTION) | {"up/kernel": PLAIN, "local/kernel": HWIO}
    assert choose(jax.eval_shape(build)) == under("", expected, len(stack))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("layers", [3, 8])
def test_stacked_equinox_blocks(bias, layers):
    def block(key):
        return {
            "attention": eqx.nn.MultiheadAttention(2, 8, use_output_bias=bias, key=key),
            "before": eqx.nn.RMSNorm(8, use_bias=bias),  # only its shape tells it from a matrix
            "mlp": eqx.nn.MLP(8, 8, 16, 1, use_bias=bias, use_final_bias=bias, key=key),
        }

    def model():
        blocks = eqx.filter_vmap(block)(jax.random.split(KEY, layers))
        return {"blocks": blocks, "embedding": eqx.nn.Embedding(50, 8, key=KEY)}

    names = [f"attention/{name}_proj" for name in ("query", "key", "value", "output")]
    names += ["mlp/layers/0", "mlp/layers/1"]
    expected = {f"blocks/{name}/weight": ((2,), (1,)) for name in names}
    assert choose(eqx.filter_eval_shape(model)) == expected


@pytest.mark.parametrize(("dims", "bias"), [(1, True), (2, True), (2, False), (3, True)])
def test_equinox_convolutions_that_share_their_outputs_are_no_stack(dims, bias):
    def model():
        layers = [
            eqx.nn.Conv(dims, inputs, 8, size, groups=groups, use_bias=bias, key=KEY)
            for inputs, size, groups in [(3, 3, 1), (8, 3, 1), (8, 3, 8), (8, 1, 1)]
        ]
        return {"body": layers, "fc": eqx.nn.Linear(8, 10, key=KEY)}

    axes = (tuple(range(1, dims + 2)), (0,))
    assert choose(eqx.filter_eval_shape(model)) == {f"body/{i}/weight": axes for i in range(4)}


BY_HAND = {
    "a bare matrix": ((4, 8), {"": PLAIN}),
    "two matrices": ({"w": (4, 4), "b": (4, 4)}, {"w": PLAIN, "b": PLAIN}),
    "one layer": ({"dense": {"kernel": (4, 8), "bias": (8,)}}, {"dense/kernel": PLAIN}),
    "an MLP": (
        {f"Dense_{i}": {"kernel": (8, n), "bias": (n,)} for i, n in enumerate([8, 8, 1])},
        {f"Dense_{i}/kernel": PLAIN for i in range(3)},
    ),
    "Haiku": (
        {
            "net/~/conv2_d": {"w": (3, 3, 4, 8), "b": (8,)},
            "net/~/conv1_d": {"w": (5, 8, 8)},
            "net/~/batch_norm": {"scale": (1, 1, 1, 8), "offset": (1, 1, 1, 8)},
            "net/multi_head_attention/query": {"w": (8, 8), "b": (8,)},
            "net/layer_stack/linear": {"w": (3, 8, 16), "b": (3, 16)},
        },
        {
            "net/~/conv2_d/w": HWIO,
            "net/~/conv1_d/w": ((0, 1), (2,)),
            "net/multi_head_attention/query/w": PLAIN,
            "net/layer_stack/linear/w": STACKED,
        },
    ),
    "a scanned Llama": (
        {"tok_embeddings": (50, 8), "layers": {"wq": (3, 8, 8), "w1": (3, 8, 24), "g": (3, 8)}},
        {"layers/wq": STACKED, "layers/w1": STACKED},
    ),
    "experts beside their router": (
        {"router": (8, 4), "w1": (4, 8, 16), "w2": (4, 16, 8)},
        {"router": PLAIN, "w1": STACKED, "w2": STACKED},
    ),
    "experts with biases": (
        {"gate": {"weight": (4, 8)}, "w1": (4, 8, 16), "b1": (4, 16)},
        {"gate/weight": PLAIN, "w1": STACKED},
    ),
    "scanned experts": (
        {
            "norm": (3, 8),
            "experts": {"wi": {"kernel": (3, 4, 8, 6)}, "wo": {"kernel": (3, 4, 6, 8)}},
        },
        {"experts/wi/kernel": ((2,), (3,)), "experts/wo/kernel": ((2,), (3,))},
    ),
    "heads, then a dense layer": (
        {"query": {"kernel": (8, 2, 4)}, "out": {"kernel": (8, 8)}},
        {"query/kernel": INTO_HEADS, "out/kernel": PLAIN},
    ),
    "a head as wide as the MLP": (
        {"embed": (32, 8), "Block_0": {"up": (8, 32), "down": (32, 8)}, "Dense_0": (8, 32)},
        {"Block_0/up": PLAIN, "Block_0/down": PLAIN},
    ),
    "a convolution for jax.lax.conv": ({"w": (8, 4, 3, 3)}, {"w": OIHW}),
}


@pytest.mark.parametrize("model", BY_HAND)
def test_trees_written_by_hand(model):
    shapes, expected = BY_HAND[model]
    assert choose(shaped(shapes)) == expected
    assert gx.muon_matrices(shaped(shapes)) == sorted(expected)
    assert choose(shaped(shapes), list(expected)) == expected


def test_layers_scanned_along_the_second_axis_are_told_by_their_biases():
    up, query = (
        {"kernel": (16, 3, 64), "bias": (64, 3)},
        {"kernel": (16, 3, 2, 8), "bias": (2, 3, 8)},
    )
    expected = {"Dense_0/kernel": ((0,), (2,)), "query/kernel": ((0,), (2, 3))}
    assert choose(shaped({"Dense_0": up, "query": query})) == expected


def test_attention_inputs_in_a_module_of_their_own_are_no_stack():
    params = shaped({name: {"kernel": (16, 4, 8)} for name in ("query", "key", "value")})
    assert set(choose(params).values()) == {INTO_HEADS}


def test_a_doubtful_stack_and_a_filtered_model_with_no_matrix_are_refused():
    conv, hidden = {"kernel": (3, 16, 16)}, optax.MaskedNode()
    for params in [
        shaped({"Dense_0": {"kernel": (16, 3, 64)}, "Dense_1": {"kernel": (64, 3, 16)}}),
        shaped({"Dense_0": {"kernel": (16, 3, 16)}, "norm": {"scale": (16, 3)}}),
        shaped([{"weight": (16, 16, 3)}] * 2),
        {name: shaped(conv) | {"bias": hidden} for name in ("stem", "temporal")},
        shaped({"head": {"weight": (8, 8)}, "activation": None}),
    ]:
        with pytest.raises(ValueError, match="axes="):
            choose(params)


def test_a_stack_may_be_deeper_than_it_is_wide():
    params = shaped({"q": {"kernel": (48, 32, 32)}, "norm": {"scale": (48, 32)}})
    assert choose(params) == {"q/kernel": STACKED}


@pytest.mark.parametrize("windows", [(3, 3), (3, 5, 7), (1, 9, 33)])
@pytest.mark.parametrize("layers", [None, 4])
def test_equinox_conv1d_layers_without_biases_are_one_matrix_each(windows, layers):
    def block(key):
        return [eqx.nn.Conv1d(32, 32, k, use_bias=False, key=key) for k in windows]

    make, key = (eqx.filter_vmap(block), jax.random.split(KEY, 4)) if layers else (block, KEY)
    expected = {f"{i}/weight": ((1, 2), (0,)) for i in range(len(windows))}
    assert choose(eqx.filter_eval_shape(make, key)) == under("", expected, bool(layers))


def test_the_same_convolutions_without_their_class_are_refused():
    with pytest.raises(ValueError, match="axes="):
        choose(shaped([{"weight": (32, 32, k)} for k in (3, 5)]))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("layers", [None, 3])
@pytest.mark.parametrize("name", ["qkv", "fused"])
def test_a_fused_kernel_is_three_matrices(bias, layers, name):
    def block(x):
        return nn.DenseGeneral((3, 2, 8), use_bias=bias, name=name)(nn.RMSNorm()(x)).sum() + x

    flat = FlatTree.of(linen(scanned(block, layers) if layers else block, 5, 16))
    ((path, matrix),) = Matrices.of(None, None).choose(flat).items()
    assert matrix.shape(flat.leaves[path].shape) == (3 * (layers or 1), 16, 16)
    assert layer_axes(flat)[path] == ((0,) if layers else ())


def test_three_heads_are_not_three_matrices():
    flat = FlatTree.of(linen(lambda x: nn.MultiHeadAttention(3)(x), 5, 12))
    assert {matrix.splits for matrix in Matrices.of(None, None).choose(flat).values()} == {1}


@pytest.mark.parametrize("bias", [True, False])
def test_every_leaf_of_a_scanned_block_has_a_layer_axis_and_no_other_leaf_does(bias):
    def block(x):
        x = nn.MultiHeadAttention(2, use_bias=bias)(nn.LayerNorm(use_bias=bias)(x))
        return nn.Conv(8, (3,), use_bias=bias)(nn.Dense(8, use_bias=bias)(x))

    def model(tokens):
        return nn.Dense(50)(scanned(block, 3)(block(nn.Embed(50, 8)(tokens))))

    found = layer_axes(FlatTree.of(linen(model, 5, dtype=int)))
    assert found == {path: (0,) if path.startswith("blocks/") else () for path in found}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ((6, 96, 96), [(0,)]),
        ((96, 96), [()]),
        ((3, 3, 8, 16), [()]),
        ((512, 8, 64), [()]),
        ({"bias": (8, 1, 1), "weight": (8, 4, 3, 3)}, [(), ()]),
        ({"bias": (3, 4, 16), "kernel": (3, 4, 8, 16)}, [(0, 1), (0, 1)]),
        ({"bias": (64, 3), "kernel": (16, 3, 64)}, [(1,), (1,)]),
        ({"query": {"bias": (3, 2, 4), "kernel": (3, 8, 2, 4)}}, [(0,), (0,)]),
    ],
)
def test_layer_axes(shapes, expected):
    assert list(layer_axes(FlatTree.of(shaped(shapes))).values()) == expected
