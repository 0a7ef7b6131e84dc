"""A state changes its width and its devices, one leaf at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P

import gradxform as gx
from tests.conversion.support import ADAM, PARAMS, RATE, assert_continues, saved_by, untyped
from tests.support import assert_same

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("bits", "bound"), [(16, 2**-8), (8, 0.08)])
def test_compressing_rounds_to_nearest_and_widening_again_changes_nothing(bits, bound):
    saved, tx = saved_by(ADAM), gx.compress(gx.adam(RATE), bits)
    packed = gx.convert(saved, tx, half := optax.tree.cast(PARAMS, jnp.bfloat16))
    assert packed.nu["dense"]["kernel"].dtype.itemsize == bits // 8
    assert_same(gx.convert(untyped(packed), tx, half), packed)
    wide = gx.convert(untyped(packed), gx.adam(RATE), PARAMS)
    for name in ("mu", "nu"):
        new, old = (getattr(state, name)["dense"]["kernel"] for state in (wide, saved[0]))
        assert np.abs(new / old - 1).max() < bound and abs(np.mean(new / old - 1)) < bound / 8
    assert_same(gx.convert(gx.convert(wide, tx, PARAMS), gx.adam(RATE), PARAMS), wide)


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


def test_slots_that_a_jitted_step_left_on_the_host_return_to_the_device():
    assert_continues(gx.offload(gx.adam(RATE)), gx.adam(RATE))
