"""Each optimizer against published values, a NumPy transcription of its equation, and optax."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import OPTIMIZERS, assert_close, descend, scan, step, tree


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (gx.sgd(0.01), [0.1999, -0.4998, 1.4997, 0.3004, 0.09995, -0.1999]),
        (gx.momentum(0.01, 0.2), [0.1999, -0.4998, 1.4997, 0.3004, 0.09995, -0.1999]),
        (gx.nesterov(0.01), [0.19981, -0.49962, 1.49943, 0.30076, 0.099905, -0.19981]),
        (gx.adagrad(0.01), [0.19000001, -0.49, 1.49, 0.31, 0.09000002, -0.19000001]),
        (gx.rmsprop(0.01), [0.100001, -0.4000005, 1.40000033, 0.39999975, 1.99996e-6, -0.100001]),
        (
            gx.adam(0.001, eps=1e-7, eps_hat=True),
            [0.19900032, -0.49900016, 1.49900011, 0.30099992, 0.09900063, -0.19900032],
        ),
        (gx.adadelta(), [0.19698489, -0.49687653, 1.49685515, 0.30315244, 0.09732739, -0.19698489]),
    ],
)
def test_one_step(tx, expected, dtype):
    params = {"W1": np.array([[0.2, -0.5], [1.5, 0.3]], dtype), "b1": np.array([0.1, -0.2], dtype)}
    grads = {
        "W1": np.array([[0.01, -0.02], [0.03, -0.04]], dtype),
        "b1": np.array([0.005, -0.01], dtype),
    }
    new, _ = step(tx, params, tx.init(params), grads)
    tolerance = 6e-9 if dtype == np.float64 else 2e-7
    assert_close(np.append(new["W1"], new["b1"]), np.array(expected), 0, tolerance)


def bowl(p):
    return p[0] ** 2 / 20 + p[1] ** 2


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (gx.sgd(0.95), [-0.350392996, 0.084782317]),
        (gx.momentum(0.1), [0.896413858, 0.088085602]),
        (gx.nesterov(0.1), [0.689614902, -0.000679906]),
        (gx.adagrad(1.5), [-0.120162255, 0.0]),
        (gx.rmsprop(0.15), [-0.091098712, 0.0]),
        (gx.adam(0.3), [0.136014617, 0.318245389]),
    ],
)
def test_thirty_steps_in_a_narrow_bowl(tx, expected):
    assert_close(descend(tx, bowl, jnp.array([-7.0, 2.0]), 30), np.array(expected), 0, 1e-9)


# Each direction(g, p, t, s) is an equation as printed; `s` holds its slots, which start at zero.
def heavy_ball(g, p, t, s):
    s["a"] = 0.9 * s["a"] + g
    return s["a"]


def adagrad(g, p, t, s):
    s["h"] += g**2
    return g / (np.sqrt(s["h"]) + 1e-8)


def adadelta(g, p, t, s):
    s["G"] = 0.9 * s["G"] + 0.1 * g**2
    d = g * np.sqrt(s["H"] + 1e-6) / np.sqrt(s["G"] + 1e-6)
    s["H"] = 0.9 * s["H"] + 0.1 * d**2
    return d


def rmsprop(g, p, t, s, centered=False):
    s["h"] = 0.99 * s["h"] + 0.01 * g**2
    s["m"] = 0.99 * s["m"] + 0.01 * g
    return g / (np.sqrt(s["h"] - centered * s["m"] ** 2) + 1e-8)


def adam(g, p, t, s, eps_hat=None):
    s["m"] = 0.9 * s["m"] + 0.1 * g
    s["v"] = 0.999 * s["v"] + 0.001 * g**2
    if eps_hat:
        return np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * s["m"] / (np.sqrt(s["v"]) + eps_hat)
    return s["m"] / (1 - 0.9**t) / (np.sqrt(s["v"] / (1 - 0.999**t)) + 1e-8)


def lion(g, p, t, s):
    direction = np.sign(0.9 * s["m"] + 0.1 * g) + 1e-3 * p
    s["m"] = 0.99 * s["m"] + 0.01 * g
    return direction


def decaying(count):
    return 0.01 / (1 + 0.01 * jnp.asarray(count, float))


EQUATIONS = [
    (gx.sgd(decaying), lambda g, p, t, s: g),
    (gx.momentum(decaying), heavy_ball),
    (gx.nesterov(decaying), lambda g, p, t, s: g + 0.9 * heavy_ball(g, p, t, s)),
    (gx.adagrad(decaying), adagrad),
    (gx.adadelta(decaying), adadelta),
    (gx.rmsprop(decaying), rmsprop),
    (
        gx.rmsprop(decaying, centered=True, momentum=0.9),
        lambda g, p, t, s: heavy_ball(rmsprop(g, p, t, s, centered=True), p, t, s),
    ),
    (gx.adam(decaying), adam),
    (gx.adam(decaying, eps=1e-3, eps_hat=True), lambda *args: adam(*args, eps_hat=1e-3)),
    (gx.adamw(decaying, weight_decay=0.1), lambda g, p, t, s: adam(g, p, t, s) + 0.1 * p),
    (gx.lion(decaying), lion),
    (gx.chain(gx.l1_penalty(0.3), gx.sgd(decaying)), lambda g, p, t, s: g + 0.3 * np.sign(p)),
    (
        gx.chain(gx.weight_decay(decaying), gx.adam(decaying)),
        lambda g, p, t, s: adam(g + 0.01 / (1 + 0.01 * (t - 1)) * p, p, t, s),
    ),
    (
        gx.chain(gx.clip_by_global_norm(4.0), gx.sgd(decaying)),
        lambda g, p, t, s: g * min(1, 4 / np.linalg.norm(g)),
    ),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 2e-5)])
@pytest.mark.parametrize(("tx", "direction"), EQUATIONS)
def test_300_steps_follow_the_equation(tx, direction, dtype, tolerance):
    start, *grads = np.random.default_rng(0).normal(size=(301, 16))
    p, slots = start, collections.defaultdict(float)
    for t, g in enumerate(grads, 1):
        p = p - 0.01 / (1 + 0.01 * (t - 1)) * direction(g, p, t, slots)
    assert_close(scan(tx, start.astype(dtype), np.array(grads, dtype))[0], p, 0, tolerance)


def matrices(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (gx.sgd(0.1), optax.sgd(0.1)),
        (gx.momentum(0.1), optax.sgd(0.1, 0.9)),
        (gx.nesterov(0.1), optax.sgd(0.1, 0.9, nesterov=True)),
        (gx.adagrad(0.1, 0.1, 1e-7, eps_in_sqrt=True), optax.adagrad(0.1)),
        (gx.rmsprop(0.1, 0.9, eps_in_sqrt=True), optax.rmsprop(0.1)),
        (gx.rmsprop(0.1, 0.9, eps_in_sqrt=True, centered=True), optax.rmsprop(0.1, centered=True)),
        (gx.adam(0.1), optax.adam(0.1)),
        (gx.adam(0.1, nesterov=True), optax.nadam(0.1)),
        (gx.adamw(decaying, mask="*/kernel"), optax.adamw(decaying, mask=matrices)),
        (gx.lion(0.1, mask=matrices), optax.lion(0.1, mask=matrices)),
        (
            gx.chain(gx.momentum(0.1), gx.clip_by_global_norm(1.0)),
            optax.chain(optax.sgd(0.1, 0.9), optax.clip_by_global_norm(1.0)),
        ),
    ],
)
def test_agrees_with_optax(ours, theirs, dtype):
    params, grads = tree(0, dtype), tree(1, dtype, steps=(200,))
    assert_close(scan(ours, params, grads)[0], scan(theirs, params, grads)[0], 1e-9, 1e-9)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"learning_rate": 0.01, "min_dim_size_to_factor": 4, "clipping_threshold": 0.5},
        {
            "learning_rate": decaying,
            "min_dim_size_to_factor": 4,
            "momentum": 0.9,
            "weight_decay_rate": 0.01,
            "weight_decay_mask": matrices,
        },
        {
            "learning_rate": 0.01,
            "factored": False,
            "multiply_by_parameter_scale": False,
            "clipping_threshold": None,
        },
    ],
)
def test_adafactor_agrees_with_optax(settings):
    """optax computes the decay in float32."""
    rng, shapes = np.random.default_rng(0), [(3,), (8, 5), (6, 6), (2, 4, 9), (7, 2, 7)]
    params, grads = ([rng.normal(size=(*n, *shape)) for shape in shapes] for n in ((), (10,)))
    ours, theirs = (scan(lib.adafactor(**settings), params, grads)[0] for lib in (gx, optax))
    assert_close(ours, theirs)


def test_adafactor_needs_about_four_bytes_for_each_bfloat16_parameter():
    params = jax.ShapeDtypeStruct((1024, 4096), jnp.bfloat16)
    arrays = jax.tree.leaves((params, params, jax.eval_shape(gx.adafactor().init, params)))
    assert sum(x.size * x.dtype.itemsize for x in arrays) < 4.01 * params.size


def test_adadelta_agrees_with_optax_on_real_numbers():
    """optax's squares a complex gradient, not its magnitude. The contracts cover complex input."""
    test_agrees_with_optax(gx.adadelta(), optax.adadelta(1.0), np.float64)


