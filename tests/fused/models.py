"""A small scanned language model, and the plain step that a fused one must equal."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradxform as gx
from tests.support import assert_close

LAYERS, WIDTH, HIDDEN, VOCABULARY = 3, 16, 32, 24
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(3, 4, 9))  # three batches
STACKS = ["layers/down/bias", "layers/down/kernel", "layers/norm/scale", "layers/up/kernel"]


def weights(dtype=jnp.float32):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(0.3 * rng.normal(size=shape), dtype)

    layers = {
        "norm": {"scale": 1 + normal(LAYERS, WIDTH)},
        "up": {"kernel": normal(LAYERS, WIDTH, HIDDEN)},
        "down": {"kernel": normal(LAYERS, HIDDEN, WIDTH), "bias": normal(LAYERS, WIDTH)},
    }
    return {"embed": normal(VOCABULARY, WIDTH), "layers": layers}


def block(x, layer):
    hidden = jnp.tanh((x * layer["norm"]["scale"]) @ layer["up"]["kernel"])
    return x + hidden @ layer["down"]["kernel"] + layer["down"]["bias"], None


def scanned(x, layers):
    return jax.lax.scan(jax.checkpoint(block), x, layers)[0]


def loss(params, tokens, run=scanned):
    """The embedding is tied to the output layer."""
    x = run(params["embed"][tokens[:, :-1]], params["layers"])
    logits = (x @ params["embed"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def plain_step(loss_fn, tx):
    def step(params, state, *args, **keywords):
        value, grads = jax.value_and_grad(loss_fn)(params, *args)
        updates, state = tx.update(grads, state, params, **keywords)
        return gx.apply_updates(params, updates), state, value

    return step


def train(step, tx, params, batches=TOKENS, **keywords):
    step, state, losses = jax.jit(step), tx.init(params), []
    for batch in batches:
        params, state, value = step(params, state, batch, **keywords)
        losses.append(value)
    return params, state, losses


def check(loss_fn, tx, params, batches=TOKENS, atol=2e-5, **keywords):
    """Require the plain step's parameters, state and losses, and return what was fused."""
    step = gx.fused_step(loss_fn, tx)
    actual, expected = (
        train(each, tx, params, batches, **keywords) for each in (step, plain_step(loss_fn, tx))
    )
    assert_close(actual, expected, rtol=1e-4, atol=atol)
    return step.explain(params, tx.init(params), batches[0], **keywords)
