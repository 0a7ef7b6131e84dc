import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from gradxform import augment

SIZE = 250
LABELS = np.eye(SIZE, dtype=int)
IMAGES = np.tile(np.arange(SIZE, dtype=np.uint8)[:, None, None, None], (1, 5, 7, 2))
ALPHAS = np.array([0.0, 2.0, 0.3, 20.0])


def test_mixup_blends_inputs_and_labels_alike():
    inputs = {"image": IMAGES, "half": jnp.ones(SIZE, jnp.bfloat16)}
    x, y = jax.device_get(jax.vmap(lambda a: jax.jit(augment.mixup)(0, inputs, LABELS, a))(ALPHAS))
    np.testing.assert_allclose(x["image"][..., 0, 0, 0], y @ np.arange(SIZE), rtol=1e-5)
    np.testing.assert_allclose(y.sum(-1), 1, rtol=1e-6)
    np.testing.assert_array_equal(y[0], LABELS)
    for alpha, labels in zip(ALPHAS[1:], y[1:], strict=True):
        assert stats.kstest(np.diag(labels), stats.beta(alpha, alpha).cdf).pvalue > 0.01
    assert (x["image"].dtype, x["half"].dtype) == (jnp.float32, jnp.bfloat16)


def test_cutmix_labels_are_the_area_pasted():
    x, y = jax.device_get(jax.vmap(lambda a: jax.jit(augment.cutmix)(0, IMAGES, LABELS, a))(ALPHAS))
    np.testing.assert_array_equal(x[0], IMAGES, strict=True)
    shares = [np.bincount(image.ravel(), minlength=SIZE) / image.size for image in x[1]]
    np.testing.assert_allclose(y[1], shares, atol=1e-6)
    pasted = (x[1] != IMAGES)[..., 0]
    np.testing.assert_array_equal(pasted, pasted.any(2)[:, :, None] & pasted.any(1)[:, None, :])
    assert 0.2 < pasted.mean() < 0.5


@pytest.mark.parametrize("mix", [augment.mixup, augment.cutmix])
def test_mistakes_are_named(mix):
    with pytest.raises(ValueError, match="one_hot"):
        mix(0, IMAGES, np.arange(SIZE), 1.0)
    with pytest.raises(ValueError, match="same batch"):
        mix(0, IMAGES[:3], LABELS, 1.0)
    with pytest.raises(ValueError, match="alpha"):
        mix(0, IMAGES, LABELS, -1.0)


def test_a_column_of_class_numbers_is_refused():
    with pytest.raises(ValueError, match="one_hot"):
        augment.mixup(0, np.ones((4, 2)), np.arange(4)[:, None], 1.0)


def test_a_sequence_of_class_numbers_is_refused():
    with pytest.raises(ValueError, match="one_hot"):
        augment.mixup(0, np.ones((4, 2)), np.arange(8).reshape(4, 2), 1.0)
