"""Smaller optimizer state."""

from typing import Any

import jax

from gradxform.engine.foreign import Foreign
from gradxform.engine.rule import Rule
from gradxform.engine.stage import Stage, find
from gradxform.engine.transformation import as_stage, transformation
from gradxform.numerics.arguments import check_count


@transformation
def compress(tx: Any, bits: int) -> Stage:
    """Store every slot of `tx` in 16 or 8 bits. Arithmetic stays in float32.

    Leaves of fewer than 256 elements, and the buffer of `accumulate`, stay in float32.

    >>> gx.compress(gx.adamw(), bits=8).init(jnp.ones(1000)).nu.nbytes
    1000
    """
    check_count("bits", bits)
    if bits not in (8, 16):
        raise ValueError(f"`bits` must be 16 or 8, but is {bits}.")
    stage = as_stage(tx)
    if any(find(stage, Foreign)):
        raise TypeError(
            "`compress` cannot store the state of an optax transformation. Compress only the "
            "gradxform part, as in `gx.chain(optax.clip(1.0), gx.compress(gx.adam(), bits=8))`."
        )

    def shrink(node: Any) -> Any:
        has_slots = isinstance(node, Rule) and node.slots
        return node.replace(storage_bits=int(bits)) if has_slots else node

    return jax.tree.map(shrink, stage, is_leaf=lambda node: isinstance(node, Rule))
