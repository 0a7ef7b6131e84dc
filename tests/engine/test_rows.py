"""Optimizers on `Rows`, against dense runs and NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState
from jax import P
from jax.sharding import AxisType

import gradxform as gx
from tests.support import assert_close, assert_same, import_nnx, scan, step

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
TABLE = np.float32(RNG.normal(size=(40, 8)))
# Duplicates, a negative index that names row 39 again, and indices out of range at both ends.
IDS = np.array([[3, 3, 39, -1, 40, 7], [7, 0, -41, 3, 3, 3], [5, 39, 39, 99, 1, 0]])
VALUES = np.float32(RNG.normal(size=(3, 6, 8)))
ROWS = jax.vmap(gx.Rows)(IDS, VALUES)
DENSE = np.zeros((3, 40, 8), np.float32)
for time, ids in enumerate(IDS):
    inside = (ids >= -40) & (ids < 40)
    np.add.at(DENSE[time], ids[inside], VALUES[time][inside])
TOUCHED = DENSE.any(-1, keepdims=True)


def lazily(tx):
    """The dense optimizer, with the rows of other batches put back after each step."""
    params, state = TABLE, tx.init(TABLE)
    for grad, touched in zip(DENSE, TOUCHED, strict=True):
        params, state = jax.tree.map(
            lambda new, old, touched=touched: np.where(touched, new, old) if new.ndim else new,
            step(tx, params, state, grad),
            (params, state),
        )
    return params


def clipped(library, tx):
    return library.chain(library.clip_by_global_norm(1.0), tx)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (gx.sgd(0.1), optax.sgd(0.1)),
        (
            gx.skip_nonfinite(clipped(gx, gx.adagrad(0.1, 0.1, 1e-7, True))),
            clipped(optax, optax.adagrad(0.1)),
        ),
    ],
)
def test_sgd_and_adagrad_give_the_dense_runs_numbers(ours, theirs):
    assert_close(scan(ours, TABLE, ROWS)[0], scan(theirs, TABLE, DENSE)[0])


class Yogi(gx.Rule):
    slots = {"nu": gx.Slot(nonnegative=True, initial=1.0)}

    def update(self, grad, slots, param, step):
        slots["nu"] -= 0.1 * jnp.sign(slots["nu"] - grad**2) * grad**2
        return grad / jnp.sqrt(slots["nu"]) / jnp.linalg.norm(param, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("tx", "reference", "atol"),
    [
        (gx.adamw(0.1, weight_decay=0.5), optax.adamw(0.1, weight_decay=0.5), 1e-5),
        (gx.lion(0.1), optax.lion(0.1), 1e-6),
        (gx.chain(Yogi(), gx.nesterov(0.1)),) * 2 + (1e-6,),
        (gx.compress(gx.adam(0.1), 16), optax.adam(0.1), 3e-3),
        (gx.compress(gx.adam(0.1), 8), optax.adam(0.1), 4e-2),
    ],
)
def test_other_rules_touch_only_the_batchs_rows(tx, reference, atol):
    new, state = scan(tx, TABLE, ROWS)
    assert_close(new, lazily(reference), atol=atol)
    asleep = ~TOUCHED.any(0)[:, 0]
    for a, b in zip(*map(jax.tree.leaves, ((new, state), (TABLE, tx.init(TABLE)))), strict=True):
        if a.ndim:
            assert_same(np.asarray(a)[asleep], np.asarray(b)[asleep])
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, scan(tx, TABLE, DENSE)[1])


def test_agrees_with_pytorchs_sparse_adam():
    torch = pytest.importorskip("torch", reason="needs the `torch` extra")
    table = torch.nn.Embedding.from_pretrained(torch.tensor(TABLE), freeze=False, sparse=True)
    theirs, ids = torch.optim.SparseAdam(table.parameters(), 0.1), IDS % 40
    for batch, values in zip(ids, VALUES, strict=True):
        theirs.zero_grad()
        (table(torch.tensor(batch)) * torch.tensor(values)).sum().backward()
        theirs.step()
    new = scan(gx.adam(0.1, eps_hat=True), TABLE, jax.vmap(gx.Rows)(ids, VALUES))[0]
    assert_close(new, table.weight.detach().numpy(), atol=1e-5)


def test_adagrad_with_one_accumulator_for_each_row():
    sums = np.cumsum((DENSE**2).mean(-1, keepdims=True), 0)
    for grads in (ROWS, DENSE):
        new, state = scan(gx.adagrad(0.1, per_row=True), TABLE, grads)
        assert_close(new, TABLE - 0.1 * (DENSE / (np.sqrt(sums) + 1e-8)).sum(0))
        assert state.row_sums.shape == (40,)


def test_groups_freezing_the_guard_and_eager_steps():
    params = {"a": TABLE, "frozen": TABLE, "w": np.ones(2)}
    tx = gx.groups({"w": optax.sgd(1.0), "*": gx.sgd(1.0)})
    tx = gx.skip_nonfinite(gx.freeze(gx.chain(gx.record_norm(), tx), "frozen"))
    rows, state = gx.Rows(IDS[0], VALUES[0]), tx.init(params)
    for a in (gx.Rows([2], np.full((1, 8), np.nan)), rows):
        updates, state = tx.update({"a": a, "frozen": rows, "w": np.ones(2)}, state, params)
        params = gx.apply_updates(params, updates)
    assert_close(params, {"a": TABLE - DENSE[0], "frozen": TABLE, "w": 0})
    assert updates["frozen"].indices.size == 0
    assert_close(gx.metrics(state)["grad_norm"], np.sqrt(np.sum(DENSE[0] ** 2) + 2))


def test_the_norm_sums_duplicates_first():
    assert_close(gx.global_norm({"t": gx.Rows([1, 0, 1], [1.0, 4.0, 2.0])}), 5)


def test_indices_beyond_int32_stay_out_of_range():
    for index in (np.array([2**32 + 1]), jnp.array([2**32 - 1], jnp.uint32), []):
        assert not (jnp.zeros(3) + gx.Rows(index, np.ones(len(index)))).any()


def test_small_steps_on_a_bfloat16_table_add_up():
    rows = jax.vmap(gx.Rows)(np.tile(np.arange(32), (300, 1)), np.ones((300, 32, 64), np.float32))
    new = np.float32(scan(gx.adam(1e-4), jnp.full((64, 64), 1.5, jnp.bfloat16), rows)[0])
    assert_close([1.5 - new[:32].mean(), 1.5 - new[32:].mean()], [0.03, 0], rtol=0.05)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("spec", [P("x"), P()], ids=["by row", "shard_state"])
def test_on_a_mesh(kind, spec):
    tx = clipped(gx, gx.compress(gx.adam(0.1), 8))
    expected = step(tx, TABLE, tx.init(TABLE), gx.Rows(IDS[0], VALUES[0]))[0]
    tx = tx if spec else gx.shard_state(tx, "x")
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,))):
        table = jax.device_put(TABLE, spec)
        run = jax.jit(lambda *args: step(tx, *args, gx.Rows(IDS[0], VALUES[0])))
        new, state = run(table, tx.init(table))
        assert "all-gather" not in run.lower(new, state).compile().as_text()
    assert_close(new, expected)
    assert new.sharding.is_equivalent_to(table.sharding, 2)
    assert state.nu.addressable_data(0).shape == (10, 8)


def mixing(update):
    return gx.chain(type("Mixing", (gx.Rule,), {"update": lambda self, grad, *_: update(grad)})())


@pytest.mark.parametrize(
    "tx",
    [
        gx.accumulate(gx.sgd(0.1), 2),
        gx.average(gx.sgd(0.1), 0.9),
        gx.muon(0.1),
        gx.adafactor(),
        gx.offload(gx.adam()),
        gx.chain(optax.scale(2.0), gx.sgd(0.1)),
        optax.chain(gx.sgd(0.1), optax.scale_by_schedule(lambda _: 0.5)),
        optax.chain(optax.clip(1.0), gx.sgd(0.1)),
        mixing(lambda g: g - g.mean(0)),
        mixing(lambda g: g / jnp.linalg.norm(g)),
        mixing(lambda g: jnp.cumsum(g, 0)),
        mixing(lambda g: jnp.roll(g, 1, 0)),
        mixing(lambda g: g / len(g)),
        mixing(lambda g: g * np.arange(len(g))[:, None]),
        mixing(lambda g: g @ g.T @ g),
    ],
)
def test_what_would_be_wrong_or_dense_is_refused(tx):
    with pytest.raises((TypeError, ValueError), match="Rows"):
        step(tx, jnp.asarray(TABLE), tx.init(TABLE), gx.Rows(IDS[0], VALUES[0]))


@pytest.mark.parametrize(
    "first", [gx.scale_by_path({"*": np.arange(40.0)}), gx.gradient_noise(1.0, key=0)], ids=repr
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_rows_get_the_factors_noise_and_rounding_of_the_whole_table(first, dtype):
    tx, table = gx.chain(first, gx.sgd(0.01)), jnp.asarray(TABLE + 9, dtype)
    rows = gx.Rows([7, 3, 30], VALUES[0, :3])
    sparse, dense = (step(tx, table, tx.init(table), x)[0] for x in (rows, 0.0 * TABLE + rows))
    assert_close(np.float32(sparse[rows.indices]), np.float32(dense[rows.indices]))


@pytest.mark.parametrize("shape", [(8, 40), (400,)])
def test_8_bit_state_with_no_scale_for_each_row_is_refused(shape):
    tx, table = gx.compress(gx.adam(), 8), jnp.ones(shape)
    with pytest.raises(ValueError, match="16-bit slots need no scales"):
        tx.update(gx.Rows([0], table[:1]), tx.init(table), table)


@pytest.mark.parametrize("bits", [32, 16, 8])
def test_a_step_neither_copies_nor_passes_over_the_table(bits):
    tx = gx.chain(gx.gradient_noise(0.1, key=0), gx.adamw())
    tx = gx.skip_nonfinite(clipped(gx, tx if bits == 32 else gx.compress(tx, bits)))
    gradient = gx.value_and_sparse_grad(lambda table: jnp.sum(table[IDS] ** 2), "*")

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(table, state):
        return step(tx, table, state, gradient(table)[1])

    table = jax.ShapeDtypeStruct((10**7, 8), jnp.float32)
    program = train.lower(table, jax.eval_shape(tx.init, table)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10**5
    assert not re.search(r"\[10000000,8\]\S* copy\(", program.as_text())


def test_through_a_linen_train_state():
    model = linen.Embed(
        40, 8, embedding_init=linen.with_partitioning(linen.initializers.ones, ("x", None))
    )
    state = TrainState.create(
        apply_fn=None, params=model.init(jax.random.key(0), IDS), tx=gx.adagrad(0.5)
    )
    gradient = gx.value_and_sparse_grad(lambda p: model.apply(p, IDS[0, :3]).sum(), "*/embedding")
    new = jax.jit(lambda state: state.apply_gradients(grads=gradient(state.params)[1]))(state)
    assert_close(
        new.params["params"]["embedding"].value[:, 0], 1 - 0.5 * np.isin(range(40), [3, 39])
    )


def test_through_an_nnx_optimizer():
    nnx = import_nnx()
    model = nnx.Embed(40, 8, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, gx.adagrad(0.5), wrt=nnx.Param)
    gradient = gx.value_and_sparse_grad(lambda model: model(IDS[0, :3]).sum(), "embedding")
    nnx.jit(lambda model, optimizer: optimizer.update(model, gradient(model)[1]))(model, optimizer)
    assert_close(model.embedding[:, 0], 1 - 0.5 * np.isin(range(40), [3, 39]))


def test_an_optax_chain_may_change_the_dense_leaves_beside_rows():
    params = {"table": jnp.zeros((3, 1)), "bias": jnp.zeros(1)}
    grads = {"table": gx.Rows([2], [[4.0]]), "bias": jnp.ones(1)}
    tx = optax.chain(optax.masked(optax.scale(2.0), {"table": False, "bias": True}), gx.sgd(0.5))
    new, _ = step(tx, params, tx.init(params), grads)
    assert_close(new, {"table": np.array([[0], [0], [-2.0]]), "bias": np.array([-1.0])})


# 144 is a Fibonacci number, so the golden-ratio dither meets such a row least evenly.
@pytest.mark.parametrize(("period", "error"), [(1, 0.1), (144, 0.25)])
def test_8_bit_rows_follow_a_long_decay(period, error):
    table, tx, visits = jnp.zeros((512, 16)), gx.compress(gx.adam(1.0), 8), 4000
    sizes = jnp.where(jnp.arange(visits) < 100, 1.0, 1e-3)

    def visit(state, size):
        grads = gx.Rows(jnp.arange(0, 512, 16), jnp.full((32, 16), size))
        state = tx.update(grads, state, table)[1]
        return state._replace(count=state.count + period - 1), None

    state = jax.lax.scan(visit, tx.init(table), sizes)[0]
    nu = gx.convert(state, gx.adam(1.0), table).nu[::16]
    expected = 0.001 * np.sum(np.float64(sizes) ** 2 * 0.999 ** np.arange(visits)[::-1])
    assert np.sqrt(np.mean((np.sqrt(expected / nu) - 1) ** 2)) < error