@pytest.mark.parametrize(
    ("ours", "name", "settings"),
    [
        (gx.nesterov(0.01), "SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True}),
        (gx.adagrad(eps=1e-10), "Adagrad", {}),
        (gx.adadelta(), "Adadelta", {}),
        (gx.rmsprop(centered=True, momentum=0.9), "RMSprop", {"centered": True, "momentum": 0.9}),
        (gx.adam(), "Adam", {}),
        (gx.adamw(weight_decay=1e-2), "AdamW", {}),
    ],
)
def test_agrees_with_pytorch(ours, name, settings):
    torch = pytest.importorskip("torch", reason="needs the `torch` extra")
    start, *grads = np.random.default_rng(0).normal(size=(101, 8))
    param = torch.tensor(start)
    theirs = getattr(torch.optim, name)([param], **settings)
    for grad in grads:
        param.grad = torch.tensor(grad)
        theirs.step()
    assert_close(scan(ours, start, np.array(grads))[0], param.numpy(), 1e-10, 1e-10)


@pytest.mark.parametrize(("tx", "look_ahead"), [(gx.momentum(0.1), 0), (gx.nesterov(0.1), 0.9)])
def test_momentum_is_the_classical_velocity_form(tx, look_ahead):
    theta, v = np.array([-7.0, 2.0]), 0
    for _ in range(50):
        v = 0.9 * v - 0.1 * np.array([0.1, 2]) * (theta + look_ahead * v)
        theta = theta + v
    assert_close(descend(tx, bowl, jnp.array([-7.0, 2.0]), 50), theta + look_ahead * v, 0, 1e-12)


def test_defaults_descend():
    assert descend(gx.adadelta(), jnp.square, jnp.array(1.0), 500) ** 2 < 1e-3
    for name in ["adagrad", "rmsprop", "adam"]:
        assert descend(OPTIMIZERS[name](), jnp.square, jnp.array(1.0), 500) ** 2 < 0.5


@pytest.mark.parametrize("rows", [130, 133, 139])
def test_adafactor_takes_its_usual_step_on_gradients_whose_squares_overflow(rows):
    tx, params = gx.adafactor(0.1), jnp.ones((rows, 140))
    assert_close(tx.update(1e30 * params, tx.init(params), params)[0], -0.1 * params)
