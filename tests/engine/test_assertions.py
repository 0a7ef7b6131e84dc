"""chex asserts, while JAX traces, what rules return and store, the updates and the new state."""

import jax
import jax.numpy as jnp
import optax
import pytest

import gradxform as gx
from gradxform.interop.transformation import transformation
from gradxform.wrappers.guard import Guard

ONES = jnp.ones(3)


def trace(tx):
    jax.eval_shape(lambda: tx.update(ONES, tx.init(ONES), ONES))


@pytest.mark.parametrize("spoil", [lambda x: x[:1], lambda x: 1j * x], ids=["shape", "dtype"])
@pytest.mark.parametrize("action", ["return", "set slot"])
def test_what_a_rule_returns_and_stores(action, spoil):
    class Spoiled(gx.Rule):
        slots = {"m": gx.Slot()}

        def update(self, grad, slots, param, step):
            slots["m"] = grad if action == "return" else spoil(grad)
            return spoil(grad) if action == "return" else grad

    with pytest.raises(ValueError, match=f"Spoiled.update must {action}"):
        trace(gx.chain(Spoiled()))


def spoiled_stage(change):
    class Spoiled(Guard):
        def update(self, *args):
            return change(*super().update(*args))

    return transformation(lambda: Spoiled(gx.sgd(0.1).update.stage))()


def test_the_shape_of_an_update():
    with pytest.raises(AssertionError, match="assert_equal_shape"):
        trace(spoiled_stage(lambda updates, state: ({"": updates[""][:1]}, state)))


@pytest.mark.parametrize(
    "spoil",
    [lambda x: jax.tree.map(jnp.atleast_1d, x), lambda x: optax.tree.cast(x, jnp.float16)],
    ids=["shape", "dtype"],
)
def test_the_new_state_against_the_old(spoil):
    with pytest.raises(AssertionError, match="assert_trees_all_equal"):
        trace(spoiled_stage(lambda updates, state: (updates, spoil(state))))
