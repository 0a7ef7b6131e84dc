"""SOAP against NumPy transcriptions that keep everything in the parameters' own basis."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import all_updates, assert_close, descend, scan

RNG = np.random.default_rng(0)
either = pytest.mark.parametrize("paper", [False, True], ids=["default", "paper"])


def paper_form(grads, every):
    """Step, then refresh. The bases start as the identity."""
    left = right = m = v = 0
    ql, qr = (np.eye(n) for n in grads[0].shape)
    for t, g in enumerate(grads, 1):
        m = 0.9 * m + 0.1 * g
        v = 0.9 * v + 0.1 * (ql.T @ g @ qr) ** 2
        yield ql @ (ql.T @ m @ qr / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.9**t)) + 1e-4)) @ qr.T
        left, right = 0.9 * left + 0.1 * g @ g.T, 0.9 * right + 0.1 * g.T @ g
        if t == 1:
            ql, qr = (np.linalg.eigh(x)[1][:, ::-1] for x in (left, right))
            v = 0.1 * (ql.T @ g @ qr) ** 2
        elif (t - 1) % every == 0:
            ql, qr = np.linalg.qr(left @ ql)[0], np.linalg.qr(right @ qr)[0]


def default_form(grads, every):
    def unit(x):
        return x / np.sqrt(np.mean(x**2))

    def power(side, exponent):
        values = np.diag(bases[side].T @ factors[side] @ bases[side])
        return bases[side] * (values / (values.mean() or 1) + 0.03) ** exponent @ bases[side].T

    m, bases = 0, [np.eye(n) for n in grads[0].shape]
    factors = [0 * basis for basis in bases]
    for t, g in enumerate(map(unit, grads)):
        factors = [
            0.9 * factors[0] + 0.1 * g @ power(1, -1) @ g.T,
            0.9 * factors[1] + 0.1 * g.T @ power(0, -1) @ g,
        ]
        m = 0.9 * m + 0.1 * g
        yield 0.2 * unit(power(0, -0.75) @ (0.9 * m + 0.1 * g) @ power(1, -0.75))
        for side, (f, q) in enumerate(zip(factors, bases, strict=True)):
            if t % every == 0:
                q = q[:, np.argsort(-np.diag(q.T @ f @ q))]
                bases[side] = np.linalg.qr(f @ q + 0.01 * np.trace(f) / len(f) * q)[0]


@pytest.mark.parametrize(
    ("paper", "form", "shape"), [(True, paper_form, (6, 6)), (False, default_form, (5, 8))]
)
def test_forty_steps_follow_the_equations(paper, form, shape):
    grads = np.random.default_rng(0).normal(size=(40, *shape))
    with jax.enable_x64():
        ours = all_updates(gx.scale_by_soap(eps=1e-4, refresh_every=4, paper=paper), grads)
    assert_close(ours, np.array(list(form(grads, 4))), atol=1e-7)


@either
def test_zero_low_rank_and_huge_gradients_give_finite_steps_that_fade(paper):
    tx, noise = gx.scale_by_soap(paper=paper), RNG.normal(size=(600, 8, 12))
    rank_one = noise[:, :, :1] * noise[0, 0]
    stopping = noise * (np.arange(600) < 20)[:, None, None]
    cases = np.float32(
        [0 * noise, stopping, rank_one, 1e-30 * noise, 1e30 * noise, 3e38 * np.sign(noise)]
    )
    zero, stopped, *rest = (np.abs(all_updates(tx, grads)) for grads in cases)
    assert not zero.any() and stopped[-1].max() < 1e-6 and np.max(rest) < 30
    assert rest[-1][-1].mean() > 0.05


@either
def test_convolutions_and_stacked_layers_step_as_their_matrices(paper):
    conv, stack = (
        np.float32(RNG.normal(size=(5, 2, 2, 2, 8))),
        np.float32(RNG.normal(size=(5, 2, 8, 8))),
    )
    named = {"conv": conv, "stack": stack}
    plain = {"conv": conv.reshape(5, 8, 8), "a": stack[:, 0], "b": stack[:, 1]}

    def run(grads, axes):
        tx = gx.soap(1.0, eps=1e-3, axes=axes, paper=paper)
        return scan(tx, jax.tree.map(lambda g: 0 * g[0], grads), grads)[0]

    new, flat = run(named, {"conv": ((0, 1, 2), 3), "stack": (1, 2)}), run(plain, None)
    assert_close(new["conv"].reshape(8, 8), flat["conv"], atol=2e-3)
    assert_close(new["stack"], np.stack([flat["a"], flat["b"]]), atol=2e-3)


@either
def test_a_long_axis_gets_no_factor_and_still_trains(paper):
    state = jax.eval_shape(gx.soap(0.1, paper=paper).init, jnp.ones((16, 50_000)))
    assert sum(x.size for x in jax.tree.leaves(state)) < 2.2 * 16 * 50_000
    target, tx = (
        np.float32(RNG.normal(size=(4, 12))),
        gx.soap(optax.linear_schedule(0.3, 0, 100), max_factor_size=8, paper=paper),
    )
    assert_close(
        descend(tx, lambda w: jnp.sum((w - target) ** 2), 0 * target, 100), target, atol=0.05
    )


@either
def test_a_matrix_with_no_gradient_at_the_first_step_moves_at_its_own_first(paper):
    tx, params = gx.soap(1.0, paper=paper), {"kernel": jnp.eye(4)}
    _, state = tx.update({"kernel": None}, tx.init(params), params)
    updates, _ = tx.update(params, state, params)
    # Adam corrects by the shared count, 2. The default form's root mean square is 0.2.
    size = (0.1 / 0.19) ** 0.5 if paper else 0.4
    assert_close(updates["kernel"], -size * np.eye(4))


def test_gradients_far_below_eps_give_small_steps():
    grads = np.float32(RNG.normal(size=(5, 8, 8)))
    assert np.abs(all_updates(gx.scale_by_soap(), 1e-14 * grads)).max() < 1e-3
    assert_close(all_updates(gx.scale_by_soap(), 1e-7 * grads).std((1, 2)), [0.2] * 5, atol=0.01)


def paper_steps(*cases):
    """The steps for each sequence of gradients, all run as one stack."""
    tx = gx.scale_by_soap(paper=True, axes={"": (1, 2)})
    return all_updates(tx, np.float32(np.stack(cases, 1))).swapaxes(0, 1)


def test_the_paper_form_finds_its_bases_at_each_matrixs_first_nonzero_gradient():
    grads = np.random.default_rng(0).normal(size=(8, 6, 6))
    late = np.concatenate([0 * grads[:2], grads[:-2]])
    prompt, delayed = paper_steps(grads, late)
    assert_close(prompt, np.array(list(paper_form(grads, 10))), atol=5e-3)
    t = np.arange(1, 7)[:, None, None]  # Only Adam's corrections count the two empty steps.
    assert_close(delayed[2:], prompt[:-2] * np.sqrt((1 - 0.9**t) / (1 - 0.9 ** (t + 2))), atol=1e-4)


def test_the_paper_forms_steps_keep_adams_size_across_a_refresh():
    noise, t = np.random.default_rng(0).normal(size=(25, 16, 16)), np.arange(25)[:, None, None]
    scales = np.logspace(-3, 0, 16)[:, None]
    zero_first, misleading_first = paper_steps(
        np.where(t > 0, noise * scales, 0), noise * np.where(t > 0, scales, 1e-3 * scales[::-1])
    )
    assert np.abs(zero_first[10:]).max() < 1.5 and np.abs(misleading_first[10:]).max() < 3


@pytest.mark.parametrize("shape", [(24, 8), (8, 24)])
def test_rows_and_columns_whose_gradient_is_always_zero_stay(shape):
    grads = np.random.default_rng(0).normal(size=(35, *shape))
    grads[:, 1::3], grads[:, :, 2] = 0, 0
    waking = grads.copy()
    waking[5:, 4] = grads[5:, 0]
    steps, woken = paper_steps(grads, waking)
    assert not steps[:, 1::3].any() and not steps[:, :, 2].any() and steps[:, 0].any()
    assert not woken[:, [1, 7]].any() and woken[5:, 4].any()


@pytest.mark.parametrize(
    ("shape", "limit", "rotated"),
    [
        ((2, 64), None, (True, True)),
        ((2, 65), None, (True, False)),
        ((400, 100), None, (True, True)),
        ((401, 100), None, (False, True)),
        ((4096, 4097), None, (True, False)),
        ((4096, 8), 4096, (True, True)),
        ((8, 9), 8, (True, False)),
    ],
)
def test_which_axes_are_rotated(shape, limit, rotated):
    leaf = jax.ShapeDtypeStruct(shape, jnp.float32)
    state = jax.eval_shape(gx.soap(0.1, max_factor_size=limit).init, {"w": leaf})
    assert (state.left_basis["w"] is not None, state.right_basis["w"] is not None) == rotated


@either
def test_low_rank_adapters_keep_under_sixteen_bytes_for_each_parameter(paper):
    params = {"lora_a": jnp.ones((4096, 8)), "lora_b": jnp.ones((8, 4096))}
    state = jax.eval_shape(gx.soap(0.1, paper=paper).init, params)
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) < 16 * 2 * 8 * 4096


@contextlib.contextmanager
def rounded_products(mantissa_bits):
    """Round the operands of each product that asks for no precision, as an accelerator does."""
    exact = jax.lax.dot_general_p.bind

    def bind(*operands, precision, **settings):
        if precision is None:
            operands = [jax.lax.reduce_precision(x, 8, mantissa_bits) for x in operands]
        return exact(*operands, precision=precision, **settings)

    jax.clear_caches()
    with mock.patch.object(jax.lax.dot_general_p, "bind", bind):
        yield
    jax.clear_caches()


@pytest.mark.parametrize("mantissa_bits", [10, 7], ids=["TF32", "bfloat16"])
def test_gradients_of_low_rank_survive_an_accelerators_rounding(mantissa_bits):
    normal = np.random.default_rng(0).normal
    one_subspace = normal(size=(192, 4)) @ normal(size=(25, 4, 4)) @ normal(size=(4, 192))
    new_subspaces = normal(size=(25, 192, 4)) @ normal(size=(25, 4, 192))
    grads = np.float32(np.stack([one_subspace, new_subspaces], 1))
    tx = gx.scale_by_soap(axes={"": (1, 2)})
    exact = all_updates(tx, grads)
    with rounded_products(mantissa_bits):
        rounded = all_updates(tx, grads)
    cosines = (exact * rounded).mean((2, 3)) / 0.2**2
    assert cosines.min() > 0.9 and np.abs(exact - rounded).max() > 1e-5
