"""Time `study.cross_validate` against scikit-learn's `GridSearchCV` on the same search.

Both try 8 learning rates of Adam on 5 stratified folds, for a 64-unit network on digits with 50
epochs of batch 32, then refit the best. The times include compilation and starting workers, and
exclude imports. Run it as `python -m benchmarks.cross_validation`.
"""

import os
import time
import warnings
from typing import Any

import jax
import numpy as np
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.neural_network import MLPClassifier

import gradxform as gx
from examples import digits
from gradxform import study

RATES = np.geomspace(1e-4, 1e-1, 8)
FOLDS, EPOCHS, BATCH_SIZE = 5, 50, 32

Arrays = tuple[np.ndarray, np.ndarray]


def glorot_network(rng: np.random.Generator) -> Any:
    """Draw the starting weights with NumPy, as scikit-learn does."""

    def draw(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        limit = np.sqrt(6 / sum(leaf.shape)) if leaf.ndim == 2 else 0
        return rng.uniform(-limit, limit, leaf.shape).astype(leaf.dtype)

    return jax.tree.map(draw, jax.eval_shape(lambda: digits.init(jax.random.key(0))))


def with_gradxform(train: Arrays, test: Arrays) -> tuple[float, float]:
    """Return the best setting's held-out accuracy, and the refitted model's test accuracy."""
    start = glorot_network(np.random.default_rng(0))

    def learn(key: jax.Array, data: digits.Data, rate: jax.Array) -> digits.Params:
        return study.fit(
            digits.losses, start, gx.adam(rate), data, epochs=EPOCHS, batch_size=BATCH_SIZE, key=key
        ).params

    def error(params: digits.Params, data: digits.Data) -> jax.Array:
        return 1 - digits.accuracy(params, data)

    search = study.cross_validate(
        learn, error, train, {"rate": RATES}, folds=FOLDS, stratify=train[1], key=0, chunk_size=40
    )
    return 1 - np.asarray(search.losses).min(), float(jax.jit(digits.accuracy)(search.model, test))


def with_scikit_learn(train: Arrays, test: Arrays) -> tuple[float, float]:
    """Do the same with no penalty and no early stop, so that both take the same steps."""
    network = MLPClassifier(
        (64,),
        alpha=0.0,
        batch_size=BATCH_SIZE,
        max_iter=EPOCHS,
        n_iter_no_change=EPOCHS,
        random_state=0,
    )
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=0)
    search = GridSearchCV(network, {"learning_rate_init": RATES}, cv=folds, n_jobs=2).fit(*train)
    return search.best_score_, search.score(*test)


def main() -> None:
    # Reaching the last epoch is the plan, so scikit-learn and its workers need not warn of it.
    warnings.filterwarnings("ignore", "Stochastic Optimizer")
    os.environ["PYTHONWARNINGS"] = "ignore:Stochastic Optimizer"
    *parts, test = jax.device_get(digits.load())
    train = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    print(f"{'':14}{'seconds':>8}{'held-out accuracy':>19}{'test accuracy':>15}")
    seconds = []
    for name, search in (("gradxform", with_gradxform), ("scikit-learn", with_scikit_learn)):
        began = time.perf_counter()
        held_out, tested = search(train, test)
        seconds.append(time.perf_counter() - began)
        print(f"{name:14}{seconds[-1]:8.2f}{held_out:19.4f}{tested:15.4f}")
    print(f"scikit-learn's time over gradxform's: {seconds[1] / seconds[0]:.2f}x")


if __name__ == "__main__":
    main()
