"""SOAP's slots keep their meaning when a matrix gains or loses a basis, or loses its bias."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from tests.conversion.support import BIAS, PARAMS, assert_continues, run, saved_by, untyped
from tests.support import assert_close, scan, tree

pytestmark = pytest.mark.slow

AUTO = gx.auto(100, pretrained=False)


def in_plain_axes(state, with_bias=False):
    """The momentum, and each factor's diagonal, outside the bases."""
    rows = [state.rotated_mu["dense"][name] for name in ("kernel", "bias")[: 1 + with_bias]]
    bases, variances = [], []
    for side in "left", "right":
        factor, basis = (getattr(state, x)["dense"]["kernel"] for x in (side, f"{side}_basis"))
        bases.append(q := np.eye(factor.shape[1]) if basis is None else np.asarray(basis[0]))
        whole = np.diag(factor[0]) if basis is None else factor[0]
        variances.append(np.diag(q @ whole @ q.conj().T).real)
    return bases[0] @ np.vstack(rows) @ bases[1].conj().T, *variances


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.complex64])
@pytest.mark.parametrize(("old", "new"), [(32, 0), (16, 32), (0, 16)])
def test_another_limit_on_factors_keeps_the_momentum_and_the_variances(old, new, dtype):
    params, saved = scan(gx.soap(0.01, max_factor_size=old), tree(0, dtype), tree(1, dtype, (3,)))
    state = gx.convert(untyped(saved), tx := gx.soap(0.01, max_factor_size=new), params)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, tx.init(params))
    assert_close(in_plain_axes(state), in_plain_axes(saved), atol=1e-5)


def test_a_frozen_bias_leaves_its_kernels_matrix():
    params, saved = run(AUTO, range(3))
    state = gx.convert(saved, tx := gx.freeze(AUTO, BIAS), params)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, tx.init(params))
    momentum, rows, columns = in_plain_axes(saved, with_bias=True)
    assert_close(in_plain_axes(state), (momentum[:-1], rows[:-1], columns), atol=1e-5)


def test_a_thawed_bias_starts_by_itself():
    params, saved = run(frozen := gx.freeze(AUTO, BIAS), range(3))
    with pytest.raises(ValueError, match=r"no slots for leaf 'dense/bias'.*until=3"):
        gx.convert(saved, AUTO, params)
    tx = gx.freeze(AUTO, BIAS, until=3)
    new = run(tx, range(3, 8), params, gx.convert(saved, tx, params))[0]["dense"]
    assert_close(new["kernel"], run(frozen, range(8))[0]["dense"]["kernel"])
    assert (new["bias"] != params["dense"]["bias"]).all()


def test_auto_continues_under_other_wrappers():
    wrapped = gx.skip_nonfinite(gx.accumulate(gx.offload(AUTO), 1))
    assert_continues(AUTO, wrapped)
    assert_continues(wrapped, gx.groups({"*": AUTO}))


@pytest.mark.parametrize(("bits", "bound"), [(16, 0.005), (8, 0.05)])
def test_auto_continues_at_another_width(bits, bound):
    params, saved = run(AUTO, range(3))
    packed = gx.convert(saved, narrow := gx.compress(AUTO, bits), params)
    expected = run(AUTO, range(8))[0]["dense"]["kernel"]
    for tx, state in (narrow, packed), (AUTO, gx.convert(untyped(packed), AUTO, params)):
        error = run(tx, range(3, 8), params, state)[0]["dense"]["kernel"] - expected
        assert np.linalg.norm(error) < bound * np.linalg.norm(expected - params["dense"]["kernel"])


def test_a_matrix_with_other_axes_is_refused_with_the_old_ones():
    saved = saved_by(gx.soap(0.01, axes={"*/kernel": (1, 0)}))
    with pytest.raises(ValueError, match=r"`axes=\{'dense/kernel': \(\(1,\), \(0,\)\)\}`"):
        gx.convert(saved, gx.soap(0.01), PARAMS)
