import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from gradxform.toolkit.flatness import sam, sharpness
from tests.support import assert_close


def test_sharpness_of_quadratics_with_known_spectra():
    spectra = np.array(
        [
            np.linspace(0.1, 5, 40),
            np.linspace(-50, 2, 40),
            np.linspace(-9, -1, 40),
            np.full(40, -3.0),
            np.zeros(40),
        ]
    )
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(40, 40)))[0]
    hessians = np.einsum("ij,sj,kj->sik", basis, spectra, basis)
    found = jax.jit(jax.vmap(lambda h: sharpness(lambda p: p @ h @ p / 2, np.ones(40), 0)))(
        hessians
    )
    np.testing.assert_allclose(found, spectra.max(1), rtol=1e-3)


def test_sharpness_of_a_network_matches_its_dense_hessian():
    rng = np.random.default_rng(0)
    x, y, flat = rng.normal(size=(20, 3)), rng.normal(size=20), np.float16(rng.normal(size=16))

    def loss(p):
        return jnp.mean((jnp.tanh(x @ p["a"].reshape(3, 4)) @ p["b"] - y) ** 2) * p["n"]

    def unflatten(flat):
        return {"a": flat[:12], "b": flat[12:], "n": 2}

    hessian = jax.jit(jax.hessian(lambda flat: loss(unflatten(flat))))(np.float32(flat))
    spectrum = np.linalg.eigvalsh(hessian)
    assert spectrum[0] < 0
    found = jax.jit(lambda flat: sharpness(loss, unflatten(flat), 0))(flat)
    np.testing.assert_allclose(found, spectrum[-1], rtol=1e-4)


def test_sharpness_of_one_concave_parameter():
    assert jax.jit(lambda p: sharpness(lambda p: -(p**2), p, 0))(1.0) == pytest.approx(-2)


@pytest.mark.parametrize("scale", [1.0, 0.0, 1e20])
def test_sam_takes_the_gradient_uphill(scale):
    def loss(p, factor):
        return factor * (p["a"] ** 2 + 2 * p["b"] ** 2) / 2, p["a"]

    (value, aux), grads = jax.jit(sam(loss, 0.5, has_aux=True))({"a": 3.0, "b": 2.0}, scale)
    expected = [8.5 * scale, 3, 3.3 * scale, 2 * 2.4 * scale]  # uphill is (0.6, 0.8)
    np.testing.assert_allclose([value, aux, grads["a"], grads["b"]], expected, rtol=1e-6)


def test_sam_moves_half_precision_parameters():
    loss = lambda p: jnp.sum(1e-3 * p + 500 * (p - 1) ** 2)  # noqa: E731
    _, grad = jax.jit(sam(loss, 1e-3))(jnp.ones(1, jnp.bfloat16))
    assert grad.dtype == jnp.bfloat16
    assert float(grad[0]) == pytest.approx(1, rel=0.01)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="rho"):
        sam(jnp.sum, -1.0)
    with pytest.raises(ValueError, match="no floats"):
        sharpness(jnp.sum, np.arange(3), 0)


def test_sharpness_treats_a_complex_parameter_as_two_real_ones():
    found = jax.vmap(lambda key: sharpness(lambda z: z.real**2 + 3 * z.imag**2, 1 + 1j, key))
    np.testing.assert_allclose(jax.jit(found)(np.arange(8)), 6, rtol=1e-4)


def test_sharpness_on_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))):
        params = jax.device_put([jnp.ones(8), jnp.ones(3)], [jax.P("x"), jax.P()])
        found = gx.sharpness(lambda p: jnp.sum(p[0] ** 2) + 2 * jnp.sum(p[1] ** 2), params, 0)
    assert_close(found, 4, rtol=1e-3)
