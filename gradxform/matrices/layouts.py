"""The input and output axes of a kernel, told from its bias, its neighbours and its name."""

import collections
import dataclasses
import re
from collections.abc import Container, Iterable, Mapping, Sequence

Axes = tuple[tuple[int, ...], tuple[int, ...]]  # a matrix's input axes and its output axes
Shape = tuple[int, ...]

PLAIN: Axes = ((0,), (1,))

_ROUTER = r"(w_)?(router|gate|gating)"
_INTO_HEADS = r"(query|key|value|(to_|w_?)?(q|k|v|kv|qkv))(_proj)?"
_OUT_OF_HEADS = r"(to_|w_?)?(o|out|output)(_proj)?"
_FAR = 4  # a stack is seldom this many times as deep as its matrices are wide
_LARGEST_WINDOW = 7  # of a convolution that has only its shape to go by


@dataclasses.dataclass
class Parameter:
    """A float leaf, with what the leaves around it say of it."""

    keys: tuple[str, ...]  # its path in snake case, split at dots too
    shape: Shape
    bias: Shape | None = None  # the shape of its sibling bias
    is_bias: bool = False
    depth: int = 0  # how many leading axes are known to stack layers
    shares_axis: bool = False  # all of a subtree around it has its leading size
    hides_bias: bool = False  # `optax.partition` gave its bias to another group
    is_table: bool = False  # the class of its layer says so
    parts: tuple[str, ...] = ()  # those of its keys that name no more than a part of the model

    @property
    def layer(self) -> tuple[str, ...]:
        """Its keys without a last `kernel`, `weight` or `w`."""
        return self.keys[:-1] if self.has_key("kernel|weight|w") else self.keys

    def has_key(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, "".join(self.keys[-1:])))

    def is_named(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, "".join(self.layer[-1:])))

    @property
    def is_gain(self) -> bool:
        named = self.is_named(r"(.*_)?([a-z]*norm|ln|bn|rms|gamma|gain)(\d.*|_.*)?")
        return self.bias == self.shape or (named and not self.bias and not self.has_key("kernel"))

    @property
    def is_kernel(self) -> bool:
        """Whether its name rules out a vector. A `weight` may be a norm's gain."""
        named = self.has_key(r"kernel|w[qkvio]?\d*|w_.*") or self.is_named(f".*conv.*|{_ROUTER}")
        return named and not (self.is_bias or self.is_gain)


