"""Telling hidden matrices from tables, heads and other leaves."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from gradxform.matrices.kinds import classify
from gradxform.matrices.matrix import Matrix
from gradxform.trees.paths import FlatTree
from tests.matrices.models import KEY, OIHW, PLAIN, choose, shaped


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


def test_a_heads_last_layer_and_nested_tables_go_to_adamw_and_attention_heads_do_not():
    def layers(count):
        return [{"weight": (8, 8), "bias": (8,)}] * count

    tables = {"tables": {name: {"w": (50, 4)} for name in "abc"}}
    params = {
        "attn": {"heads": [{"query": layers(1)}] * 3},
        "body": layers(6),
        "classifier": layers(3),
    }
    expected = [f"attn/heads/{i}/query/0" for i in range(3)] + [f"body/{i}" for i in range(6)]
    expected += ["classifier/0", "classifier/1"]
    assert list(choose(shaped(params | {"embedding": tables}))) == [f"{p}/weight" for p in expected]


def test_blocks_that_hold_tables_are_treated_alike():
    block = {"pos_emb": (16, 8), "output": {"kernel": (8, 8)}}
    assert len(choose(shaped({"layer_0": block, "layer_1": block}))) == 2


def kinds(shapes):
    return {path: leaf.kind for path, leaf in classify(FlatTree.of(shaped(shapes))).items()}


def mlp(names, widths, key="kernel", bias=True):
    """Dense layers, with the shapes of Flax for a `kernel` and of PyTorch for a `weight`."""
    return {
        name: {key: (m, n) if key == "kernel" else (n, m)} | ({"bias": (n,)} if bias else {})
        for name, m, n in zip(names, widths, widths[1:], strict=False)
    }


def heads_of(shapes):
    return {path.rpartition("/")[0] for path, kind in kinds(shapes).items() if kind == "head"}


@pytest.mark.parametrize("key", ["kernel", "weight"])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "names", [("Dense_0", "Dense_1", "Dense_2"), ("8", "9", "10"), ("input", "hidden", "final")]
)
@pytest.mark.parametrize("widths", [(64, 64, 64), (32, 64, 16)])
def test_only_the_last_layer_of_a_head_is_a_head(key, bias, names, widths):
    shapes = mlp(["trunk"], (8, widths[0]), key, bias)
    shapes["policy_head"] = mlp(names, (*widths, 4), key, bias)
    shapes["value_head"] = mlp(names, (*widths, 1), key, bias)
    assert heads_of(shapes) == {f"policy_head/{names[2]}", f"value_head/{names[2]}"}
    assert len(choose(shaped(shapes))) == 5


def test_a_head_may_end_in_two_layers_or_in_one_as_wide_as_its_input():
    policy = mlp(["hidden", "mean"], (8, 8, 2)) | mlp(["log_std"], (8, 2))
    shapes = {"policy_head": policy, "head": mlp(["fc9", "fc10"], (8, 32, 8)), "trunk": (8, 8)}
    assert heads_of(shapes) == {"policy_head/mean", "policy_head/log_std", "head/fc10"}


@pytest.mark.parametrize("name", ["multi_scale_block", "time_emb_proj", "multi_scale", "bias_net"])
@pytest.mark.parametrize(("key", "bias"), [("kernel", True), ("kernel", False), ("weight", True)])
def test_a_word_in_a_dense_layers_name_does_not_hide_it(name, key, bias):
    assert kinds(mlp([name], (8, 16), key, bias))[f"{name}/{key}"] == "matrix"


def test_a_projection_of_an_embedding_needs_no_bias_to_be_a_matrix():
    linear = eqx.nn.Linear(8, 16, use_bias=False, key=KEY)
    params = {"time_emb_proj": shaped({"weight": (16, 8)}), "emb_to_hidden": linear}
    assert choose(params).keys() == {"time_emb_proj/weight", "emb_to_hidden/weight"}


@pytest.mark.parametrize("key", ["kernel", "weight", "w"])
@pytest.mark.parametrize("outputs", [0, 1])
def test_a_bias_tells_a_matrixs_outputs_whatever_its_key(key, outputs):
    shapes = {key: (8, 24), "b" if key == "w" else "bias": ((8, 24)[outputs],)}
    found = classify(FlatTree.of(shaped(shapes)))[key]
    assert found.matrix == Matrix((1 - outputs,), (outputs,)) and found.bias in shapes


def test_an_embedding_may_be_one_layer_but_not_a_network():
    shapes = {"patch_embed": mlp(["proj"], (48, 8)), "time_embedding": mlp("ab", (4, 8, 8))}
    shapes |= mlp(["input_embedding_layer"], (5, 8))
    assert list(choose(shaped(shapes))) == ["time_embedding/a/kernel", "time_embedding/b/kernel"]


@pytest.mark.parametrize("layers", [(), (3,)])
@pytest.mark.parametrize("key", ["kernel", "weight"])
def test_decay_rates_beside_layers_are_no_matrices(layers, key):
    mamba = mlp(["in_proj", "x_proj", "dt_proj"], (32, 64, 16, 64), key) | {"A_log": (64, 16)}
    rwkv = mlp(["key", "value"], (64, 64, 64), key)
    rwkv |= {"time_decay": (8, 8), "time_faaaa": (8, 8), "time_decay_w1": (64, 4)}
    blocks = shaped({"mamba": mamba, "rwkv": rwkv})
    stack = jax.tree.map(lambda x: jax.ShapeDtypeStruct(layers + x.shape, x.dtype), blocks)
    bare = [path for path in choose(stack) if not path.endswith(key)]
    assert bare == ["rwkv/time_decay_w1"] and len(choose(stack)) == 6


def test_bare_matrices_beside_layers_stay_matrices():
    bare = {"a": (8, 2), "b": (2, 16), "recurrent": (16, 16), "in_proj_weight": (24, 8)}
    assert choose(shaped(mlp(["base"], (8, 16)) | bare)).keys() == {"base/kernel", *bare}


def test_each_leaf_has_a_kind_a_reason_its_true_axes_and_its_bias():
    shapes = {"embed": {"weight": (50, 8)}, "norm": {"scale": (8,)}, "cube": {"x": (4, 8, 16)}}
    shapes |= mlp(["up", "lm_head"], (8, 16, 50), "weight")
    found = classify(FlatTree.of(shaped(shapes) | {"ids": jnp.ones((4, 4), int), "hole": None}))
    assert {path: (x.kind, x.matrix, x.bias) for path, x in found.items()} == {
        "cube/x": ("unclear", None, None),
        "embed/weight": ("table", Matrix((0,), (1,)), None),
        "lm_head/bias": ("other", None, None),
        "lm_head/weight": ("head", Matrix((1,), (0,)), "lm_head/bias"),
        "norm/scale": ("other", None, None),
        "up/bias": ("other", None, None),
        "up/weight": ("matrix", Matrix((1,), (0,)), "up/bias"),
    }
    assert found["lm_head/weight"].reason == "the last layer of `lm_head`"


def test_no_tree_makes_the_classification_fail():
    rng = np.random.default_rng(0)
    names = ["head", "heads", "embed", "qkv", "out", "conv", "experts", "norm", "router", "Dense_0"]
    keys = ["kernel", "weight", "bias", "w", "b", "A_log", "embedding"]
    for _ in range(1000):
        shapes = {}
        for _ in range(rng.integers(6)):
            module = rng.choice(names, rng.integers(3))
            for key in rng.choice(keys, 3):
                shape = rng.choice([0, 1, 2, 3, 3, 8, 8], rng.integers(6))
                shapes["/".join([*module, key])] = tuple(shape.tolist())
        for path, leaf in classify(FlatTree.of(shaped(shapes))).items():
            assert leaf.reason and all(axis < len(shapes[path]) for axis in leaf.layers)
            if leaf.matrix:
                count, rows, columns = leaf.matrix.shape(shapes[path])
                assert count * rows * columns == np.prod(shapes[path])
                assert leaf.bias is None or np.prod(shapes[leaf.bias]) == count * columns
