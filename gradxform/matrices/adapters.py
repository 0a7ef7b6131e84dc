"""Which leaves are the factors of low-rank adapters, such as LoRA's."""

import collections
import re
from typing import Any

from gradxform.matrices.parameters import parameters
from gradxform.trees.paths import FlatTree

LARGEST_RANK = 128


def adapters(flat: FlatTree) -> set[str]:
    """The leaves named as LoRA's, and sibling arrays whose product has a far lower rank than size.

    Sibling layers are no such pair, since many models are trained with narrow layers.
    """
    found = set()
    tall, wide = (collections.defaultdict[Any, set[str]](set) for _ in range(2))
    for path, param in flat.cached(parameters).items():
        if len(param.shape) - param.depth < 2 or param.is_bias:
            continue
        if any(re.search(r"(?<![a-z])lora", key) for key in param.keys):
            found.add(path)
        rows, columns = param.shape[-2:]
        if (rank := min(rows, columns)) <= min(LARGEST_RANK, max(rows, columns) // 4):
            (tall if rows > columns else wide)[param.keys[:-1], rank].add(path)
    return found.union(*(tall[pair] | wide[pair] for pair in tall.keys() & wide.keys()))
