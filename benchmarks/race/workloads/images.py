"""Workloads on scikit-learn's digits and photographs."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.scipy.ndimage import map_coordinates
from sklearn.datasets import load_digits, load_sample_image

from benchmarks.race.workloads.base import (
    Workload,
    apply_mlp,
    cross_entropy,
    dense,
    layer,
    mlp,
    normalize,
)


class Photograph(Workload):
    """Map a pixel's position, as random Fourier features, to its colour.

    The score is the mean squared error over the picture, scikit-learn's `china.jpg` at half size.
    """

    target, steps, rate = 2.5e-3, 2000, 2e-2
    WIDTH, BATCH = 64, 2048

    def __init__(self) -> None:
        picture = photograph("china.jpg")
        places = np.indices(picture.shape[:2]).reshape(2, -1).T / max(picture.shape)
        angles = 2 * np.pi * places @ np.random.default_rng(0).normal(0, 10, (2, 32))
        self.features = jnp.asarray(np.hstack([np.sin(angles), np.cos(angles)]))
        self.colours = jnp.asarray(picture.reshape(-1, 3) - 0.5)

    def init(self, key: Array) -> Any:
        return mlp(key, (64, *[self.WIDTH] * 5, 3), gain=2.0)

    def loss(self, params: Any, key: Array, step: Array) -> Array:
        pixels = random.randint(random.fold_in(key, step), (self.BATCH,), 0, len(self.colours))
        return self._error(params, pixels)

    def score(self, params: Any) -> Array:
        return self._error(params, slice(None))

    def _error(self, params: Any, pixels: Any) -> Array:
        colours = apply_mlp(params, self.features[pixels], jax.nn.relu)
        return jnp.mean((colours - self.colours[pixels]) ** 2)


class Convolution(Workload):
    """Classify scikit-learn's digits, freshly turned, scaled, shifted and noised at each step.

    The score is the cross-entropy on distortions of unseen digits.
    """

    target, steps, rate = 0.2, 800, 2e-2
    SIDE, CHANNELS, STRIDES = 12, (1, 16, 32, 32), (1, 2, 2)

    def __init__(self) -> None:
        digits = load_digits()
        order = np.random.default_rng(0).permutation(len(digits.target))
        self.images = jnp.asarray(digits.images[order] / 16)
        self.labels = jnp.asarray(digits.target[order])

    def init(self, key: Array) -> Any:
        keys = iter(random.split(key, len(self.CHANNELS) + 1))
        pairs = enumerate(itertools.pairwise(self.CHANNELS))
        params = {f"conv_{i}": layer(next(keys), 3, 3, *pair, gain=2.0) for i, pair in pairs}
        features = (self.SIDE // math.prod(self.STRIDES)) ** 2 * self.CHANNELS[-1]
        hidden, head = layer(next(keys), features, 64, gain=2.0), layer(next(keys), 64, 10)
        return params | {"hidden": hidden, "head": head}

    def loss(self, params: Any, key: Array, step: Array) -> Array:
        choice, key = random.split(random.fold_in(key, step))
        return self._nats(params, key, random.randint(choice, (128,), 400, len(self.labels)))

    def score(self, params: Any) -> Array:
        return self._nats(params, random.key(-1), jnp.tile(jnp.arange(400), 10))

    def _nats(self, params: Any, key: Array, rows: Array) -> Array:
        x = jax.vmap(self._distort)(random.split(key, len(rows)), self.images[rows])[..., None]
        for i, stride in enumerate(self.STRIDES):
            x = jax.nn.relu(convolve(params[f"conv_{i}"], x, stride))
        x = jax.nn.relu(dense(params["hidden"], x.reshape(len(rows), -1)))
        return cross_entropy(dense(params["head"], x), self.labels[rows]).mean()

    def _distort(self, key: Array, image: Array) -> Array:
        draws = random.uniform(key, (4 + self.SIDE**2,), minval=-1)
        (angle, zoom, down, right), noise = draws[:4], draws[4:].reshape(self.SIDE, self.SIDE)
        y, x = (np.indices(noise.shape) - (self.SIDE - 1) / 2) * jnp.exp(0.2 * zoom)
        cos, sin = jnp.cos(0.6 * angle), jnp.sin(0.6 * angle)
        source = cos * y - sin * x + 3.5 + 2 * down, sin * y + cos * x + 3.5 + 2 * right
        return map_coordinates(image, source, order=1) + 0.2 * noise


class Factorization(Workload):
    """Factorize scikit-learn's `flower.jpg`, in grey at half size, to rank 32. There is no batch.

    The score is the share by which the squared error exceeds that of the truncated SVD.
    """

    target, steps, rate = 1e-4, 300, 0.2
    rounds = 4  # with no noise, the best rate falls steeply as the run grows longer
    RANK = 32

    def __init__(self) -> None:
        grey = photograph("flower.jpg").mean(-1)
        self.matrix = jnp.asarray(grey)
        self.least = np.sum(np.linalg.svdvals(grey)[self.RANK :] ** 2) / grey.size

    def init(self, key: Array) -> Any:
        sides = zip(("rows", "columns"), random.split(key), self.matrix.shape, strict=True)
        return {name: 0.1 * random.normal(key, (size, self.RANK)) for name, key, size in sides}

    def loss(self, params: Any, key: Any = None, step: Any = None) -> Array:
        return jnp.mean((params["rows"] @ params["columns"].T - self.matrix) ** 2)

    def score(self, params: Any) -> Array:
        return self.loss(params) / self.least - 1


class Diffusion(Workload):
    """Predict the noise in a digit, with a residual network whose outputs start at zero.

    The time modulates each block, through a layer that also starts at zero. The score is the mean
    squared error on unseen digits.
    """

    target, steps, rate = 0.208, 800, 1e-2
    WIDTH, BLOCKS, BATCH, TIME_FEATURES = 64, 3, 256, 16

    def __init__(self) -> None:
        pixels = np.random.default_rng(0).permutation(load_digits().data) / 8 - 1
        self.unseen, self.digits = map(jnp.asarray, np.split(pixels, [400]))

    def init(self, key: Array) -> Any:
        keys, width = random.split(key, self.BLOCKS + 1), self.WIDTH
        params = {"stem": layer(keys[-1], 64, width), "head": layer(key, width, 64, gain=0.0)}
        for i in range(self.BLOCKS):
            params[f"block_{i}"] = {
                "modulation": layer(key, self.TIME_FEATURES, 2 * width, gain=0.0),
                "up": layer(keys[i], width, 2 * width),
                "down": layer(key, 2 * width, width, gain=0.0),
            }
        return params

    def loss(self, params: Any, key: Array, step: Array) -> Array:
        choice, key = random.split(random.fold_in(key, step))
        return self._error(params, key, random.choice(choice, self.digits, (self.BATCH,)))

    def score(self, params: Any) -> Array:
        return self._error(params, random.key(-1), jnp.tile(self.unseen, (16, 1)))

    def _error(self, params: Any, key: Array, clean: Array) -> Array:
        keys = random.split(key)
        angle = random.uniform(keys[0], (len(clean), 1), maxval=math.pi / 2)
        noise = random.normal(keys[1], clean.shape)
        time = jnp.cos(angle * jnp.arange(self.TIME_FEATURES))
        x = dense(params["stem"], jnp.cos(angle) * clean + jnp.sin(angle) * noise)
        for block in (params[f"block_{i}"] for i in range(self.BLOCKS)):
            gain, shift = jnp.split(dense(block["modulation"], time), 2, -1)
            hidden = dense(block["up"], normalize(x) * (1 + gain) + shift)
            x += dense(block["down"], jax.nn.silu(hidden))
        return jnp.mean((dense(params["head"], x) - noise) ** 2)


def convolve(layer: Any, x: Array, stride: int) -> Array:
    """A 3 by 3 convolution as a matrix product. XLA's own is very slow inside a loop on a CPU."""
    side, x = x.shape[1], jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifts = [slice(start, start + side, stride) for start in range(3)]
    patches = jnp.concatenate([x[:, rows, columns] for rows in shifts for columns in shifts], -1)
    return patches @ layer["kernel"].reshape(patches.shape[-1], -1) + layer["bias"]


def photograph(name: str) -> np.ndarray:
    """One of scikit-learn's photographs (CC BY 2.0, danielbuechele and vultilion), halved."""
    return load_sample_image(name)[:426].reshape(213, 2, 320, 2, 3).mean((1, 3)) / 255
