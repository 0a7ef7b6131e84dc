"""Flat and sharp minima: measuring sharpness, and training against it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from gradxform.numerics.arguments import check_count, check_number
from gradxform.numerics.dtypes import widen
from gradxform.numerics.xla import summable
from gradxform.optimizers.norms import global_norm
from gradxform.toolkit.perturbation import perturb
from gradxform.trees.paths import FlatTree, PyTree, floats_in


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
    loss_fn: Callable[[PyTree], jax.Array], params: PyTree, key: ArrayLike, *, iterations: int = 100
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
    flat, point = FlatTree.of(params), {path: widen(x) for path, x in floats_in(params).items()}
    if optax.tree.size(point) == 0:
        raise ValueError("`params` holds no floats, so the loss has no Hessian. Pass float arrays.")
    gradient = jax.grad(lambda point: loss_fn(flat.build(flat.leaves | point)))

    def hessian_times(vector: Any) -> Any:
        return optax.tree.conj(jax.jvp(gradient, (point,), (vector,))[1])

    start = perturb(key, optax.tree.zeros_like(point), 1.0)
    with jax.default_matmul_precision("highest"):
        return _largest_eigenvalue(hessian_times, start, iterations)


def _largest_eigenvalue(matrix_times: Callable[[Any], Any], start: Any, iterations: int) -> Any:
    """Run Lanczos. Lost orthogonality only repeats eigenvalues, so no basis is stored."""

    def step(carry: tuple[Any, Any], _: None) -> tuple[Any, Any]:
        vector, behind = carry
        residual = optax.tree.sub(matrix_times(vector), behind)
        diagonal = _dot(vector, residual)
        residual = optax.tree.sub(residual, _scale(diagonal, vector))
        direction = _unit(residual)
        coupling = _dot(direction, residual)
        # With no direction left, start again from the same vector: a zero vector would add a
        # false eigenvalue of 0.
        following = optax.tree.where(coupling == 0, vector, direction)
        return (following, _scale(coupling, vector)), (diagonal, coupling)

    carry = _unit(start), optax.tree.zeros_like(start)
    _, (diagonal, coupling) = jax.lax.scan(step, carry, length=iterations)
    tridiagonal = jnp.diag(diagonal) + jnp.diag(coupling[:-1], 1) + jnp.diag(coupling[:-1], -1)
    return jnp.linalg.eigvalsh(tridiagonal)[-1]


def _unit(tree: Any) -> Any:
    """Scale a tree to norm 1, leaving zeros as they are."""
    norm = global_norm(tree)
    return _scale(1 / jnp.where(norm > 0, norm, 1), tree)


def _scale(factor: jax.Array, tree: Any) -> Any:
    return jax.tree.map(lambda x: factor.astype(x.dtype) * x, tree)


def _dot(a: dict[str, jax.Array], b: dict[str, jax.Array]) -> Any:
    """The real inner product, without `vdot`, which fails on a sharded axis."""
    return sum(jnp.sum(summable(a[path].conj() * b[path])).real for path in a)
