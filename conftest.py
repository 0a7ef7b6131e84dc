"""Set-up that the tests and the docstring examples share."""

import jax
import jax.numpy as jnp
import optax
import pytest

import gradxform as gx

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(gx=gx, jax=jax, jnp=jnp, optax=optax)


@pytest.fixture
def accelerator_paths(monkeypatch):
    """Run, on this machine, the code that is otherwise compiled only for accelerators."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    jax.clear_caches()
    yield
    jax.clear_caches()
