"""A fused step takes models as they are written, in any framework."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import gradxform as gx
from tests.fused.models import (
    LAYERS,
    STACKS,
    TOKENS,
    block,
    check,
    loss,
    plain_step,
    scanned,
    train,
    weights,
)
from tests.support import assert_close, import_nnx

TX = gx.chain(gx.clip_by_global_norm(0.1), gx.momentum(0.5))
X = np.float32(np.random.default_rng(0).normal(size=(2, 4, 8)))


def unrolled(x, layers):
    for layer in layers:
        x, _ = jax.checkpoint(block)(x, layer)
    return x


def nested(x, layers):
    def outer(x, layer):
        return scanned(x, jax.tree.map(lambda w: w[None], layer)), None

    return jax.lax.scan(outer, x, layers)[0]


RUNS = {
    "no remat": lambda x, layers: jax.lax.scan(block, x, layers)[0],
    "reversed, unrolled by two": lambda x, w: jax.lax.scan(block, x, w, reverse=True, unroll=2)[0],
    "inner jit": jax.jit(scanned),
    "remat around the scan": jax.checkpoint(scanned),
    "nested scans": nested,
}


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_scans(run):
    assert check(functools.partial(loss, run=run), TX, weights()) == (2, STACKS, ["embed"], {})


def test_weights_that_are_cast_before_the_scan():
    def mixed(params, tokens):
        return loss(
            jax.jit(lambda p: jax.tree.map(lambda x: x.astype(jnp.float16), p))(params), tokens
        )

    assert check(mixed, gx.sgd(1e-3), weights(), atol=1e-3).by_layer == STACKS


def test_unrolled_layers():
    params = weights()
    params["layers"] = [jax.tree.map(lambda x: x[i], params["layers"]) for i in range(LAYERS)]  # noqa: B023
    fusion = check(functools.partial(loss, run=unrolled), TX, params)
    assert (fusion.passes, len(fusion.by_leaf), fusion.unfused) == (2, 13, {})


def test_a_stack_that_a_penalty_reads_takes_the_plain_update():
    def penalized(params, tokens):
        return loss(params, tokens) + jnp.sum(params["layers"]["up"]["kernel"] ** 2)

    fusion = check(penalized, TX, weights())
    assert fusion.by_layer == STACKS[:-1] and "penalty" in fusion.unfused["layers/up/kernel"]


def indexed(x, layers):
    return jax.lax.fori_loop(
        0, LAYERS, lambda i, x: block(x, jax.tree.map(lambda w: w[i], layers))[0], x
    )


UNFUSED = {
    "a second scan": lambda x, w: scanned(scanned(x, w), w),
    "inside a `cond`": lambda x, w: jax.lax.cond(x.sum() > 0, scanned, lambda x, _: x, x, w),
    "inside a `scan`": lambda x, w: jax.lax.map(lambda row: scanned(row, w), x),
    "as its `xs`": indexed,
    "through `rev`": lambda x, w: scanned(x, jax.tree.map(lambda w: w[::-1], w)),
}


@pytest.mark.parametrize("reason", UNFUSED)
def test_a_stack_whose_whole_gradient_exists_is_reported(reason):
    step = gx.fused_step(functools.partial(loss, run=UNFUSED[reason]), TX)
    unfused = step.explain(weights(), TX.init(weights()), TOKENS[0]).unfused
    assert list(unfused) == STACKS and all(reason in why for why in unfused.values())


@pytest.mark.slow
@pytest.mark.parametrize("reason", UNFUSED)
def test_such_a_stack_takes_the_plain_update(reason):
    check(functools.partial(loss, run=UNFUSED[reason]), TX, weights())


def test_two_stacks_and_a_leaf_that_the_loss_does_not_use():
    def both(params, tokens):
        return loss(params, tokens, lambda x, w: scanned(scanned(x, w), params["more"]))

    params = weights() | {"more": weights()["layers"], "unused": jnp.ones(3)}
    assert len(check(both, TX, params).by_layer) == 8


@pytest.mark.parametrize("remat", [lambda x: x, nn.remat])
def test_linen(remat):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
            return x + nn.Dense(8, kernel_init=init)(nn.LayerNorm()(x)), None

    stack = nn.scan(
        remat(Block),
        variable_axes={"params": 0},
        split_rngs={"params": True},
        length=3,
        metadata_params={nn.PARTITION_NAME: None},
    )()
    params = stack.init(jax.random.key(0), X[0], None)
    fusion = check(lambda p, x: jnp.mean(stack.apply(p, x, None)[0] ** 2), TX, params, X)
    assert len(fusion.by_layer) == 4


def test_nnx():
    nnx = import_nnx()
    layers = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))
    graph, params = nnx.split(layers(jax.random.split(jax.random.key(0), 3)))

    def squares(params, x):
        run = nnx.scan(nnx.remat(lambda x, layer: jnp.tanh(layer(x))), out_axes=nnx.Carry)
        return jnp.mean(run(x, nnx.merge(graph, params)) ** 2)

    assert check(squares, TX, params, X).by_layer == ["bias", "kernel"]


def test_equinox():
    keys = jax.random.split(jax.random.key(0), 3)
    model = eqx.filter_vmap(lambda key: eqx.nn.MLP(8, 8, 16, 1, key=key))(keys)

    def squares(model, x):
        arrays, rest = eqx.partition(model, eqx.is_array)
        run = jax.lax.scan(lambda x, w: (jax.vmap(eqx.combine(w, rest))(x), None), x, arrays)
        return jnp.mean(run[0] ** 2)

    step, state = gx.fused_step(squares, TX), TX.init(eqx.filter(model, eqx.is_array))
    new, _, _ = eqx.filter_jit(step)(model, state, X[0])
    updates, _ = TX.update(eqx.filter_grad(squares)(model, X[0]), state, model)
    assert_close(*(eqx.filter(m, eqx.is_array) for m in (new, eqx.apply_updates(model, updates))))
    assert (
        new.activation is model.activation and len(step.explain(model, state, X[0]).by_layer) == 4
    )


def test_aux_callbacks_and_writes_to_refs_happen_once():
    calls, counter = [], jax.new_ref(0)

    def logged(params, tokens):
        value = loss(params, tokens)
        jax.debug.callback(calls.append, value)
        counter[...] += 1
        return value, {"twice": 2 * value, "name": None}

    step, params = gx.fused_step(logged, TX, has_aux=True), weights()
    _, _, (value, aux) = jax.jit(step)(params, TX.init(params), TOKENS[0])
    jax.effects_barrier()
    assert aux == {"twice": 2 * value, "name": None} and calls == [value] and counter[...] == 1
    assert step.explain(params, TX.init(params), TOKENS[0]).passes == 2


@pytest.mark.slow
def test_parameters_that_are_refs_are_updated_in_place():
    def values(refs):
        return jax.tree.map(lambda ref: ref[...], refs)

    refs = jax.tree.map(jax.new_ref, weights())
    step = gx.fused_step(lambda refs, tokens: loss(values(refs), tokens), TX)
    state, _ = jax.jit(lambda *args: step(*args)[1:])(refs, TX.init(refs), TOKENS[0])
    assert_close((values(refs), state), train(plain_step(loss, TX), TX, weights(), TOKENS[:1])[:2])
    assert step.explain(refs, state, TOKENS[0]).by_layer == STACKS


def test_a_callback_in_the_backward_pass_is_not_repeated():
    calls = []

    def noisy(x, layer):
        jax.debug.callback(lambda: calls.append(0))
        return block(x, layer)

    logged = functools.partial(loss, run=lambda x, w: jax.lax.scan(jax.checkpoint(noisy), x, w)[0])
    counts = []
    for make in gx.fused_step, plain_step:
        jax.block_until_ready(train(make(logged, TX), TX, weights(), TOKENS[:1]))
        jax.effects_barrier()
        counts.append(len(calls))
    assert counts[1] == 2 * counts[0]


def test_without_jit_under_vmap_and_in_a_loop():
    params, step = weights(), gx.fused_step(loss, TX)
    state, expected = TX.init(params), train(plain_step(loss, TX), TX, params)
    assert_close(step(params, state, TOKENS[0])[2], expected[2][0])
    batched = jax.jit(jax.vmap(step, (None, None, 0)))(params, state, TOKENS)
    assert_close(
        jax.tree.map(lambda x: x[0], batched[0]), jax.jit(step)(params, state, TOKENS[0])[0]
    )
    carry, _ = jax.lax.scan(lambda carry, x: (step(*carry, x)[:2], None), (params, state), TOKENS)
    assert_close(carry, expected[:2])


def test_no_whole_gradient_is_held():
    def scratch(make):
        def deep(stack, x):
            return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0].sum()

        tx, stack = (
            gx.chain(gx.clip_by_global_norm(1.0), gx.adam()),
            jax.ShapeDtypeStruct((32, 256, 256), jnp.float32),
        )
        args = stack, jax.eval_shape(tx.init, stack), jnp.ones(256)
        program = jax.jit(make(deep, tx), donate_argnums=(0, 1)).lower(*args).compile()
        return program.memory_analysis().temp_size_in_bytes / stack.size

    assert scratch(gx.fused_step) < 1 and scratch(plain_step) >= 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gx.fused_step(TX, loss), "`loss_fn` must be a function"),
        (lambda: gx.fused_step(loss, gx.adam), "Call the factory"),
        (lambda: gx.fused_step(lambda p: p, TX)(X, TX.init(X)), "one real float.*mean"),
        (lambda: gx.fused_step(lambda p: (p.sum(), 1), TX)(X, TX.init(X)), "has_aux=True"),
        (lambda: gx.fused_step(jnp.sum, TX)(X, TX.init(X), lr_scale=-1), "`lr_scale`"),
        (lambda: gx.fused_step(jnp.sum, TX)(X, TX.init(X), lr_scales=1), "Did you mean"),
        (lambda: gx.fused_step(jnp.sum, TX)(TX.init(X), X), r"step\(params, state"),
        (lambda: gx.fused_step(lambda p, noisy=0: noisy, TX)(X, TX.init(X), noisy=1), "position"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
