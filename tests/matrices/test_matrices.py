"""The choice of hidden matrices and of their axes, on real models and on checkpoints' names."""

import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.traverse_util import unflatten_dict

import gradxform as gx
from gradxform.matrices.choice import Matrices
from gradxform.trees.paths import FlatTree
from tests.support import import_nnx

KEY = jax.random.key(0)
PER_LAYER = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
PLAIN = ((0,), (1,))
HWIO, OIHW = ((0, 1, 2), (3,)), ((1, 2, 3), (0,))
INTO_HEADS, OUT_OF_HEADS = ((0,), (1, 2)), ((0, 1), (2,))
ATTENTION = dict.fromkeys(["query/kernel", "key/kernel", "value/kernel"], INTO_HEADS)
ATTENTION["out/kernel"] = OUT_OF_HEADS


def choose(params, matrices=None, axes=None):
    chosen = Matrices.of(matrices, axes).choose(FlatTree.of(params))
    return {path: (matrix.inputs, matrix.outputs) for path, matrix in chosen.items()}


def shaped(shapes):
    """A tree of arrays' stand-ins, from a tree of shapes."""
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def under(prefix, expected, stack=0):
    """The same choice inside a subtree, behind `stack` more leading axes."""
    return {
        prefix + path: tuple(tuple(axis + stack for axis in side) for side in axes)
        for path, axes in expected.items()
    }


def linen(function, *shape, dtype=jnp.float32):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return function(x)

    return jax.eval_shape(Model().init, KEY, jnp.zeros(shape, dtype))["params"]


def scanned(function, length):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return function(x), None

    stack = nn.scan(Block, length=length, **PER_LAYER)
    return lambda x: stack(name="blocks")(x, None)[0]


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


def weights(prefix, names, shape=(8, 8)):
    return {f"{prefix}{name}.weight": shape for name in names.split()}


# For each model, its hidden matrices and some of its other leaves.
CHECKPOINTS = {
    "gpt2": (
        weights("transformer.h.0.", "attn.c_attn attn.c_proj mlp.c_fc mlp.c_proj"),
        weights("", "transformer.wte transformer.wpe lm_head", (50, 8))
        | {"transformer.h.0.attn.bias": (1, 1, 16, 16), "transformer.h.0.ln_1.weight": (8,)},
    ),
    "bert": (
        weights("bert.encoder.layer.0.", "attention.self.query attention.output.dense output.dense")
        | weights("", "bert.pooler.dense cls.predictions.transform.dense"),
        weights("", "bert.embeddings.word_embeddings cls.predictions.decoder cls.seq_relationship"),
    ),
    "distilbert": (
        weights("distilbert.transformer.layer.0.", "attention.q_lin attention.out_lin ffn.lin1")
        | weights("", "vocab_transform"),
        weights("", "distilbert.embeddings.position_embeddings vocab_projector"),
    ),
    "t5": (
        weights("decoder.block.0.layer.", "0.SelfAttention.q 1.EncDecAttention.o")
        | weights("decoder.block.0.layer.", "2.DenseReluDense.wi_0 2.DenseReluDense.wo"),
        weights("", "shared lm_head decoder.block.0.layer.0.SelfAttention.relative_attention_bias"),
    ),
    "llama": (
        weights("model.layers.0.", "self_attn.q_proj mlp.gate_proj mlp.shared_expert.up_proj")
        | weights("layers.0.", "attention.wo attention.output feed_forward.w1"),
        weights("", "model.embed_tokens tok_embeddings lm_head output"),
    ),
    "vit": (
        weights("vit.encoder.layer.0.", "attention.attention.key intermediate.dense output.dense"),
        dict.fromkeys(["vit.embeddings.cls_token", "cls_token", "pos_embed", "latents"], (1, 4, 8))
        | weights("vit.embeddings.", "patch_embeddings.projection", (8, 3, 16, 16))
        | {"blocks.0.attn.relative_position_bias_table": (9, 2), "blocks.0.attn.rel_pos_h": (9, 4)}
        | {"cls": (1, 8), "blocks.0.ls": (8, 1, 1), "classifier.weight": (10, 8)},
    ),
    "resnet": (
        {"conv1.weight": (8, 3, 7, 7), "layer2.0.downsample.0.weight": (16, 8, 1, 1)}
        | weights("layer1.0.", "conv1 conv2", (8, 8, 3, 3)),
        {"layer1.0.bn1.weight": (8,), "fc.weight": (10, 16), "fc.bias": (10,)},
    ),
}


@pytest.mark.parametrize("model", CHECKPOINTS)
@pytest.mark.parametrize("nested", [False, True])
def test_pytorch_names(model, nested):
    hidden, others = CHECKPOINTS[model]
    params = shaped(hidden | others)
    expected = {
        path.replace(".", "/") if nested else path: PLAIN if len(shape) == 2 else OIHW
        for path, shape in hidden.items()
    }
    assert choose(unflatten_dict(params, sep=".") if nested else params) == expected


STACKED = ((1,), (2,))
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