def parameters(
    shapes: Mapping[str, Shape], masked: Iterable[str], tables: Container[str]
) -> dict[str, Parameter]:
    """Relate each leaf to its bias and to the subtrees that hold it."""
    found = {p: Parameter(_keys(p), shape, is_table=p in tables) for p, shape in shapes.items()}
    masked_keys = set(map(_keys, masked))
    by_keys = {param.keys: param for param in found.values()}
    subtrees = collections.defaultdict(list)
    for param in found.values():
        param.is_bias |= param.has_key("(.*_)?bias")
        bias = by_keys.get(_bias_keys(param.keys), param)
        param.hides_bias = _bias_keys(param.keys) in masked_keys
        # A `b` with as many long axes as `w` is just another matrix.
        is_flatter = sum(size > 1 for size in bias.shape) < len(param.shape)
        if bias is not param and (bias.has_key(".*bias") or is_flatter):
            param.bias, bias.is_bias = bias.shape, True
        for length in range(len(param.keys)):
            subtrees[param.keys[:length]].append(param)
    for members in subtrees.values():
        # A router sits among stacked experts, but is not stacked with them.
        stacked = [param for param in members if not param.is_named(_ROUTER)]
        depth, shares_axis = _depth(stacked), _share_an_axis(stacked)
        for param in members:
            param.depth = max(param.depth, min(depth, len(param.shape) - 1 - param.is_kernel))
            param.shares_axis |= shares_axis
    counts = {keys: sum(len(p.shape) > 1 for p in members) for keys, members in subtrees.items()}
    most = max(2, counts.get((), 0) // 2)
    for param in found.values():
        sizes = (counts.get(param.keys[: n + 1], 1) for n in range(len(param.keys)))
        param.parts = tuple(k for k, size in zip(param.keys, sizes, strict=True) if size <= most)
    return found


def infer_axes(param: Parameter) -> Axes | None:
    """A leaf's input and output axes, or `None` if they cannot be told.

    A 2-D leaf is plain in every layout, since Muon and SOAP treat a matrix and its transpose alike.
    """
    if len(param.shape) <= 2:
        return PLAIN if len(param.shape) == 2 else None
    return _from_bias(param) or _stacked_second(param) or _from_name(param)


def _keys(path: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[\w-]+", re.sub(r"([a-z])([A-Z])", r"\1_\2", path).lower()))


def _bias_keys(keys: tuple[str, ...]) -> tuple[str, ...]:
    name = re.sub("kernel|weight", "bias", "".join(keys[-1:]))
    return (*keys[:-1], re.sub("^w", "b", name))


def _depth(members: Sequence[Parameter]) -> int:
    """How many leading axes stack a subtree of vectors and kernels: all but the vectors' last."""
    ranks = {len(param.shape) for param in members}
    depth = min(ranks, default=0) - 1
    if depth < 1 or len(ranks) < 2 or len({param.shape[:depth] for param in members}) > 1:
        return 0
    vectors = [param for param in members if len(param.shape) == depth + 1]
    if any(param.is_kernel for param in vectors) or _share_a_short_axis(members, [1]):
        return 0
    # These biases have two axes with no stack: a convolution's (out, 1), a query's (heads, dim).
    proof = (
        param.shape[-1] > 1 and not re.fullmatch(_INTO_HEADS, "".join(param.keys[-2:-1]))
        for param in vectors
    )
    return depth if any(proof) else 0


def _share_an_axis(members: Sequence[Parameter]) -> bool:
    """Whether a subtree with no vectors could be a stack of kernels."""
    if len(members) < 2 or any(len(param.shape) < 3 for param in members):
        return False
    if all(len(param.shape) == 3 for param in members) and _share_a_short_axis(members, [1, 2]):
        return False
    return all(param.shape[0] == members[0].shape[0] > 1 for param in members)


def _share_a_short_axis(members: Sequence[Parameter], axes: Sequence[int]) -> bool:
    """Then the first axis is likelier a width, and the other counts layers, heads or a window."""
    sizes = ({param.shape[axis] for param in members} for axis in axes)
    return any(len(found) == 1 and _FAR * min(found) <= members[0].shape[0] for found in sizes)


def _from_bias(param: Parameter) -> Axes | None:
    """A kernel has stack, input and output axes, and its bias has the same without the inputs."""
    shape, bias = param.shape, param.bias or ()
    if len(bias) >= len(shape):
        return None
    for depth in sorted(range(len(bias)), key=lambda depth: abs(depth - param.depth)):
        for outputs_first in _orders(param):
            # Equinox pads a convolution's bias to (out, 1, 1).
            count = 1 if outputs_first and set(bias[depth + 1 :]) == {1} else len(bias) - depth
            inputs, outputs = _split(len(shape), depth, count, outputs_first)
            if shape[:depth] + tuple(shape[axis] for axis in outputs) == bias[: depth + count]:
                return inputs, outputs
    return None


def _stacked_second(param: Parameter) -> Axes | None:
    """Under `nn.scan(variable_axes={"params": 1})`, layers lie along the second axis."""
    if param.bias is None or len(param.bias) < 2:
        return None
    shape, bias = ((x[1], x[0], *x[2:]) for x in (param.shape, param.bias))
    axes = _from_bias(dataclasses.replace(param, shape=shape, bias=bias, depth=1))
    if axes is None:
        return None
    inputs, outputs = (tuple(1 - axis if axis < 2 else axis for axis in side) for side in axes)
    return inputs, outputs


def _from_name(param: Parameter) -> Axes | None:
    """With no bias to go by, a layer's name and rank say what kind it is."""
    rank, depth, orders = len(param.shape), param.depth, _orders(param)
    is_conv = param.is_named(".*conv.*")
    is_attention = param.has_key("kernel") and param.is_named(f"{_INTO_HEADS}|{_OUT_OF_HEADS}")
    is_expert = re.search("expert|mo_?e(?![a-z])", "/".join(param.layer[-2:]))
    is_stacked = depth or param.shares_axis or param.shape[0] < _FAR * param.shape[-2]
    if not is_conv and (is_expert or (is_stacked and param.is_named(r"(.*_)?dense_\d+"))):
        depth = rank - 2
    elif (
        not is_conv and param.shares_axis and (is_attention or (rank == 3 and not param.hides_bias))
    ):
        depth = max(depth, 1)
    core = param.shape[depth:]
    if len(core) <= 2:
        return _split(rank, rank - 2, 1, orders[0])
    if len(core) == 3 and is_attention:
        return _split(rank, depth, 2 if param.is_named(_INTO_HEADS) else 1, outputs_first=False)
    for outputs_first in orders:
        window = core[2:] if outputs_first else core[:-2]
        is_square = len(window) > 1 and min(window) == max(window) <= _LARGEST_WINDOW
        if is_square or (window == (1,) and outputs_first == orders[0]):
            return _split(rank, depth, 1, outputs_first)
    return _split(rank, depth, 1, orders[0]) if is_conv else None


def _orders(param: Parameter) -> tuple[bool, ...]:
    """Whether outputs come first, as in Equinox and PyTorch, with the likelier answer first."""
    if param.has_key("kernel"):
        return (False,)
    return (True, False) if param.has_key(".*weight") else (False, True)


def _split(rank: int, depth: int, outputs: int, outputs_first: bool) -> Axes:
    axes = tuple(range(depth, rank))
    return (axes[outputs:], axes[:outputs]) if outputs_first else (axes[:-outputs], axes[-outputs:])
