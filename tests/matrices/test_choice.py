"""The user's `matrices` and `axes`, and the errors that ask for them."""

import pickle

import jax.numpy as jnp
import optax
import pytest

import gradxform as gx
from gradxform.matrices.choice import Matrices
from gradxform.matrices.matrix import Matrix
from gradxform.trees.paths import FlatTree
from tests.matrices.models import (
    PLAIN,
    STACKED,
    choose,
    shaped,
)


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


def test_the_users_arguments_are_given_as_reasons():
    flat = FlatTree.of(shaped({"embed": (50, 8), "t": (2, 3, 8), "v": (8, 8), "bias": (8,)}))
    found = Matrices.of("embed", {"t": (0, 2)}).classify(flat)
    assert {path: (leaf.kind, leaf.reason, leaf.layers) for path, leaf in found.items()} == {
        "bias": ("other", "a bias", ()),
        "embed": ("matrix", "named in `matrices=`", ()),
        "t": ("matrix", "named in `axes=`", (1,)),
        "v": ("other", "not in `matrices=`", ()),
    }


def test_named_axes_can_split_a_flat_kernel_and_join_a_fused_one():
    flat = FlatTree.of(shaped({"flat": (8, 24), "qkv": {"kernel": (8, 3, 2, 4)}}))
    axes = {"flat": {"inputs": 0, "outputs": -1, "splits": 3}, "qkv/kernel": (0, (1, 2, 3))}
    expected = {"flat": Matrix((0,), (1,), 3), "qkv/kernel": Matrix((0,), (1, 2, 3))}
    assert Matrices.of(None, axes).choose(flat) == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"inputs": 0, "outputs": 1, "splits": 5}, "24 outputs .* 5 equal matrices"),
        ({"inputs": 0, "outputs": 1, "splits": 0}, "splits=3"),
        ({"inputs": 0, "outputs": 1, "split": 3}, "splits=3"),
        ((0, 1, 3), "splits=3"),
    ],
)
def test_bad_splits(value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        choose(shaped({"w": (8, 24)}), axes={"w": value})
