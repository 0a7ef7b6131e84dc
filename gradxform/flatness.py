"""Flat and sharp minima: measuring sharpness, and training against it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from gradxform.engine.arguments import as_key, check_count, check_number
from gradxform.engine.norms import global_norm
from gradxform.engine.numerics import is_float, widen


def sam(
    loss_fn: Callable[..., Any], rho: ArrayLike, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Stand in for `jax.value_and_grad`, with sharpness-aware minimization (Foret et al., 2021).

    The value (and `aux`) is that at `params`. The gradient is taken at `params + rho * g/‖g‖`,
    to first order the worst point within a distance `rho`. Half-precision parameters are widened
    to float32 for that second pass, since rounding would undo so short a move.

    >>> import gradxform as gx
    >>> value, grad = gx.sam(lambda x: x**2, rho=0.5)(3.0)
    >>> float(value), float(grad)
    (9.0, 7.0)
    """
    check_number("rho", rho, "[0, inf)")
    value_and_grad = jax.value_and_grad(loss_fn, has_aux=has_aux)

    def value_and_sam_grad(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        value, grads = value_and_grad(params, *args, **kwargs)
        uphill = _unit(jax.tree.map(lambda g: widen(g).conj(), grads))
        worst = jax.tree.map(lambda p, u: widen(p) + jnp.asarray(rho, u.dtype) * u, params, uphill)
        _, worst_grads = value_and_grad(worst, *args, **kwargs)
        return value, optax.tree.cast_like(worst_grads, grads)

    return value_and_sam_grad


def sharpness(
    loss_fn: Callable[[Any], jax.Array], params: Any, key: ArrayLike, *, iterations: int = 100
) -> jax.Array:
    """Return the largest eigenvalue of the Hessian of `loss_fn(params)`.

    Largest means most positive, also where a negative eigenvalue is larger in size. This is the
    Lanczos method from a random start: one Hessian-vector product an iteration, and memory for a
    few copies of the parameters. It works in at least float32, and holds fixed any leaf that is
    not a float.

    >>> import gradxform as gx
    >>> saddle = lambda p: p["x"] ** 2 - 5 * p["y"] ** 2
    >>> round(float(gx.sharpness(saddle, {"x": 1.0, "y": 1.0}, key=0)), 3)
    2.0
    """
    check_count("iterations", iterations)
    leaves, structure = jax.tree.flatten(params)
    floats = {
        i: widen(leaf)
        for i, leaf in enumerate(leaves)
        if is_float(leaf) or isinstance(leaf, float | complex)
    }
    point, unravel = ravel_pytree(floats)
    if point.size == 0:
        raise ValueError("`params` holds no floats, so the loss has no Hessian. Pass float arrays.")

    def flat_loss(point: jax.Array) -> jax.Array:
        moved = unravel(point)
        merged = [moved.get(i, leaf) for i, leaf in enumerate(leaves)]
        return loss_fn(jax.tree.unflatten(structure, merged))

    def hessian_times(vector: jax.Array) -> jax.Array:
        return jax.jvp(jax.grad(flat_loss), (point,), (vector,))[1].conj()

    start = jax.random.normal(as_key(key), point.shape, point.dtype)
    with jax.default_matmul_precision("highest"):
        return _largest_eigenvalue(hessian_times, start, iterations)


def _largest_eigenvalue(
    matrix_times: Callable[[jax.Array], jax.Array], start: jax.Array, iterations: int
) -> jax.Array:
    """Run Lanczos. Lost orthogonality only repeats eigenvalues, so no basis is stored."""

    def step(carry: tuple[jax.Array, jax.Array], _: None) -> tuple[Any, Any]:
        vector, behind = carry
        residual = matrix_times(vector) - behind
        diagonal = jnp.vdot(vector, residual).real
        residual -= diagonal * vector
        direction = _unit(residual)
        coupling = jnp.vdot(direction, residual).real
        # With no direction left, start again from the same vector: a zero vector would add a
        # false eigenvalue of 0.
        following = jnp.where(coupling == 0, vector, direction)
        return (following, coupling * vector), (diagonal, coupling)

    carry = _unit(start), jnp.zeros_like(start)
    _, (diagonal, coupling) = jax.lax.scan(step, carry, length=iterations)
    tridiagonal = jnp.diag(diagonal) + jnp.diag(coupling[:-1], 1) + jnp.diag(coupling[:-1], -1)
    return jnp.linalg.eigvalsh(tridiagonal)[-1]


def _unit(tree: Any) -> Any:
    """Scale a tree to norm 1, leaving zeros as they are."""
    norm = global_norm(tree)
    divisor = jnp.where(norm > 0, norm, 1)
    return jax.tree.map(lambda x: x / divisor.astype(x.dtype), tree)
