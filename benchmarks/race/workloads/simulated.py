"""Workloads whose data come from an equation or a simulation."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from benchmarks.race.workloads.base import Workload, apply_mlp, dense, layer, mlp, normalize


class Burgers(Workload):
    """Solve `u_t + u u_x = 0.01/π u_xx` from `u = -sin πx`, as Raissi et al. (2019) did.

    The score is the mean squared residual, of the equation and its conditions, at unseen points.
    """

    target, steps, rate = 2.1e-3, 2000, 1e-2
    tuning_seeds = 3  # one seed's score varies severalfold, so it would pick a rate by luck

    def init(self, key: Array) -> Any:
        return mlp(key, (2, 32, 32, 32, 32, 32, 1), gain=1.0)

    def loss(self, params: Any, key: Array, step: Array) -> Array:
        return self._residual(params, random.fold_in(key, step), 1024)

    def score(self, params: Any) -> Array:
        return self._residual(params, random.key(-1), 32768)

    def _residual(self, params: Any, key: Array, count: int) -> Array:
        def u(t: Array, x: Array) -> Array:
            return apply_mlp(params, jnp.stack([2 * t - 1, x], -1), jnp.tanh)[:, 0]

        def with_slope(f: Any, at: Array) -> Any:
            return jax.jvp(f, (at,), (jnp.ones_like(at),))

        t, x = random.uniform(key, (2, count))
        x = 2 * x - 1
        (value, u_x), (_, u_xx) = with_slope(lambda x: with_slope(lambda x: u(t, x), x), x)
        _, u_t = with_slope(lambda t: u(t, x), t)
        equation = u_t + value * u_x - 0.01 / math.pi * u_xx
        t, x = t[: count // 8], x[: count // 8]
        start, walls = u(0 * t, x) + jnp.sin(math.pi * x), u(t, jnp.sign(x))
        return sum(jnp.mean(error**2) for error in (equation, start, walls))


class Recommender(Workload):
    """Predict noisy ratings from a user's and an item's embeddings, by a product and a network.

    Users and items are drawn with a long tail. The score is the mean squared error from the true
    ratings, which have no noise.
    """

    target, steps, rate = 0.01, 1000, 3e-2
    USERS, ITEMS, WIDTH, TASTES, BATCH, NOISE = 2000, 1000, 16, 8, 1024, 0.3

    def __init__(self) -> None:
        tastes = np.random.default_rng(0).normal(size=(self.USERS + self.ITEMS, self.TASTES))
        self.users, self.items = map(jnp.asarray, np.split(tastes, [self.USERS]))

    def init(self, key: Array) -> Any:
        keys = random.split(key, 3)
        return {
            "user_embed": 0.1 * random.normal(keys[0], (self.USERS, self.WIDTH)),
            "item_embed": 0.1 * random.normal(keys[1], (self.ITEMS, self.WIDTH)),
            "mlp": mlp(keys[2], (3 * self.WIDTH, 64, 32, 1), gain=2.0),
        }

    def loss(self, params: Any, key: Array, step: Array) -> Array:
        return self._error(params, random.fold_in(key, step), self.BATCH, self.NOISE)

    def score(self, params: Any) -> Array:
        return self._error(params, random.key(-1), 32768, 0.0)

    def _error(self, params: Any, key: Array, count: int, noise: float) -> Array:
        keys = random.split(key)
        ranks = random.uniform(keys[0], (2, count)) ** 3  # a tenth of them get half of the draws
        users, items = (ranks[0] * self.USERS).astype(int), (ranks[1] * self.ITEMS).astype(int)
        liking = jnp.sum(self.users[users] * self.items[items], -1) / math.sqrt(self.TASTES)
        ratings = 2 * jnp.tanh((liking + 0.5 * self.items[items, 0]) / 2)
        ratings += noise * random.normal(keys[1], ratings.shape)
        user, item = params["user_embed"][users], params["item_embed"][items]
        features = jnp.concatenate([user, item, user * item], -1)
        guess = jnp.sum(user * item, -1) + apply_mlp(params["mlp"], features, jax.nn.relu)[:, 0]
        return jnp.mean((guess - ratings) ** 2)


class Graph(Workload):
    """Count the hops from one node to each other of a random graph, by passing messages.

    The score is the mean squared error on unseen graphs.
    """

    target, steps, rate, held_out = 1e-3, 600, 3e-2, True
    tuning_seeds = 3  # the score nears zero, so it varies severalfold between seeds
    NODES, WIDTH, ROUNDS, BATCH = 16, 32, 4, 64

    def init(self, key: Array) -> Any:
        keys, width = iter(random.split(key, 2 + 2 * self.ROUNDS)), self.WIDTH
        params = {"stem": layer(next(keys), 2, width), "head": layer(next(keys), width, 1)}
        for i in range(self.ROUNDS):
            params[f"round_{i}"] = {
                "message": layer(next(keys), width, width, gain=2.0),
                "update": layer(next(keys), 2 * width, width),
            }
        return params

    def loss(self, params: Any, key: Array, step: Array) -> Array:
        return self._error(params, random.fold_in(key, step), self.BATCH)

    def score(self, params: Any) -> Array:
        return self._error(params, random.key(-1), 2048)

    def _error(self, params: Any, key: Array, count: int) -> Array:
        x, y = random.uniform(key, (2, count, self.NODES, 1))
        edges = ((x - x.mT) ** 2 + (y - y.mT) ** 2 < 0.35**2).astype(float)
        source = jnp.zeros_like(x).at[:, 0].set(1)
        reached, hops = source, 1 - source
        for _ in range(self.ROUNDS):
            reached = jnp.minimum(edges @ reached, 1)
            hops += 1 - reached
        nodes = dense(params["stem"], jnp.concatenate([source, 1 - source], -1).reshape(-1, 2))
        for block in (params[f"round_{i}"] for i in range(self.ROUNDS)):
            own = normalize(nodes)
            sent = jax.nn.relu(dense(block["message"], own)).reshape(count, self.NODES, -1)
            received = (edges @ sent).reshape(own.shape) / 4
            nodes += jax.nn.relu(dense(block["update"], jnp.concatenate([own, received], -1)))
        return jnp.mean((dense(params["head"], nodes) - hops.reshape(-1, 1)) ** 2)
