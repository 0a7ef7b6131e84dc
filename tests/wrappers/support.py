"""One optimizer in both libraries, and gradients to run it on inside a wrapper."""

import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import tree

PARAMS, GRADS = tree(0), tree(1, steps=(6,))
SCHEDULE = optax.linear_schedule(0.1, 0.0, 10)
ADAMW = {"learning_rate": SCHEDULE, "b2": 0.875, "weight_decay": 0.5}  # exact in float32
REFERENCE = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(**ADAMW))
OURS = gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(**ADAMW))
either = pytest.mark.parametrize("inner", [OURS, REFERENCE], ids=["gradxform", "optax"])


def spoil(grads, index, value=np.nan, name="kernel"):
    return {"dense": grads["dense"] | {name: grads["dense"][name].at[index, 0].set(value)}}


def kernel(tree):
    return tree["dense"]["kernel"]
