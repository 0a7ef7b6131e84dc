"""Muon against a singular value decomposition."""

import inspect
import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import all_updates, assert_close, scan, tree

RNG = np.random.default_rng(0)
SPECTRA = {
    "logarithmic": np.logspace(-2, 0, 128),
    "linear": np.linspace(0.01, 1, 128),
    "flat": np.append(np.ones(127), 0.01),
    "one spike": np.append(1, np.full(127, 0.01)),
}


def direction(grad, **settings):
    tx = gx.scale_by_muon(**settings)
    return np.float64(tx.update({"w": grad}, tx.init({"w": grad}))[0]["w"])


@pytest.mark.parametrize("shape", [(128, 512), (512, 128), (128, 128)])
@pytest.mark.parametrize("target", ["cpu", "accelerator"])
def test_singular_values_end_near_one(shape, target, request):
    if target == "accelerator":
        request.getfixturevalue("accelerator_paths")
    u, _, vt = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    for spectrum, size in itertools.product(SPECTRA.values(), (1, 1e-25, 1e25)):
        result = direction(np.float32(size * u * spectrum @ vt), eps=1e-30)
        result /= 0.2 * np.sqrt(max(shape))
        assert_close(np.linalg.svd(result, compute_uv=False), 1, rtol=0.2)
        assert_close(np.diag(u.T @ result @ vt.T), 1, rtol=0.2)


def test_steps_fade_once_the_gradients_are_zero():
    grads = np.zeros((2000, 8, 8), np.float32)
    grads[0] = 0.01 * RNG.normal(size=(8, 8))
    sizes = np.abs(all_updates(gx.muon(1.0, beta=0.95), grads)).max(axis=(1, 2))
    assert sizes[350] < 0.1 * sizes[0] and sizes[500:].max() < 1e-4 * sizes[0]


@pytest.mark.parametrize("size", [1e38, 3e38])
def test_a_gradient_at_the_edge_of_float32(size):
    signs = np.float32([[1, 1], [1, -1]])
    assert_close(direction(size * signs), direction(signs), rtol=1e-4)


def test_rank_one_and_zero_gradients():
    grad = np.float32(np.outer(RNG.normal(size=128), RNG.normal(size=512)))
    first, *rest = np.linalg.svd(direction(grad) / (0.2 * np.sqrt(512)), compute_uv=False)
    assert 0.8 < first < 1.2 and max(rest) < 0.01
    assert not direction(0 * grad).any()


def test_matrices_get_nesterov_momentum_and_the_rest_adamw():
    params, grads = tree(0), tree(1, steps=(3,))
    new = scan(gx.muon(0.1, weight_decay=0.5), params, grads)[0]["dense"]
    assert_close(
        new["bias"],
        scan(optax.nadamw(0.1, b2=0.95, weight_decay=0.5), params, grads)[0]["dense"]["bias"],
        atol=1e-5,
    )
    p, a = np.asarray(params["dense"]["kernel"]), 0
    for g in np.asarray(grads["dense"]["kernel"]):
        a = 0.9 * a + g
        p = p - 0.1 * (direction(g + 0.9 * a) + 0.5 * p)
    assert_close(new["kernel"], p, atol=1e-3)


def test_named_axes_tell_a_convolution_from_stacked_layers():
    grad = np.float32(np.random.default_rng(0).normal(size=(4, 8, 16)))
    convolution = direction(grad, axes={"w": ((0, 1), 2)})
    assert_close(convolution, direction(grad.reshape(32, 16)).reshape(grad.shape), atol=1e-3)
    stacked = direction(grad, axes={"w": (0, -1)})
    assert_close(stacked, np.stack([direction(grad[:, i]) for i in range(8)], 1), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"matrices": "w"}, "no matrix"),
        ({"axes": {"w": (0, 3)}}, "not distinct axes"),
        ({"axes": {"w": (2, -1)}}, "not distinct axes"),
        ({"axes": {"w": 1}}, r"\(inputs, outputs\)"),
        ({"axes": {"v": (0, 1)}}, "matches no leaf"),
    ],
)
def test_bad_axes(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gx.muon(0.1, **settings).init({"w": jnp.ones((2, 2, 2))})


def test_a_large_matrix_takes_the_same_steps_as_its_small_twin():
    """Padding with zeros changes only the factor `√max(m, n)`."""
    small = np.float32(np.random.default_rng(0).normal(size=(32, 128)))
    large = np.pad(small, [(0, 224), (0, 384)])
    assert_close(direction(large)[:32, :128], 2 * direction(small), atol=1e-3)
    assert not direction(0 * large).any()


OPTAX_KEYWORDS = {
    "adam_weight_decay": 0.25,
    "adam_b1": 0.5,
    "adam_b2": 0.999,
    "adam_eps_root": 0.1,
    "consistent_rms": 0.4,
    "weight_decay": 0.5,
}


def test_optaxs_keywords_give_optaxs_steps():
    params, grads = tree(0)["dense"], tree(1, steps=(3,))["dense"]
    ours = scan(gx.muon(0.1, **OPTAX_KEYWORDS), params, grads)[0]
    theirs = scan(optax.contrib.muon(0.1, beta=0.9, **OPTAX_KEYWORDS), params, grads)[0]
    assert_close(ours["bias"], theirs["bias"], atol=1e-5)
    # The two iterations leave the singular values at different points near 1.
    moved = np.linalg.norm(theirs["kernel"] - params["kernel"])
    assert np.linalg.norm(ours["kernel"] - theirs["kernel"]) < 0.25 * moved
    grad = grads["kernel"][0]
    assert_close(direction(grad, consistent_rms=0.4), 2 * direction(grad))


def test_each_decay_reaches_its_own_leaves_within_the_mask():
    params = {"a": jnp.ones((4, 4)), "b": jnp.ones((4, 4)), "u": jnp.ones(4), "v": jnp.ones(4)}
    decays = {"weight_decay": 0.5, "adam_weight_decay": 0.125}
    tx = gx.muon(2.0, weight_decay_mask=["a", "u"], mu_dtype="bfloat16", **decays)
    updates, state = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    assert [float(x.mean()) for x in updates.values()] == [-1, 0, -0.25, 0]
    assert state.trace["a"].dtype == state.mu["u"].dtype == jnp.bfloat16


def test_each_of_optaxs_keywords_is_taken_or_explained():
    theirs, ours = (inspect.signature(f).parameters for f in (optax.contrib.muon, gx.muon))
    for name in theirs.keys() - ours.keys():
        with pytest.raises(TypeError, match=f"optax's `{name}`. (Remove it|Choose|Use)"):
            gx.muon(0.1, **{name: theirs[name].default})


def test_groups_give_adamw_a_rate_of_its_own():
    params, grads = tree(0)["dense"], tree(1, steps=(3,))["dense"]
    tx = gx.groups({tuple(gx.muon_matrices(params)): gx.muon(0.1), "*": gx.adamw(0.01)})
    new = scan(tx, params, grads)[0]
    assert_close(new["kernel"], scan(gx.muon(0.1), params, grads)[0]["kernel"])
    assert_close(new["bias"], scan(optax.adamw(0.01), params, grads)[0]["bias"])
