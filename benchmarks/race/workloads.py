"""What the optimizers train. Scores are losses, and nothing needs a download."""

import abc
import functools
import itertools
import math
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, random
from jax.scipy.ndimage import map_coordinates
from sklearn.datasets import load_digits, load_sample_image

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Workload(abc.ABC):
    target: float  # the score to reach: about what tuned AdamW reaches in `steps`
    steps: int
    rate: float  # where every optimizer's search begins: about AdamW's best
    tuning_seeds = 1  # how many seeds each tuning run averages over
    rounds = 1  # how often the search fits the length to the rate, and the rate to the length
    held_out = False  # whether it had no part in choosing gradxform's defaults

    @abc.abstractmethod
    def init(self, key: Array) -> Any: ...

    @abc.abstractmethod
    def loss(self, params: Any, key: Array, step: Array) -> Array:
        """The loss on one step's batch. `key` is the same throughout a run."""

    @abc.abstractmethod
    def score(self, params: Any) -> Array: ...


def layer(key: Array, *shape: int, gain: float = 1.0) -> Any:
    kernel = random.normal(key, shape) * math.sqrt(gain / math.prod(shape[:-1]))
    return {"kernel": kernel, "bias": jnp.zeros(shape[-1])}


def dense(layer: Any, x: Array) -> Array:
    return x @ layer["kernel"] + layer["bias"]


def convolve(layer: Any, x: Array, stride: int) -> Array:
    """A 3 by 3 convolution as a matrix product. XLA's own is very slow inside a loop on a CPU."""
    side, x = x.shape[1], jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifts = [slice(start, start + side, stride) for start in range(3)]
    patches = jnp.concatenate([x[:, rows, columns] for rows in shifts for columns in shifts], -1)
    return patches @ layer["kernel"].reshape(patches.shape[-1], -1) + layer["bias"]


def mlp(key: Array, widths: Sequence[int], gain: float) -> Any:
    *hidden, last = itertools.pairwise(widths)
    keys = random.split(key, len(widths) - 1)
    layers = {f"hidden_{i}": layer(keys[i], *shape, gain=gain) for i, shape in enumerate(hidden)}
    return layers | {"head": layer(keys[-1], *last)}


def apply_mlp(params: Any, x: Array, activation: Any) -> Array:
    for i in range(len(params) - 1):
        x = activation(dense(params[f"hidden_{i}"], x))
    return dense(params["head"], x)


class Transformer(Workload):
    """Predict the next character of Python's manual and library. No passage is seen twice.

    The score is in nats for each character of unseen passages.
    """

    target, steps, rate = 1.87, 800, 2e-2
    WIDTH, LAYERS, HEADS, CONTEXT, BATCH, VOCABULARY = 64, 2, 2, 32, 64, 96

    def __init__(self) -> None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        texts = [*topics.values(), *(file.read_text("utf-8") for file in files)]
        lines = (" ".join(line.split()) for text in texts for line in text.splitlines())
        text = "\x7f".join(dict.fromkeys(lines))  # each line once, and DEL between them
        codes = np.frombuffer(text.encode("ascii", "replace"), np.uint8).clip(32) - 32
        length = self.CONTEXT + 1
        passages = codes[: len(codes) // length * length].reshape(-1, length)
        passages = np.random.default_rng(0).permutation(passages)
        self.unseen, self.passages = jnp.asarray(passages[:1024]), jnp.asarray(passages[1024:])

    def init(self, key: Array) -> Any:
        keys, width = iter(random.split(key, 3 + 4 * self.LAYERS)), self.WIDTH
        params = {
            "embed": 0.3 * random.normal(next(keys), (self.VOCABULARY, width)),
            "position_embed": 0.3 * random.normal(next(keys), (self.CONTEXT, width)),
            "norm": {"scale": jnp.ones(width)},
            "head": layer(next(keys), width, self.VOCABULARY, gain=0.25),
        }
        for i in range(self.LAYERS):
            params[f"block_{i}"] = {
                "norm_0": {"scale": jnp.ones(width)},
                "qkv": layer(next(keys), width, 3 * width),
                "out": layer(next(keys), width, width, gain=0.25),
                "norm_1": {"scale": jnp.ones(width)},
                "up": layer(next(keys), width, 4 * width),
                "down": layer(next(keys), 4 * width, width, gain=0.25),
            }
        return params

    def loss(self, params: Any, key: Array, step: Array) -> Array:
        first = random.randint(key, (), 0, len(self.passages)) + step * self.BATCH
        rows = (first + jnp.arange(self.BATCH)) % len(self.passages)
        return self._nats(params, self.passages[rows])

    def score(self, params: Any) -> Array:
        batches = self.unseen.reshape(-1, self.BATCH, self.CONTEXT + 1)
        return jax.lax.map(functools.partial(self._nats, params), batches).mean()

    def _nats(self, params: Any, passages: Array) -> Array:
        def norm(layer: Any, x: Array) -> Array:
            return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * layer["scale"]

        def attend(qkv: Array) -> Array:
            qkv = qkv.reshape(self.BATCH, self.CONTEXT, 3, self.HEADS, -1)
            q, k, v = qkv.transpose(2, 0, 3, 1, 4)
            logits = jnp.where(np.tri(self.CONTEXT, dtype=bool), q @ k.mT, -1e9)
            mixed = jax.nn.softmax(logits / math.sqrt(q.shape[-1])) @ v
            return mixed.swapaxes(1, 2).reshape(-1, self.WIDTH)

        x = (params["embed"][passages[:, :-1]] + params["position_embed"]).reshape(-1, self.WIDTH)
        for block in (params[f"block_{i}"] for i in range(self.LAYERS)):
            x += dense(block["out"], attend(dense(block["qkv"], norm(block["norm_0"], x))))
            x += dense(block["down"], jax.nn.relu(dense(block["up"], norm(block["norm_1"], x))))
        logits = dense(params["head"], norm(params["norm"], x))
        return cross_entropy(logits, passages[:, 1:].ravel().astype(int)).mean()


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


class Photograph(Workload):
    """Map a pixel's position, as random Fourier features, to its colour.

    The score is the mean squared error over the picture, scikit-learn's `china.jpg` at half size.
    """

    target, steps, rate = 2.5e-3, 2000, 2e-2

    def __init__(self) -> None:
        picture = photograph("china.jpg")
        places = np.indices(picture.shape[:2]).reshape(2, -1).T / max(picture.shape)
        angles = 2 * np.pi * places @ np.random.default_rng(0).normal(0, 10, (2, 32))
        self.features = jnp.asarray(np.hstack([np.sin(angles), np.cos(angles)]))
        self.colours = jnp.asarray(picture.reshape(-1, 3) - 0.5)

    def init(self, key: Array) -> Any:
        return mlp(key, (64, 64, 64, 64, 64, 64, 3), gain=2.0)

    def loss(self, params: Any, key: Array, step: Array) -> Array:
        pixels = random.randint(random.fold_in(key, step), (2048,), 0, len(self.colours))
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

    target, steps, rate, held_out = 0.2, 800, 2e-2, True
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

    target, steps, rate, held_out = 1e-4, 300, 0.2, True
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


def photograph(name: str) -> np.ndarray:
    """One of scikit-learn's photographs (CC BY 2.0, danielbuechele and vultilion), halved."""
    return load_sample_image(name)[:426].reshape(213, 2, 320, 2, 3).mean((1, 3)) / 255


WORKLOADS: dict[str, type[Workload]] = {
    "transformer": Transformer,
    "burgers": Burgers,
    "photograph": Photograph,
    "convolution": Convolution,
    "factorization": Factorization,
}
