"""`auto`: its equation, the trees that it takes, and its place among the wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from benchmarks import trees
from tests.support import assert_close, assert_same, at, descend, scan, step, tree

FRESH = gx.auto(100, pretrained=False)
WIDE = (260, 260)  # too wide for SOAP


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def rms(x):
    return float(np.sqrt(np.mean(np.square(np.asarray(x, np.float64)))))


def moved(tx, params, grads):
    return jax.tree.map(jnp.subtract, scan(tx, params, grads)[0], params)


def test_the_schedule_rises_then_falls_to_zero_and_stays_there():
    def body(carry, _):
        params, state = step(FRESH, *carry, jnp.ones(2))
        return (params, state), (gx.metrics(state)["learning_rate"], params)

    _, (rates, path) = jax.lax.scan(body, (jnp.ones(2), FRESH.init(jnp.ones(2))), length=120)
    expected = np.concatenate([np.arange(1, 4) / 3, np.arange(97, 0, -1) / 97, np.zeros(20)])
    assert_close(rates, expected / 10)
    assert_same(path[-1], path[99])


@pytest.mark.parametrize(("layers", "gain"), [(0, 3), (1, 3), (2, 1)])
def test_a_vector_follows_the_equation_and_steps_less_in_a_network(layers, gain):
    grads, p = np.asarray(normal(0, 30, 5), np.float64), np.ones(5)
    tx = gx.auto(30, pretrained=False, scale=2.0, weight_decay=0.1)
    params = {"gain": jnp.ones(5), "layers": [{"kernel": jnp.ones((4, 4))}] * layers}
    found = scan(tx, params, {"gain": jnp.float32(grads), "layers": [{"kernel": None}] * layers})
    m = v = 0
    for t, g in enumerate(grads, 1):
        b = 0.75 + 0.17 * (t - 1) / 30
        m, v = b * m + (1 - b) * g, 0.95 * v + 0.05 * g * g
        ahead = b * m / (1 - b ** (t + 1)) + (1 - b) * g / (1 - b**t)
        direction = gain * ahead / np.sqrt(v / (1 - 0.95**t))
        rate = 2 * min(t / 0.9, (31 - t) / 29.1, 1) / np.sqrt(30)
        p = p - rate * (np.sqrt(0.2 * max(0.2, rms(p))) * direction + 0.1 * p)
    assert_close(found[0]["gain"], p, atol=1e-5)


@pytest.mark.parametrize("shape", [(16, 32), WIDE], ids=["soap", "muon"])
def test_under_noise_a_matrix_steps_by_the_rate_times_its_size_and_then_fades(shape):
    params = {"kernel": 3 * normal(0, *shape)}
    tx = gx.auto(200, pretrained=False, scale=1e-3)

    def body(state, index):
        grad = (index < 30) * jax.random.normal(jax.random.key(index), shape)
        updates, state = tx.update({"kernel": grad}, state, params)
        rate = gx.metrics(state)["learning_rate"]
        return state, jnp.sqrt(jnp.mean(updates["kernel"] ** 2)) / (3 * rate)

    sizes = jax.lax.scan(body, tx.init(params), jnp.arange(150))[1]
    assert sizes[29] == pytest.approx(1, abs=0.3)
    assert sizes[-1] < 0.02


def test_gradients_that_agree_move_a_matrix_by_at_most_twice_the_rate_times_its_rms():
    params, grads = {"kernel": 3 * normal(0, 16, 32)}, {"kernel": normal(1, 16, 32)}

    def body(state, _):
        updates, state = FRESH.update(grads, state, params)
        return state, updates["kernel"] / gx.metrics(state)["learning_rate"]

    steps = jax.lax.scan(body, FRESH.init(params), length=40)[1]
    assert max(map(rms, steps)) == pytest.approx(2 * rms(params["kernel"]), rel=1e-3)


def test_shapes_pick_the_method():
    shapes = {
        "narrow": {"kernel": (256, 512), "bias": (512,)},
        "wide": {"kernel": (768, 768), "bias": (768,)},
        "embed": (5000, 64),
        "position_embed": (32, 64),
        "head": {"kernel": (768, 5000)},
        "norm": {"scale": (64,)},
    }
    state = jax.eval_shape(FRESH.init, trees.fill(shapes, jnp.zeros))

    def paths(field):
        leaves = jax.tree.leaves_with_path(field)
        return {jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves}

    assert paths(state.rotated_mu) == {"narrow/kernel", "narrow/bias", "position_embed"}
    assert paths(state.trace) == {"wide/kernel"}
    assert paths(state.mu) == {"embed", "head/kernel"}
    assert paths(state.mu_2) == {"wide/bias", "norm/scale"}
    assert state.left_basis["narrow"]["kernel"].shape == (1, 257, 257)


@pytest.mark.parametrize("width", [768, 1024, 4096])
def test_a_wide_transformers_state_is_smaller_than_adamws(width):
    shapes = trees.transformer(width, 4, 50_000, 1024)
    shapes["experts"] = {"up": {"kernel": (64, width, 256)}, "down": {"kernel": (64, 256, width)}}
    params = trees.fill(shapes, lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32))
    state = jax.eval_shape(FRESH.init, params)
    assert sum(x.size for x in jax.tree.leaves(state)) < 2 * sum(
        x.size for x in jax.tree.leaves(params)
    )


@pytest.mark.parametrize("form", ["vector", "layer"])
def test_a_zeroed_linear_model_reaches_weights_five_units_away(form):
    x, solution = normal(0, 256, 50), 5 * jnp.sign(normal(1, 50, 1))
    params = {"kernel": jnp.zeros((50, 1) if form == "layer" else 50), "bias": jnp.zeros(1)}

    def loss(p):
        return jnp.mean((x @ p["kernel"].reshape(50, 1) + p["bias"] - x @ solution - 5) ** 2)

    found = descend(gx.auto(1000, pretrained=False), loss, params, 1000)
    assert_close(found["kernel"].ravel(), solution.ravel(), atol=0.01)
    assert_close(found["bias"], 5, atol=0.01)


def test_any_leaf_gets_a_step_downhill():
    shapes = {
        "scalar": (),
        "empty": (0, 4),
        "unclear": (3, 5, 7, 2, 2, 4),
        "conv": {"kernel": (3, 3, 4, 8), "bias": (8,)},
        "adapter": {"lora_a": (512, 4), "lora_b": (4, 512)},
    }
    params = trees.fill(shapes, jnp.zeros)
    grads = jax.tree.map(jnp.ones_like, params)
    updates, _ = jax.jit(FRESH.update)(grads, FRESH.init(params), params)
    assert all(np.all((x > -0.02) & (x < 0)) for x in jax.tree.leaves(updates))


def test_the_scale_of_the_loss_does_not_matter():
    params = tree() | {"gain": jnp.ones(4), "wide": {"kernel": normal(0, *WIDE)}}
    grads = jax.tree.map(lambda x: normal(1, 3, *x.shape), params)
    run = jax.jit(lambda factor: moved(FRESH, params, jax.tree.map(lambda g: factor * g, grads)))
    for factor in 2.0**-30, 2.0**40:
        assert_close(run(factor), run(1.0), rtol=1e-3, atol=1e-4)


def test_scanned_and_unrolled_layers_agree():
    sizes = np.array([0.1, 1.0, 5.0], np.float32)
    stack = {
        "dense": {"kernel": sizes[:, None, None] * normal(0, 3, 8, 16), "bias": normal(1, 3, 16)},
        "norm": {"scale": sizes[:, None] * jnp.ones((3, 16))},
    }
    grads = jax.tree.map(lambda x: normal(2, 4, *x.shape), stack)
    scanned = moved(FRESH, {"layers": stack}, {"layers": grads})["layers"]
    unrolled = moved(
        FRESH,
        [at(stack, i) for i in range(3)],
        [jax.tree.map(lambda g, i=i: g[:, i], grads) for i in range(3)],
    )
    assert_close([at(scanned, i) for i in range(3)], unrolled, rtol=1e-3, atol=1e-4)


def test_a_mask_gives_pretrained_leaves_a_small_share_of_a_fresh_step():
    params = {"body": tree(), "head": tree()}
    grads = {"body": tree(1), "head": tree(1)}
    tx = gx.auto(100, pretrained="body/*")
    updates, _ = jax.jit(tx.update)(grads, tx.init(params), params)
    assert_close(jax.tree.map(lambda x: 200 * x, updates["body"]), updates["head"])


@pytest.mark.parametrize("pretrained", [True, "*/kernel"])
def test_adapters_step_between_trained_and_fresh_leaves(pretrained):
    shapes = {
        "named": {"kernel": (8, 8), "lora_A": (8, 4), "lora_B": (4, 8)},
        "paired": {"a": (32, 2), "b": (2, 16)},
        "bottleneck": {"down": {"kernel": (32, 2)}, "up": {"kernel": (2, 32)}},
    }
    params = trees.fill(shapes, lambda shape: normal(0, *shape))
    fresh, tuned = (
        jax.jit(tx.update)(params, tx.init(params), params)[0]
        for tx in (FRESH, gx.auto(100, pretrained=pretrained))
    )
    shares = jax.tree.map_with_path(lambda p, _: 200 if p[-1].key == "kernel" else 8, params)
    assert_close(jax.tree.map(jnp.multiply, tuned, shares), fresh)


def test_steps_may_be_traced_and_batched():
    params, grads = tree(), tree(1, steps=(3,))
    batched = jax.vmap(lambda n: moved(gx.auto(n, pretrained=False), params, grads))
    assert_close(at(batched(jnp.array([20, 100])), 1), moved(FRESH, params, grads), 1e-3, 1e-5)


def test_a_finished_run_goes_on_under_a_longer_schedule():
    params, grads = jnp.ones(3), normal(0, 10, 3)
    finished, state = scan(gx.auto(10, pretrained=False), params, grads)
    extended, state = step(FRESH, finished, state, grads[0])
    assert gx.metrics(state)["learning_rate"] == pytest.approx(0.1 * 90 / 97)
    assert np.all(extended != finished)


def test_a_frozen_bias_leaves_its_kernel():
    params, grads = tree(), tree(1, steps=(3,))
    result = moved(gx.freeze(FRESH, "*/bias"), params, grads)["dense"]
    alone = moved(FRESH, *({"kernel": x["dense"]["kernel"]} for x in (params, grads)))
    assert_close(result, {"kernel": alone["kernel"], "bias": np.zeros(32)}, 1e-3, 1e-5)


def test_bfloat16_with_8_bit_state_and_accumulation_trains():
    target = {"dense": tree(1)["dense"], "embed": normal(2, 300, 16), "gain": normal(3, 16)}
    params = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.bfloat16), target)

    def loss(params):
        errors = jax.tree.map(lambda p, t: jnp.mean((p - t) ** 2), params, target)
        return sum(jax.tree.leaves(errors))

    tx = gx.accumulate(gx.compress(gx.auto(500, pretrained=False), 8), 2)
    assert loss(descend(tx, loss, params, 1000)) < 1e-3 * loss(params)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("embed", (500, 8)), ("embed", (20, 8)), ("users", (500, 8)), ("users", WIDE)],
    ids=["adam", "soap", "unnamed-soap", "unnamed-muon"],
)
def test_a_zeroed_table_trains_with_rows(name, shape):
    ids, target = jnp.array([3, 7, 3]), normal(0, shape[1])
    gradient = gx.value_and_sparse_grad(lambda p: jnp.mean((p[name][ids] - target) ** 2), name)
    tx, params = gx.auto(400, pretrained=False), {name: jnp.zeros(shape)}

    def body(_, carry):
        updates, state = tx.update(gradient(carry[0])[1], carry[1], carry[0])
        return gx.apply_updates(carry[0], updates), state

    table = jax.lax.fori_loop(0, 400, body, (params, tx.init(params)))[0][name]
    assert_close(table, jnp.zeros(shape).at[ids].set(target), atol=0.02)


def test_a_bias_gets_a_bounded_step_beside_a_kernel_with_rows():
    params = tree()
    rows = gx.Rows(jnp.array([1]), jnp.ones((1, 32)))
    grads = {"dense": {"kernel": rows, "bias": jnp.full(32, 1e6)}}
    updates, _ = FRESH.update(grads, FRESH.init(params), params)
    # The first rate is 0.1 / 3, and a row's first direction is 4 (1 - 0.75²).
    size = np.sqrt(0.25 * np.maximum(0.25, np.abs(params["dense"]["bias"])))
    assert_close(updates["dense"]["bias"], -0.1 / 3 * 1.75 * size)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 100}, "pretrained"),
        ({"steps": 100, "pretrained": None}, "False for a fresh model"),
        ({"steps": 1e-3, "pretrained": False}, r"`steps` must be in \[1, inf\)"),
        ({"steps": 100, "pretrained": False, "scale": -1}, "`scale`"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gx.auto(**arguments)
