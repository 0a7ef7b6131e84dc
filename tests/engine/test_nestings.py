"""Random nestings of gradxform's and optax's transforms, against plain float64 arithmetic.

A reference is a function `(grads, params, weight) -> updates` that keeps its own state. A leaf
whose gradient is `None` is left out of `grads`, and of the updates unless it gets one. Set
`NESTINGS` to try more seeds.
"""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx

pytestmark = pytest.mark.slow

LEAVES, STEPS, LR = "abc", 12, 1e-3
SEEDS = range(int(os.environ.get("NESTINGS", 10)))


def elementwise(function):
    """From `function(grad, param, slots, t)`, where a leaf's slots start as two zeros."""
    slots, calls = {name: [0.0, 0.0] for name in LEAVES}, []

    def run(grads, params, weight):
        calls.append(None)
        return {k: function(g, params[k], slots[k], len(calls)) for k, g in grads.items()}

    return run


def trace(grad, param, slots, t):
    slots[0] = slots[0] / 2 + grad
    return slots[0]


def adam(grad, param, slots, t):
    slots[:] = 0.9 * slots[0] + 0.1 * grad, 0.99 * slots[1] + 0.01 * grad**2
    return slots[0] / (1 - 0.9**t) / (np.sqrt(slots[1] / (1 - 0.99**t)) + 1e-3)


def scale(factor):
    return elementwise(lambda grad, *_: factor * grad)


def clip(grads, params, weight):
    norm = np.sqrt(sum(np.sum(grad**2) for grad in grads.values()))
    return {k: grad * 20 / np.maximum(20, norm) for k, grad in grads.items()}


def chain(*references):
    def run(grads, params, weight):
        for reference in references:
            grads = reference(grads, params, weight)
        return grads

    return run


def groups(name, first, rest):
    def run(grads, params, weight):
        parts = ({k: g for k, g in grads.items() if (k == name) == side} for side in (True, False))
        return first(next(parts), params, weight) | rest(next(parts), params, weight)

    return run


def guard(inner):
    def run(grads, params, weight):
        if all(np.isfinite(grad).all() for grad in grads.values()):
            return inner(grads, params, weight)
        return {k: np.zeros_like(grad) for k, grad in grads.items()}

    return run


def accumulate(inner, every):
    window = []

    def run(grads, params, weight):
        window.append((grads, 1 if weight is None else weight))
        zeros = {k: np.zeros_like(grad) for k, grad in grads.items()}
        if len(window) < every:
            return zeros
        total, sums = sum(w for _, w in window), dict(zeros)
        for earlier, w in window:
            sums |= {k: sums.get(k, 0) + w * g for k, g in earlier.items() if w and np.any(g)}
        window.clear()
        if not total:
            return zeros
        means = {k: x / total for k, x in sums.items()}
        updates = inner(means, params, None if weight is None else total)
        return {k: x for k, x in updates.items() if k in grads or np.any(x)}

    return run


def multi_steps(inner):
    """optax's accumulation has no weights, and lets a NaN through before its window closes."""
    windowed = accumulate(inner, 2)

    def run(grads, params, weight):
        return {k: x + 0 * grads.get(k, 0) for k, x in windowed(grads, params, None).items()}

    return run