@pytest.mark.parametrize(
    "shapes",
    [
        {"w": (4, 8, 16)},
        {"w": (2, 3, 8, 16), "v": (8, 8)},
        {"DenseGeneral_0": {"kernel": (4, 8, 16)}, "Dense_0": {"kernel": (16, 16)}},
        {"bias": (8,)},
        {"embedding": (50, 8), "head": (8, 50)},
        (),
    ],
)
def test_an_unclear_kernel_or_no_matrix_is_refused(shapes):
    with pytest.raises(ValueError, match=r"(?=.*matrices=)(?=.*axes=)"):
        choose(shaped(shapes))


def test_trees_that_need_no_matrix():
    bias = jnp.ones(8)
    assert choose({}) == choose({"kernel": None, "bias": bias}) == {}
    assert choose({"bias": bias}, []) == choose(shaped({"w": (4, 8, 16)}), []) == {}
    params = {"kernel": jnp.ones((8, 8)), "bias": bias}
    masked = optax.masked(gx.muon(0.1), {"kernel": False, "bias": True})
    assert masked.init(params).inner_state.mu["bias"].shape == (8,)


@pytest.mark.parametrize(
    "matrices",
    [
        "blocks/[gw]",
        ["blocks/g", "blocks/w"],
        {"blocks": {"g": True, "v": False, "w": True}},
        lambda params: {"blocks": {name: name != "v" for name in params["blocks"]}},
    ],
)
def test_an_explicit_choice_takes_any_2d_leaf_as_a_plain_matrix(matrices):
    params = shaped({"blocks": {"g": (3, 8), "v": (3, 8, 8), "w": (3, 8, 8)}})
    assert choose(params, matrices) == {"blocks/g": PLAIN, "blocks/w": STACKED}


def test_an_exact_path_is_not_read_as_a_glob():
    assert choose(shaped({"w[0]": (4, 4), "w0": (4, 4)}), ["w[0]"]) == {"w[0]": PLAIN}


def test_named_axes_override_and_add_and_the_first_pattern_wins():
    params = shaped({"embed": (50, 8), "conv": (3, 3, 8, 8), "w": (4, 8, 16), "v": (8, 8)})
    axes = {"embed": (1, 0), "w": ((0, 1), -1), ("conv", "w"): (-2, -1)}
    expected = {"embed": ((1,), (0,)), "conv": ((2,), (3,)), "w": ((0, 1), (2,)), "v": PLAIN}
    assert choose(params, axes=axes) == expected


def test_the_mask_splits_the_float_leaves_and_survives_pickling():
    mask = Matrices.of(None, {"t": (0, 1)})
    assert {pickle.loads(pickle.dumps(mask))} == {mask}
    params = shaped({"w": (4, 4), "b": (4,), "t": (2, 2, 2)})
    flat = FlatTree.of(params | {"ids": jnp.ones((4, 4), int), "hole": None, "name": "net"})
    assert mask.select(flat) == {"w", "t"} and mask.others().select(flat) == {"b"}


@pytest.mark.parametrize("name", ["Classifier_0", "embedding_model", "MultiScaleBlock_0", "heads"])
def test_a_networks_name_does_not_hide_its_matrices(name):
    layers = {str(i): {"query": {"kernel": (8, 8)}} for i in range(3)}
    assert choose(shaped({name: layers})) == {f"{name}/{i}/query/kernel": PLAIN for i in range(3)}


def test_lists_of_tables_and_of_heads_go_to_adamw():
    tables, heads = [{"weight": (50, 4)}] * 3, dict.fromkeys("abc", {"kernel": (8, 2)})  # noqa: RUF024
    params = shaped({"embeddings": tables, "heads": heads, "w1": (8, 8), "b1": (1, 8)})
    assert choose(params) == {"w1": PLAIN}


@pytest.mark.parametrize("root", ["Transformer_0", "gpt2"])
def test_a_head_is_found_under_a_root_with_a_digit(root):
    block = {"output": {"kernel": (8, 8)}}
    params = shaped({root: {"embed": (50, 8), "h_0": block, "output": {"kernel": (8, 50)}}})
    assert choose(params) == {f"{root}/h_0/output/kernel": PLAIN}


def test_equinoxs_unnamed_embedding_and_its_head_are_found():
    layers = [eqx.nn.Embedding(50, 8, key=KEY), *(eqx.nn.Linear(8, n, key=KEY) for n in (8, 50))]
    assert choose(eqx.nn.Sequential(layers)) == {"layers/1/weight": PLAIN}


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


def test_a_large_head_and_nested_tables_go_to_adamw_and_attention_heads_do_not():
    def layers(count):
        return [{"weight": (8, 8), "bias": (8,)}] * count

    tables = {"tables": {name: {"w": (50, 4)} for name in "abc"}}
    params = {
        "attn": {"heads": [{"query": layers(1)}] * 3},
        "body": layers(6),
        "classifier": layers(3),
    }
    expected = [f"attn/heads/{i}/query/0" for i in range(3)] + [f"body/{i}" for i in range(6)]
    assert list(choose(shaped(params | {"embedding": tables}))) == [f"{p}/weight" for p in expected]


def test_blocks_that_hold_tables_are_treated_alike():
    block = {"pos_emb": (16, 8), "output": {"kernel": (8, 8)}}
    assert len(choose(shaped({"layer_0": block, "layer_1": block}))) == 2


def test_a_stack_may_be_deeper_than_it_is_wide():
    params = shaped({"q": {"kernel": (48, 32, 32)}, "norm": {"scale": (48, 32)}})
    assert choose(params) == {"q/kernel": STACKED}
