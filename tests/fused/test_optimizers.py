"""With any optimizer a fused step has the plain step's numbers, in as few passes as it can."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.fused.models import STACKS, TOKENS, block, check, loss, plain_step, train, weights
from tests.support import assert_close, assert_same

CLIP = gx.clip_by_global_norm(0.1)


def adam():
    return gx.adamw(0.01, eps=1e-4)  # a smaller eps would magnify the rounding of tiny gradients


class Undeclared(gx.Rule):
    def update(self, grad, slots, param, step):
        return grad - grad.mean()


class Centered(gx.Rule):
    reach = "row"

    def update(self, grad, slots, param, step):
        return grad - grad.mean(-1, keepdims=True)


class Normalized(gx.Rule):
    reach = "element"

    def prepare(self, count, grads):
        return grads.norm()

    def update(self, grad, slots, param, step):
        return grad / step.shared


class ReadsAll(Normalized):
    def prepare(self, count, grads):
        return gx.global_norm(grads())


FUSED = {
    "adamw": (adam(), 1),
    "noise": (gx.chain(gx.gradient_noise(0.1, key=0), gx.momentum(0.1)), 1),
    "muon": (gx.muon(0.01, eps=1e-4), 1),
    "soap": (gx.soap(0.01, eps=1e-4), 1),
    "auto": (gx.auto(100, pretrained=False), 1),
    "clip and guard": (gx.skip_nonfinite(gx.chain(gx.record_norm(), CLIP, adam())), 2),
    "recorded norms": (gx.chain(gx.record_norm(), adam(), gx.record_norm("step_norm")), 1),
    "two clips": (gx.chain(CLIP, gx.scale_by_momentum(), CLIP, gx.sgd(0.1)), 3),
    "a clip in each group": (gx.groups(dict.fromkeys(["*/up/*", "*"], gx.chain(CLIP, adam()))), 2),
    "adafactor": (gx.adafactor(0.1, 16), 2),
    "guarded adafactor": (gx.skip_nonfinite(gx.adafactor(0.1, 16)), 3),
    "adafactor by layer": (gx.adafactor(0.1, 16, momentum=0.5, per_layer=True), 1),
    "until": (gx.freeze(gx.chain(CLIP, adam()), "*/up/*", until=1), 2),
    "by path": (gx.chain(gx.sgd(0.1), gx.scale_by_path({"layers/*": [1.0, 0.5, 0.0]})), 1),
    "masked decay": (
        gx.chain(gx.weight_decay(0.5, "*/kernel"), gx.adagrad(0.1, 0.1, per_row=True)),
        1,
    ),
    "average": (gx.average(gx.groups({"embed": gx.sgd(0.1), "*": adam()}), 0.9), 1),
    "schedule-free": (gx.schedule_free(gx.sgd(0.1)), 1),
    "users' rules": (gx.chain(Centered(), Normalized(), gx.sgd(0.1)), 2),
}


def check_recipe(name, loss, params, **keywords):
    """In float32, small entries of SOAP's factors carry the large ones' rounding errors."""
    with jax.enable_x64(name in ("soap", "auto")):
        return check(loss, FUSED[name][0], optax.tree.cast(params, float), **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED)
def test_every_leaf_is_fused(name):
    passes = FUSED[name][1]
    assert check_recipe(name, loss, weights(), lr_scale=0.5) == (passes, STACKS, ["embed"], {})


@pytest.mark.parametrize(
    ("tx", "reason"),
    [
        (gx.chain(Undeclared(), adam()), "Undeclared declares no `reach`"),
        (gx.chain(ReadsAll(), adam()), "reads its whole gradient"),
        (gx.accumulate(adam(), 2), "`accumulate`"),
        (gx.chain(optax.clip(0.01), adam()), "optax"),
    ],
)
def test_a_group_that_cannot_be_fused_costs_the_others_nothing(tx, reason):
    fusion = check(loss, gx.groups({"*/up/*": tx, "*": adam()}), weights())
    assert fusion.passes == 1 and fusion.by_layer == STACKS[:-1]
    assert reason in fusion.unfused["layers/up/kernel"]
    assert f"layers/up/kernel: {fusion.unfused['layers/up/kernel']}" in str(fusion)


def test_a_clip_spans_fused_and_unfused_leaves():
    tx = gx.chain(CLIP, gx.groups({"*/up/*": optax.sgd(0.1), "*": adam()}))
    assert check(loss, tx, weights()).passes == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["auto", "adafactor by layer"])
def test_a_number_for_each_layer_costs_no_pass(name):
    def gated(params, tokens):
        def layer(x, own):
            return own["gate"] * block(x, own)[0], None

        return loss(params, tokens, lambda x, layers: jax.lax.scan(layer, x, layers)[0])

    params = weights()
    params["layers"]["gate"] = jnp.array([0.5, 1.0, 1.5])
    assert check_recipe(name, gated, params) == (1, STACKS, ["embed", "layers/gate"], {})


def test_an_optax_optimizer_takes_the_plain_step():
    assert len(check(loss, optax.sgd(0.1, 0.9), weights()).unfused) == 5


def test_a_rule_by_itself_is_an_optimizer():
    x, step = jnp.array([1.0, 3.0]), gx.fused_step(lambda x: jnp.sum(x**2) / 2, Centered())
    assert step(x, gx.chain(Centered()).init(x))[0].tolist() == [0, 4]


def test_a_keyword_that_the_loss_gets_by_position_may_go_to_the_optimizer_too():
    tx, x = gx.accumulate(gx.sgd(1.0), 2), jnp.zeros(())
    step, state = gx.fused_step(lambda x, weight: weight * x, tx), tx.init(x)
    for weight in 1.0, 3.0:
        x, state, _ = step(x, state, weight, weight=weight)
    assert_close(x, -(1 * 1 + 3 * 3) / 4)


def test_a_rule_can_conjugate_complex_gradients():
    class Conjugate(gx.Rule):
        reach = "element"

        def update(self, grad, slots, param, step):
            return grad.conj()

    tx, z = gx.chain(Conjugate(), gx.sgd(0.25)), jnp.array(2 + 4j)
    assert_close(gx.fused_step(lambda z: abs(z) ** 2, tx)(z, tx.init(z))[0], 1 + 2j)


def test_frozen_leaves_are_not_differentiated():
    fusion = check(loss, gx.freeze(adam(), except_for="*/up/*"), weights())
    assert fusion == (1, ["layers/up/kernel"], [], {})


@pytest.mark.parametrize("bits", [8, 16])
def test_the_rounding_of_weights_and_slots_is_the_plain_steps(bits):
    def linear(params, tokens):  # its gradients are exact, so no rounding can differ by chance
        def layer(total, each):
            return total + sum(x.astype(float).sum() for x in jax.tree.leaves(each)), None

        return jax.lax.scan(layer, 0.0, params["layers"])[0] * tokens[0, 0]

    tx = gx.compress(gx.chain(gx.gradient_noise(1.0, key=0), gx.adamw(1e-3)), bits)
    params, step = weights(jnp.bfloat16), gx.fused_step(linear, tx)
    fused, plain = (train(each, tx, params)[:2] for each in (step, plain_step(linear, tx)))
    same = jax.tree.map(
        lambda a, b: np.isclose(np.float32(a), np.float32(b), 1e-5).mean(), fused, plain
    )
    assert min(jax.tree.leaves(same)) > 0.99
    assert np.mean(fused[0]["layers"]["up"]["kernel"] != params["layers"]["up"]["kernel"]) > 0.5
    assert step.explain(params, fused[1], TOKENS[0]).by_layer == STACKS


@pytest.mark.parametrize(("factor", "skipped"), [(np.nan, 1), (1e30, 0)])
def test_the_guard_skips_only_what_is_not_finite(factor, skipped):
    tx, params = gx.skip_nonfinite(gx.chain(CLIP, gx.sgd(1.0))), weights()
    step = gx.fused_step(lambda params: factor * loss(params, TOKENS[0]), tx)
    new, state, _ = jax.jit(step)(params, tx.init(params))
    assert gx.metrics(state)["skipped_steps"] == skipped
    assert_close(optax.tree.norm(optax.tree.sub(new, params)), 0.1 * (1 - skipped), rtol=1e-4)


def test_a_rules_callback_happens_once():
    calls = []

    class Logged(gx.Rule):
        reach = "element"

        def update(self, grad, slots, param, step):
            jax.debug.callback(lambda x: calls.append(x.shape), grad)
            return grad

    tx = gx.chain(Logged(mask="*/up/*"), CLIP, gx.sgd(0.1))
    jax.block_until_ready(train(gx.fused_step(loss, tx), tx, weights(), TOKENS[:1]))
    jax.effects_barrier()
    assert_same(calls, [(3, 16, 32)])