class Builder:
    """Each method returns a transform and its reference."""

    def __init__(self, seed):
        self.choice = random.Random(seed).choice
        self.frozen, self.is_compressed = set(), False

    def piece(self):
        decay = elementwise(lambda grad, param, *_: grad + param / 4)
        return self.choice(
            [
                (gx.clip_by_global_norm(20.0), clip),
                (optax.clip_by_global_norm(20.0), clip),
                (gx.weight_decay(0.25), decay),
                (optax.add_decayed_weights(0.25), decay),
                (gx.scale_by_momentum(0.5), elementwise(trace)),
                (optax.trace(0.5), elementwise(trace)),
            ]
        )

    def optimizer(self):
        library = self.choice([gx, gx, optax])
        tx, direction = self.choice(
            [
                (library.sgd(LR), scale(1)),
                (
                    library.sgd(lambda count: LR / (count + 1)),
                    elementwise(lambda g, p, s, t: g / t),
                ),
                (library.sgd(LR, 0.5), elementwise(trace)),
                (library.adam(LR, b2=0.99, eps=1e-3), elementwise(adam)),
            ]
        )
        kind = self.choice(["plain", "compress", "compress", "masked", "chain", "finite", "steps"])
        reference = chain(direction, scale(-LR))
        if kind == "compress" and library is gx:
            tx, self.is_compressed = gx.compress(tx, 16), True
        elif kind == "masked":
            tx = gx.chain(optax.masked(tx, True))
        elif kind == "chain":
            tx = gx.chain(optax.chain(optax.identity(), tx))
        elif kind == "finite":
            tx, reference = gx.chain(optax.apply_if_finite(tx, STEPS)), guard(reference)
        elif kind == "steps":
            tx, reference = gx.chain(optax.MultiSteps(tx, 2)), multi_steps(reference)
        return tx, reference

    def nesting(self, depth, leaves, base):
        if depth == 0:
            return base()
        kind = self.choice(
            ["before", "before", "after", "groups", "freeze", "accumulate", "accumulate", "guard"]
        )
        name = self.choice(leaves)
        if kind == "groups" and len(leaves) > 1:
            first, rest = (
                self.nesting(depth - 1, x, base) for x in (name, leaves.replace(name, ""))
            )
            return gx.groups({name: first[0], "*": rest[0]}), groups(name, first[1], rest[1])
        tx, reference = self.nesting(depth - 1, leaves, base)
        if kind == "before":
            first = self.nesting(self.choice([0, 0, 1]), leaves, self.piece)
            return gx.chain(first[0], tx), chain(first[1], reference)
        if kind == "after":
            last = self.choice(
                [(optax.scale(0.6), scale(0.6)), (optax.trace(0.5), elementwise(trace))]
            )
            return gx.chain(tx, last[0]), chain(reference, last[1])
        if kind == "freeze" and not self.frozen:
            self.frozen.add(name)
            return gx.freeze(tx, name), reference
        if kind == "accumulate":
            return gx.accumulate(tx, 2), accumulate(reference, 2)
        return gx.skip_nonfinite(tx), guard(reference)

    def whole(self):
        """Also says whether bfloat16 must be refused."""
        tx, reference = self.nesting(self.choice([2, 3, 3, 4]), LEAVES, self.optimizer)
        return self.choice(
            [
                *[(tx, reference, False)] * 3,
                (optax.chain(optax.identity(), tx), reference, False),
                (optax.masked(tx, True), reference, False),
                (optax.chain(tx, optax.scale(0.6)), chain(reference, scale(0.6)), True),
            ]
        )


def calls(seed):
    """Gradients that bfloat16 holds exactly, and keywords, for each step."""
    rng = np.random.default_rng(seed)
    has_weights, has_scale = rng.random(2) < 0.5
    absent, spoiled = rng.choice(list(LEAVES), 2)
    for step in range(STEPS):
        grads = {k: np.full(1024, rng.integers(2, 16) / 8) for k in LEAVES}
        if step == STEPS - 4 and seed % 2:
            grads[spoiled][0] = np.nan
        if seed % 3 == 0 and rng.random() < 0.5:
            del grads[absent]
        extras = {"weight": rng.choice([0.0, 1, 1, 3, 3])} if has_weights else {}
        yield grads, extras | ({"lr_scale": rng.choice([0.5, 2.0])} if has_scale else {})


def expected_change(seed):
    builder = Builder(seed)
    reference, params = builder.whole()[1], {k: np.full(1024, 0.375) for k in LEAVES}
    for grads, extras in calls(seed):
        grads = {k: grad for k, grad in grads.items() if k not in builder.frozen}
        for k, update in reference(grads, params, extras.get("weight")).items():
            params[k] = params[k] + extras.get("lr_scale", 1) * update
    return {k: x - 0.375 for k, x in params.items()}


def actual_change(tx, seed, dtype):
    params = {k: np.full(1024, 0.375, dtype) for k in LEAVES}
    state, update = jax.jit(tx.init)(params), jax.jit(tx.update)
    for grads, extras in calls(seed):
        grads = {k: grads[k].astype(dtype) if k in grads else None for k in LEAVES}
        updates, state = update(grads, state, params, **extras)
        params = gx.apply_updates(params, updates)
    return {k: np.float64(x) - 0.375 for k, x in params.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_nesting_follows_its_reference(seed):
    builder, expected = Builder(seed), expected_change(seed)
    tx = builder.whole()[0]
    rtol = 0.02 if builder.is_compressed else 1e-4
    for k, change in actual_change(tx, seed, jnp.float32).items():
        np.testing.assert_allclose(change, expected[k], rtol, 3e-7, err_msg=repr(tx))


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_in_bfloat16_it_moves_as_far_or_is_refused(seed):
    tx, _, is_refused = Builder(seed).whole()
    if is_refused:
        with pytest.raises(ValueError, match="is bfloat16"):
            actual_change(tx, seed, jnp.bfloat16)
        return
    for k, change in actual_change(tx, seed, jnp.bfloat16).items():
        expected = expected_change(seed)[k][1:].mean()
        error = np.sqrt(2**-9 * abs(expected) / 1023)  # of the mean, at a spacing of 2**-9
        np.testing.assert_allclose(
            change[1:].mean(), expected, 0.01, 4 * np.nan_to_num(error), err_msg=repr(tx)
        )
