"""A small tree, its masks, and the chains that the tests of the seam with optax share."""

import numpy as np
import optax
import pytest

import gradxform as gx

ONES = {"a": np.ones(2, np.float32), "b": np.ones((2, 2), np.float32)}
A, B = {"a": True, "b": False}, {"a": False, "b": True}


def named_chain(*txs):
    return optax.named_chain(*((str(index), tx) for index, tx in enumerate(txs)))


chains = pytest.mark.parametrize("chain", [gx.chain, optax.chain, named_chain])


def first_update(tx, **extras):
    return tx.update(ONES, tx.init(ONES), ONES, **extras)[0]


def larger_than(size):
    return lambda tree: {path: x.size > size for path, x in tree.items()}


def at_most(size):
    return lambda tree: {path: x.size <= size for path, x in tree.items()}
