"""`convert`: a run goes on as if nothing had happened, or there is an error."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, serialization
from jax import NamedSharding, P

import gradxform as gx
from tests.support import assert_close, assert_same, at, import_nnx, step, tree

pytestmark = pytest.mark.slow

PARAMS, GRADS = tree(0), tree(1, steps=(8,))
RATE = optax.linear_schedule(0.02, 0.005, 8)
ADAM, BIAS = optax.adam(RATE), "dense/bias"
LABELS = {"dense": {"kernel": "a", "bias": "b"}}
KERNEL = {"dense": {"kernel": True, "bias": False}}

jitted_step = jax.jit(step, static_argnums=0)


def run(tx, steps, params=PARAMS, state=None):
    state = tx.init(params) if state is None else state
    for index in steps:
        params, state = jitted_step(tx, params, state, at(GRADS, index))
    return params, state


@functools.cache
def saved_by(tx, steps=3):
    return run(tx, range(steps))[1]


def untyped(state):
    return serialization.msgpack_restore(serialization.to_bytes(state))


def assert_continues(old, new, steps=3, **keywords):
    params, saved = run(old, range(steps))
    state = gx.convert(saved, new, params, **keywords)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, new.init(params))
    assert_same(gx.convert(untyped(saved), new, params, **keywords), state)
    rest = range(steps, 8)
    assert_close(run(new, rest, params, state)[0], run(old, rest, params, saved)[0], atol=1e-5)


RMS = {"decay": 0.9, "eps_in_sqrt": True}
CENTERED = RMS | {"centered": True, "momentum": 0.5}
FACTORED = {"min_dim_size_to_factor": 16, "momentum": 0.5}
SHARED = {
    "sgd": (optax.sgd(RATE), gx.sgd(RATE)),
    "momentum": (optax.sgd(RATE, 0.9), gx.momentum(RATE)),
    "adagrad": (optax.adagrad(RATE), gx.adagrad(RATE, 0.1, 1e-7, True)),
    "adadelta": (optax.adadelta(RATE), gx.adadelta(RATE)),
    "rmsprop": (optax.rmsprop(RATE), gx.rmsprop(RATE, **RMS)),
    "adamw": (optax.adamw(RATE), gx.adamw(RATE)),
    "nadam": (optax.nadam(RATE), gx.adam(RATE, nesterov=True)),
    "lion": (optax.lion(RATE), gx.lion(RATE)),
    "adafactor": (optax.adafactor(RATE, **FACTORED), gx.adafactor(RATE, **FACTORED)),
    "schedule_free": (
        optax.contrib.schedule_free(optax.sgd(0.1), 0.1),
        gx.schedule_free(gx.sgd(0.1)),
    ),
}
WRAPPED = {
    "chain": (optax.chain(optax.clip_by_global_norm(1e9), ADAM), gx.adam(RATE)),
    "masked": (
        optax.chain(optax.masked(ADAM, KERNEL), optax.freeze({"dense": {"kernel": 0, "bias": 1}})),
        gx.freeze(gx.adam(RATE), BIAS),
    ),
    "partition": (
        optax.partition({"a": ADAM, "b": optax.sgd(0.1, 0.9)}, LABELS),
        gx.groups({BIAS: gx.momentum(0.1), "*": gx.adam(RATE)}),
    ),
    "open_window": (
        optax.apply_if_finite(optax.MultiSteps(ADAM, 2).gradient_transformation(), 5),
        gx.skip_nonfinite(gx.accumulate(gx.adam(RATE), 2)),
    ),
    "inject": (optax.inject_hyperparams(optax.sgd)(RATE, 0.9), gx.momentum(RATE)),
    "calls_outside": (
        optax.inject_hyperparams(lambda lr: gx.accumulate(gx.sgd(lambda t: lr * RATE(t)), 2))(1.0),
        gx.accumulate(gx.sgd(RATE), 2),
    ),
    "optax_stage": (ADAM, gx.chain(optax.scale_by_adam(), gx.sgd(RATE))),
    "inside_optax": (ADAM, optax.chain(optax.identity(), gx.adam(RATE))),
    "back_to_optax": (gx.adam(RATE), ADAM),
    "add_wrappers": (ADAM, gx.average(gx.skip_nonfinite(gx.accumulate(gx.adam(RATE), 1)), 0.9)),
    "remove_guard": (gx.skip_nonfinite(gx.adam(RATE)), gx.adam(RATE)),
    "split": (gx.adam(RATE), gx.groups({BIAS: gx.adam(RATE), "*": ADAM})),
    "merge": (gx.groups({BIAS: gx.adam(RATE), "*": ADAM}), gx.adam(RATE)),
    "thawed": (gx.freeze(gx.adam(RATE), BIAS, until=2),) * 2,
    "yet_to_thaw": (gx.freeze(gx.adam(RATE), BIAS, until=5),) * 2,
}


@pytest.mark.parametrize("name", SHARED | WRAPPED)
def test_a_run_continues(name):
    assert_continues(*(SHARED | WRAPPED)[name])


def test_optaxs_centered_rmsprop_with_momentum_continues_given_the_step():
    old, new = optax.rmsprop(0.01, **CENTERED), gx.rmsprop(0.01, **CENTERED)
    with pytest.raises(ValueError, match="`step=`"):
        gx.convert(saved_by(old), new, PARAMS)
    assert_continues(old, new, step=3)


def test_a_tree_that_cannot_tell_its_optimizer_asks_for_it():
    settings = RMS | {"centered": True, "bias_correction": True, "initial_scale": 0.1}
    old, new = optax.rmsprop(0.01, **settings), gx.rmsprop(0.01, **settings)
    with pytest.raises(ValueError, match="optimizer='rmsprop'"):
        gx.convert(untyped(saved_by(old)), new, PARAMS)
    assert_continues(old, new, optimizer="rmsprop")

    old = optax.chain(optax.identity(), optax.trace(0.9), optax.scale_by_learning_rate(RATE))
    with pytest.raises(ValueError, match="optimizer='sgd'"):
        gx.convert(saved_by(old), gx.momentum(RATE), PARAMS)
    assert_continues(old, gx.momentum(RATE), optimizer="sgd")


def test_the_mean_of_optaxs_muon_becomes_a_sum():
    saved = saved_by(optax.contrib.muon(0.01, beta=0.8))
    state = gx.convert(untyped(saved), gx.muon(0.01, beta=0.8), PARAMS)
    kernel, bias = GRADS["dense"]["kernel"], GRADS["dense"]["bias"]
    assert_close(state.trace["dense"]["kernel"], 0.64 * kernel[0] + 0.8 * kernel[1] + kernel[2])
    assert_close(state.mu["dense"]["bias"], 0.081 * bias[0] + 0.09 * bias[1] + 0.1 * bias[2])
    assert_close(gx.metrics(state), {"step": 3, "learning_rate": 0.01})


def test_orbax_returns_a_tree_that_converts_though_leaves_are_named_like_fields(tmp_path):
    params = {"weight": jnp.ones(3), "mu": [jnp.ones(2)], "layer": {"value": jnp.ones(4)}}
    old = gx.skip_nonfinite(gx.accumulate(gx.groups({"mu*": gx.lion(0.1), "*": gx.adam()}), 2))
    saved = old.init(params)
    for _ in range(3):
        saved = old.update(params, saved, params)[1]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved)
        checkpointer.wait_until_finished()
        assert_same(gx.convert(checkpointer.restore(tmp_path / "state"), old, params), saved)


@pytest.mark.parametrize(("bits", "bound"), [(16, 2**-8), (8, 0.08)])
def test_compressing_rounds_to_nearest_and_widening_again_changes_nothing(bits, bound):
    saved, tx = saved_by(ADAM), gx.compress(gx.adam(RATE), bits)
    packed = gx.convert(saved, tx, optax.tree.cast(PARAMS, jnp.bfloat16))
    assert packed.nu["dense"]["kernel"].dtype.itemsize == bits // 8
    assert_same(gx.convert(untyped(packed), tx, PARAMS), packed)
    wide = gx.convert(untyped(packed), gx.adam(RATE), PARAMS)
    for name in ("mu", "nu"):
        new, old = (getattr(state, name)["dense"]["kernel"] for state in (wide, saved[0]))
        assert np.abs(new / old - 1).max() < bound and abs(np.mean(new / old - 1)) < bound / 8
    assert_same(gx.convert(gx.convert(wide, tx, PARAMS), gx.adam(RATE), PARAMS), wide)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.complex64])
def test_optaxs_slots_in_the_parameters_dtype_get_ours(dtype):
    params, tx = tree(0, dtype), gx.adam()
    saved = ADAM.update(params, ADAM.init(params))[1]
    state = gx.convert(untyped(saved), tx, params)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, tx.init(params))
    expected = optax.tree.cast((saved[0].mu, saved[0].nu), jnp.complex64)
    assert_close((state.mu, state.nu), expected, rtol=0, atol=0)


def test_a_thawed_leaf_starts_as_under_a_fresh_optimizer():
    params, saved = run(gx.freeze(gx.adam(RATE), BIAS), range(3))
    tx = gx.freeze(gx.adam(RATE), BIAS, until=3)
    new = run(tx, range(3, 8), params, gx.convert(saved, tx, params))[0]["dense"]
    fresh = run(optax.adam(lambda count: RATE(count + 3)), range(3, 8), params)[0]["dense"]
    assert_close(new["bias"], fresh["bias"])
    assert_close(new["kernel"], run(ADAM, range(8))[0]["dense"]["kernel"])
    # Slots that a leaf had before it was frozen would be too large for a fresh bias correction.
    assert not gx.convert(saved_by(ADAM), tx, params).nu["dense"]["bias"].any()


def test_a_new_group_starts_at_step_zero_and_merges_only_under_until():
    params, saved = run(gx.freeze(gx.adam(0.01), BIAS), range(3))
    apart = gx.groups({BIAS: gx.adam(0.01), "*": gx.adam(0.01)})
    params, saved = run(apart, range(3, 5), params, gx.convert(saved, apart, params))
    assert (saved[BIAS].count, saved["*"].count) == (2, 5)
    with pytest.raises(ValueError, match=r"'dense/bias' are at step 2.*until=3"):
        gx.convert(saved, gx.adam(0.01), params)
    merged = gx.freeze(gx.adam(0.01), BIAS, until=3)
    new = run(merged, range(5, 8), params, gx.convert(saved, merged, params))[0]
    assert_close(new, run(apart, range(5, 8), params, saved)[0])


def test_freezing_drops_slots_and_a_closed_window_may_go():
    saved = saved_by(gx.accumulate(gx.adam(RATE), 2), 4)
    state = gx.convert(saved, gx.freeze(gx.adam(RATE), BIAS), PARAMS)
    assert state.count == 2 and state.mu["dense"]["bias"] is None
    assert_same(state.mu["dense"]["kernel"], saved.inner.mu["dense"]["kernel"])


def test_an_average_starts_when_added_carries_over_and_warns_when_removed():
    params, saved = run(ADAM, range(3))
    tx = gx.average(gx.adam(RATE), 0.9)
    params, saved = run(tx, [3], params, gx.convert(saved, tx, params))
    assert_close(gx.eval_params(saved, params), params)
    guarded = gx.skip_nonfinite(gx.compress(tx, 16))
    assert_same(gx.convert(untyped(saved), guarded, params).inner.weights, saved.weights)
    with pytest.warns(UserWarning, match="eval_params"):
        assert gx.convert(saved, gx.adam(RATE), params).count == 4


def test_a_guards_count_and_an_optax_stages_own_arrays_carry_over():
    old = optax.apply_if_finite(ADAM, 5)
    saved = old.update(jax.tree.map(lambda x: x * np.nan, PARAMS), saved_by(old), PARAMS)[1]
    report = gx.metrics(gx.convert(saved, gx.skip_nonfinite(gx.adam(RATE)), PARAMS))
    assert_close(report, {"step": 3, "skipped_steps": 1, "learning_rate": RATE(2)})
    noise = optax.add_noise(1.0, 0.5, key=0)
    params, saved = run(old := optax.chain(noise, ADAM), range(3))
    new = gx.chain(noise, gx.adam(RATE))
    ours = run(new, [3], params, gx.convert(saved, new, params))[0]
    assert_close(ours, run(old, [3], params, saved)[0])


FROZEN, WINDOW = gx.freeze(gx.adam(RATE), BIAS), gx.accumulate(gx.adam(RATE), 4)
REFUSED = [
    (optax.lion(RATE), gx.adam(), r"'dense/.*needs Adam's `mu`.*has Lion's `mu`"),
    (optax.lion(RATE), gx.groups({"*": gx.adam()}), "has Lion's `mu`"),
    (ADAM, gx.lion(0.1), r"needs Lion's `mu`.*has Adam's `mu`"),
    (ADAM, gx.rmsprop(), "needs RMSProp's `nu`"),
    (optax.adabelief(0.1), gx.adam(), "ScaleByBeliefState"),
    (ADAM, gx.sgd(0.1), r"Adam's `mu` for leaf 'dense/bias', and `tx` has no slot"),
    (optax.amsgrad(0.1), gx.adam(), "ScaleByAmsgradState"),
    (FROZEN, gx.adam(), r"no slots for leaf 'dense/bias'.*until=3.*group of their own"),
    (FROZEN, gx.freeze(gx.adam(), BIAS, until=2), "until=3"),
    (WINDOW, gx.adam(), r"accumulated 3 gradients of leaf 'dense/.*end of the window"),
    (WINDOW, gx.accumulate(gx.adam(), 2), "`every` above 3"),
    (gx.freeze(WINDOW, BIAS), gx.freeze(WINDOW, BIAS, until=0), r"'dense/bias'.*until=1"),
    (gx.muon(0.1, matrices=[]), gx.muon(0.1), r"`matrices=\[\]`"),
    (gx.muon(0.1), gx.muon(0.1, matrices=[]), r"`matrices=\['dense/kernel'\]`"),
]


@pytest.mark.parametrize(("old", "new", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_cannot_continue_is_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        gx.convert(saved_by(old), new, PARAMS)


def test_other_parameters_and_other_arguments_are_refused():
    saved, tx, dense = saved_by(ADAM), gx.adam(), PARAMS["dense"]
    with pytest.raises(ValueError, match=r"'dense/bias' has shape \(32,\).*\(1,\)"):
        gx.convert(saved, tx, {"dense": dense | {"bias": jnp.ones(1)}})
    with pytest.raises(ValueError, match="'dense/bias', which `params` lacks"):
        gx.convert(saved, tx, {"dense": {"kernel": dense["kernel"]}})
    with pytest.raises(ValueError, match="`step` is 7, but the saved state is at step 3"):
        gx.convert(saved, tx, PARAMS, step=7)
    with pytest.raises(ValueError, match="`optimizer` must be"):
        gx.convert(saved, tx, PARAMS, optimizer="yogi")
    with pytest.raises(TypeError, match="only the optimizer's state"):
        gx.convert({"params": PARAMS, "state": saved}, tx, PARAMS)
    with pytest.raises(TypeError, match="Restore a checkpoint first"):
        gx.convert("run/100", tx, PARAMS)
    plateau = optax.contrib.reduce_on_plateau().init(PARAMS)
    with pytest.raises(ValueError, match="no place for the saved '1/"):
        gx.convert((saved, plateau), tx, PARAMS)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_state_lives_where_init_would_put_it(axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    specs = {"dense": {"kernel": P(None, "model"), "bias": P()}}
    params = jax.device_put(PARAMS, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    packed, plain = gx.compress(gx.adam(RATE), 8), gx.adam(RATE)
    state = saved_by(ADAM)
    expected = gx.convert(gx.convert(state, packed, PARAMS), plain, PARAMS)
    with jax.set_mesh(mesh):
        for tx in (gx.shard_state(packed, "data"), gx.offload(plain), plain):
            state = gx.convert(state, tx, params)
            for new, fresh in zip(*map(jax.tree.leaves, (state, tx.init(params))), strict=True):
                assert new.sharding.is_equivalent_to(fresh.sharding, new.ndim)
    assert_same(state, expected)
    assert {x.sharding.num_devices for x in jax.tree.leaves(gx.convert(state, plain, PARAMS))} == {
        1
    }


def test_there_is_never_a_second_copy_of_the_state(monkeypatch):
    params = [jnp.ones((256, 256)) for _ in range(8)]
    saved, device_put, peaks = ADAM.init(params), jax.device_put, []

    def live_bytes():
        arrays = [x for x in jax.live_arrays() if x.shape == (256, 256)]
        return sum({x.unsafe_buffer_pointer(): x.nbytes for x in arrays}.values())

    def measured(*args):
        peaks.append(live_bytes())
        return device_put(*args)

    before, size = live_bytes(), 16 * params[0].nbytes
    monkeypatch.setattr(jax, "device_put", measured)
    gx.convert(saved, gx.adam(), params)
    assert max(peaks) == before
    gx.convert(saved, gx.compress(gx.adam(), 8), params)
    assert max(peaks) - before < size / 2


def test_linens_boxes_may_be_on_either_side():
    boxed = jax.tree.map(lambda x: linen.Partitioned(x, (None,) * x.ndim), PARAMS)
    tx = gx.compress(gx.adam(), 8)
    state = gx.convert(saved_by(ADAM), tx, boxed)
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(boxed))
    assert_same(gx.convert(untyped(state), tx, PARAMS), gx.convert(saved_by(ADAM), tx, PARAMS))


def test_the_state_of_an_nnx_optimizer_converts():
    nnx = import_nnx()
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    params = nnx.state(model, nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, params))
    state = gx.convert(nnx.state(optimizer)["opt_state"], gx.adam(), params)
    assert state.count == 1
    assert_close(jax.tree.leaves(state.mu), [np.full(3, 0.1), np.full((2, 3), 0.1)])


def test_a_group_named_like_a_slots_scales_carries_over():
    params = {"kernel": jnp.ones(3), "logit_scale": jnp.ones(2)}
    tx = gx.groups({"*_scale": gx.adam(), "*": gx.adam()})
    saved = tx.update(params, tx.init(params))[1]
    for form in saved, untyped(saved):
        assert_same(gx.convert(form, tx, params), saved)


@pytest.mark.parametrize("name", ["kernel", "weight", "b1"])
def test_slots_under_other_paths_are_refused_whatever_their_leaves_are_named(name):
    params = {"layer": {name: jnp.ones(3)}}
    with pytest.raises(ValueError, match=f"mu/layer/{name}.*paths that they were saved with"):
        gx.convert(ADAM.init(params), gx.groups({"*": gx.adam()}), {"model": params})


def test_a_group_with_no_slots_keeps_its_own_count_or_asks_for_it():
    def groups(slow, fast):
        return gx.groups({slow: gx.accumulate(gx.sgd(RATE), 2), fast: gx.sgd(RATE)})

    old = groups(BIAS, "*")
    assert_continues(old, groups(BIAS, "*/kernel"), steps=4)
    assert_continues(old, optax.apply_if_finite(old, 1), steps=4)
    with pytest.raises(ValueError, match=r"steps \[2, 4\].*`step=`"):
        gx.convert(saved_by(old, 4), gx.sgd(RATE), PARAMS)
    assert gx.convert(saved_by(old, 4), gx.sgd(RATE), PARAMS, step=4).count == 4


@pytest.mark.parametrize("wrap", [optax.chain, lambda tx: optax.masked(tx, True)])
def test_a_wrapped_trace_that_may_follow_the_rate_is_not_guessed(wrap):
    old = optax.chain(optax.scale(-0.1), wrap(optax.trace(0.9)))
    with pytest.raises(ValueError, match="before or after the learning rate"):
        gx.convert(saved_by(old), gx.momentum(0.1), PARAMS, step=3)
    assert_continues(old, gx.momentum(0.1), step=3, optimizer="rmsprop")


def test_a_freeze_that_optax_hides_is_explained():
    with pytest.raises(ValueError, match="cannot see a `freeze` inside optax's wrappers"):
        gx.convert(saved_by(ADAM), optax.chain(optax.identity(), FROZEN), PARAMS)


def test_a_leaf_that_has_yet_to_start_warns_when_its_until_goes():
    with pytest.warns(UserWarning, match="'dense/bias' are zero at step 3.*`until`"):
        gx.convert(saved_by(gx.freeze(gx.adam(RATE), BIAS, until=5)), gx.adam(RATE), PARAMS)


@pytest.mark.parametrize("tx", [gx.average(gx.sgd(0.1), 0.9), gx.schedule_free(gx.sgd(0.1))])
def test_averaged_weights_go_on_in_each_of_several_groups(tx):
    params, saved = run(tx, range(3))
    split = gx.groups({BIAS: tx, "*": tx})
    new, state = run(split, range(3, 8), params, gx.convert(untyped(saved), split, params))
    expected, unbroken = run(tx, range(8))
    assert_close((new, gx.eval_params(state, new)), (expected, gx.eval_params(unbroken, expected)))
