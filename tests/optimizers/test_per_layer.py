"""`adafactor(per_layer=True)` on a stack takes optax's steps on the unrolled model."""

import numpy as np
import optax

import gradxform as gx
from tests.support import assert_close, at, scan


def test_each_layer_of_a_stack_steps_as_a_leaf_of_its_own():
    rng, sizes = np.random.default_rng(0), np.logspace(-2, 1, 4)

    def layers(*steps):
        growth = np.arange(1, 5) ** rng.uniform(0, 2, (*steps, 1))  # some steps get clipped
        kernel = rng.normal(size=(*steps, 4, 8, 16)) * (sizes * growth)[..., None, None]
        bias = rng.normal(size=(*steps, 4, 16)) * (sizes * growth)[..., None]
        return {"kernel": np.float32(kernel), "bias": np.float32(bias)}

    params, grads = layers(), layers(6)
    ours = scan(gx.adafactor(0.1, 4, momentum=0.5, per_layer=True), params, grads)[0]
    unrolled = [at(params, i) for i in range(4)], [at(grads, np.s_[:, i]) for i in range(4)]
    expected = scan(optax.adafactor(0.1, 4, momentum=0.5), *unrolled)[0]
    assert_close([at(ours, i) for i in range(4)], expected, rtol=1e-4)
