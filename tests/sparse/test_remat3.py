"""Lookups under JAX's new implementation of `jax.checkpoint`."""

import jax
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import checkpoint_name

import gradxform as gx
from tests.support import assert_close


@pytest.fixture
def remat3():
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    yield
    jax.config.update("jax_remat3", before)


def test_a_lookup_under_a_checkpoint(remat3):
    table, ids = jnp.arange(8.0).reshape(4, 2), jnp.array([3, 1, 3])
    loss = jax.checkpoint(lambda table: jnp.sin(checkpoint_name(table, "table")[ids]).sum())
    _, rows = gx.value_and_sparse_grad(loss, "*")(table)
    assert_close(jnp.zeros_like(table) + rows, jax.grad(loss)(table))
