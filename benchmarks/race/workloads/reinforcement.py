"""Reinforcement learning, in which the policy makes the data that it learns from."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from benchmarks.race.workloads.base import Workload, apply_mlp, cross_entropy, mlp


def costs_to_go(costs: Array, discount: float) -> Array:
    """For each time along the first axis, the discounted mean of the costs from then on."""
    ahead = np.arange(len(costs)) - np.arange(len(costs))[:, None]
    weights = np.triu(discount**ahead)
    return (weights / weights.sum(1, keepdims=True) @ costs).ravel()


class Control(Workload):
    """Steer a two-jointed arm to a goal, by policy gradients with a learned baseline.

    Each step plays new episodes with the current policy, and no gradient flows through the arm.
    The score is the mean distance from unseen goals at an episode's end, without exploration.
    """

    target, steps, rate = 0.06, 500, 1e-2
    tuning_seeds = 3  # a policy can stop exploring too early, on one seed and not on another
    HORIZON, EPISODES, WIDTH, DISCOUNT = 12, 128, 48, 0.8

    def init(self, key: Array) -> Any:
        actor, critic = random.split(key)
        return {
            "actor": mlp(actor, (8, self.WIDTH, self.WIDTH, 2), gain=1.0),
            "critic": mlp(critic, (8, self.WIDTH, self.WIDTH, 1), gain=1.0),
            "log_std": jnp.full(2, -0.5),
        }

    def loss(self, params: Any, key: Array, step: Array) -> Array:
        fixed = lax.stop_gradient(params)
        episodes = self._play(fixed, random.fold_in(key, step), self.EPISODES, explore=True)
        seen, actions, distances = episodes
        costs = costs_to_go(distances, self.DISCOUNT)
        seen, actions = seen.reshape(-1, 8), actions.reshape(-1, 2)
        surprise = costs - apply_mlp(params["critic"], seen, jnp.tanh)[:, 0]
        z = (actions - apply_mlp(params["actor"], seen, jnp.tanh)) * jnp.exp(-params["log_std"])
        log_likelihood = jnp.sum(-(z**2) / 2 - params["log_std"], -1)
        advantage = lax.stop_gradient(jax.nn.standardize(surprise))
        return jnp.mean(advantage * log_likelihood + surprise**2)

    def score(self, params: Any) -> Array:
        return self._play(params, random.key(-1), 2048, explore=False)[2][-1].mean()

    def _play(self, params: Any, key: Array, count: int, explore: bool) -> tuple[Array, ...]:
        """The observations, the actions and the distances that they leave, for each time."""

        def hand(angles: Array) -> Array:
            return jnp.stack([jnp.cos(angles).mean(-1), jnp.sin(angles).mean(-1)], -1)

        def act(angles: Array, noise: Array) -> Any:
            seen = jnp.hstack([jnp.cos(angles), jnp.sin(angles), goal, goal - hand(angles)])
            action = apply_mlp(params["actor"], seen, jnp.tanh) + spread * noise
            angles += 0.5 * jnp.clip(action, -1, 1)
            return angles, (seen, action, jnp.linalg.norm(goal - hand(angles), axis=-1))

        keys, spread = random.split(key), explore * jnp.exp(params["log_std"])
        start, end = random.uniform(keys[0], (2, count, 2), maxval=2 * math.pi)
        goal = hand(end)
        return lax.scan(act, start, random.normal(keys[1], (self.HORIZON, count, 2)))[1]


class Grid(Workload):
    """Walk to a goal on a grid and avoid a pit, by policy gradients with an entropy bonus.

    One network gives the five actions' logits and the baseline. A step costs 1 away from the goal
    and 4 in the pit. The score is the mean cost of a step in unseen episodes.
    """

    target, steps, rate, held_out = 0.26, 400, 2e-2, True
    tuning_seeds = 3
    SIDE, HORIZON, EPISODES, WIDTH, DISCOUNT, BONUS = 6, 12, 128, 64, 0.8, 0.05
    MOVES = np.array([[0, 0], [0, 1], [0, -1], [1, 0], [-1, 0]])

    def init(self, key: Array) -> Any:
        return mlp(key, (6 * self.SIDE, self.WIDTH, self.WIDTH, len(self.MOVES) + 1), gain=2.0)

    def loss(self, params: Any, key: Array, step: Array) -> Array:
        episodes = self._play(lax.stop_gradient(params), random.fold_in(key, step), self.EPISODES)
        seen, actions, costs = episodes
        outputs = apply_mlp(params, seen.reshape(actions.size, -1), jax.nn.relu)
        logits, surprise = outputs[:, :-1], costs_to_go(costs, self.DISCOUNT) - outputs[:, -1]
        advantage = lax.stop_gradient(jax.nn.standardize(surprise))
        entropy = -jnp.sum(jax.nn.softmax(logits) * jax.nn.log_softmax(logits), -1)
        log_likelihood = -cross_entropy(logits, actions.ravel())
        return jnp.mean(advantage * log_likelihood + surprise**2 - self.BONUS * entropy)

    def score(self, params: Any) -> Array:
        return self._play(params, random.key(-1), 8192)[2].mean()

    def _play(self, params: Any, key: Array, count: int) -> tuple[Array, ...]:
        """The observations, the actions and the costs that they incur, for each time."""

        def act(place: Array, key: Array) -> Any:
            seen = jax.nn.one_hot(jnp.hstack([place, goal, pit]), self.SIDE).reshape(count, -1)
            action = random.categorical(key, apply_mlp(params, seen, jax.nn.relu)[:, :-1])
            place = jnp.clip(place + jnp.asarray(self.MOVES)[action], 0, self.SIDE - 1)
            cost = (place != goal).any(-1) * (1.0 + 3 * (place == pit).all(-1))
            return place, (seen, action, cost)

        keys = random.split(key, 1 + self.HORIZON)
        start, goal, pit = random.randint(keys[0], (3, count, 2), 0, self.SIDE)
        return lax.scan(act, start, keys[1:])[1]
