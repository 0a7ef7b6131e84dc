"""What a tree says about each of its leaves: its name, its layer's class, its bias, its stack."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from gradxform.numerics.dtypes import is_float, sizes
from gradxform.trees.paths import FlatTree

Keys = tuple[str, ...]
Shape = tuple[int, ...]

ROUTER = r"(w_)?(router|gate|gating)"
INTO_HEADS = r"(query|key|value|(to_|w_?)?(q|k|v|kv|qkv))(_proj)?"
FAR = 4  # A stack is seldom this many times as deep as its matrices are wide.


@dataclasses.dataclass(eq=False)
class Parameter:
    """A float leaf, with what the leaves around it say about it."""

    path: str
    keys: Keys  # The path in snake case, split at dots too.
    shape: Shape
    module: str  # The name of the class that holds the leaf, such as "Conv1d" or "dict".
    bias: "Parameter | None" = None
    is_bias: bool = False
    hides_bias: bool = False  # `optax.partition` gave its bias to another group.
    depth: int = 0  # The number of leading axes that are known to stack layers.
    shares_axis: bool = False  # Every leaf of some subtree around it has the same leading size.

    @property
    def layer(self) -> Keys:
        """The keys without a final `kernel`, `weight` or `w`."""
        return self.keys[:-1] if self.has_key("kernel|weight|w") else self.keys

    def has_key(self, pattern: str) -> bool:
        """Whether the leaf's own key matches."""
        return bool(re.fullmatch(pattern, "".join(self.keys[-1:])))

    def is_named(self, pattern: str) -> bool:
        """Whether the name of the leaf's layer matches."""
        return bool(re.fullmatch(pattern, "".join(self.layer[-1:])))

    @property
    def is_gain(self) -> bool:
        if self.bias:
            return self.bias.shape == self.shape
        norm = r"(.*_)?([a-z]*norm|ln|bn|rms|gamma|gain)(\d.*|_.*)?"
        return self.is_named(norm) and not self.has_key("kernel")

    @property
    def is_kernel(self) -> bool:
        """Whether its name rules out a vector. A `weight` may be a norm's gain."""
        named = self.has_key(r"kernel|w[qkvio]?\d*|w_.*") or self.is_named(f".*conv.*|{ROUTER}")
        return named and not (self.is_bias or self.is_gain)

    @property
    def is_linear(self) -> bool:
        """Whether it surely multiplies a layer's input, unlike a gain or a lookup table."""
        is_named = self.has_key("kernel") or self.is_named(".*_proj") or self.module == "Linear"
        return is_named or not (self.bias is None or self.is_gain)


def parameters(flat: FlatTree) -> dict[str, Parameter]:
    """Each float leaf, related to its bias and to the subtrees that hold it."""
    leaves = zip(flat.leaves.items(), _modules(flat.structure), strict=True)
    found = {
        path: Parameter(path, _keys(path), sizes(leaf.shape), module)
        for (path, leaf), module in leaves
        if is_float(leaf)
    }
    _find_biases(list(found.values()), set(map(_keys, flat.masked)))
    _find_stacks(list(found.values()))
    return found


def _keys(path: str) -> Keys:
    return tuple(re.findall(r"[\w-]+", re.sub(r"([a-z])([A-Z])", r"\1_\2", path).lower()))


def _modules(structure: Any, parent: str = "") -> list[str]:
    """For each leaf, the name of the class of the node that holds it."""
    if (node := structure.node_data()) is None:
        return [parent]
    return [name for child in structure.children() for name in _modules(child, node[0].__name__)]


def _find_biases(params: list[Parameter], masked: set[Keys]) -> None:
    by_keys = {param.keys: param for param in params}
    for param in params:
        name = re.sub("kernel|weight", "bias", "".join(param.keys[-1:]))
        keys = (*param.keys[:-1], re.sub("^w", "b", name))
        bias = by_keys.get(keys, param)
        param.is_bias |= param.has_key("(.*_)?bias")
        param.hides_bias = keys in masked
        # A `b` with as many long axes as `w` is just another matrix.
        is_flatter = sum(size > 1 for size in bias.shape) < len(param.shape)
        if bias is not param and (bias.has_key(".*bias") or is_flatter):
            param.bias, bias.is_bias = bias, True


def _find_stacks(params: list[Parameter]) -> None:
    subtrees = collections.defaultdict(list)
    for param in params:
        for length in range(len(param.keys)):
            subtrees[param.keys[:length]].append(param)
    # A router sits among stacked experts, but is not stacked with them.
    routers = {param for param in params if param.is_named(ROUTER)}
    for members in subtrees.values():
        stacked = [param for param in members if param not in routers]
        depth, shares_axis = _depth(stacked), _share_an_axis(stacked)
        for param in members if depth or shares_axis else ():
            param.depth = max(param.depth, min(depth, len(param.shape) - 1 - param.is_kernel))
            param.shares_axis |= shares_axis


def _depth(members: Sequence[Parameter]) -> int:
    """How many leading axes stack a subtree of vectors and kernels: all but the vectors' last."""
    ranks = {len(param.shape) for param in members}
    depth = min(ranks, default=0) - 1
    if depth < 1 or len(ranks) < 2 or len({param.shape[:depth] for param in members}) > 1:
        return 0
    vectors = [param for param in members if len(param.shape) == depth + 1]
    if any(param.is_kernel for param in vectors) or _share_a_short_axis(members, [1]):
        return 0
    # Some biases have two axes without a stack: a convolution's (out, 1), a query's (heads, size).
    proof = (
        param.shape[-1] > 1 and not re.fullmatch(INTO_HEADS, "".join(param.keys[-2:-1]))
        for param in vectors
    )
    return depth if any(proof) else 0


def _share_an_axis(members: Sequence[Parameter]) -> bool:
    """Whether a subtree with no vectors could be a stack of kernels."""
    shapes = [param.shape for param in members]
    if len(shapes) < 2 or any(len(shape) < 3 for shape in shapes):
        return False
    if all(len(shape) == 3 for shape in shapes):
        are_convolutions = all(outputs == inputs > window for outputs, inputs, window in shapes)
        if are_convolutions or _share_a_short_axis(members, [1, 2]):
            return False
    return all(shape[0] == shapes[0][0] > 1 for shape in shapes)


def _share_a_short_axis(members: Sequence[Parameter], axes: Sequence[int]) -> bool:
    """If so, the first axis is probably a width, and the short one counts layers or heads."""
    sizes = ({param.shape[axis] for param in members} for axis in axes)
    return any(len(found) == 1 and FAR * min(found) <= members[0].shape[0] for found in sizes)
