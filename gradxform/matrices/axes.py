"""The input and output axes of a kernel, told from its bias, its layer's class and its name."""

import dataclasses
import re

from gradxform.matrices.matrix import Matrix
from gradxform.matrices.parameters import FAR, INTO_HEADS, Parameter, Shape

_OUT_OF_HEADS = r"(to_|w_?)?(o|out|output)(_proj)?"
_LARGEST_WINDOW = 7  # A convolution that is known only by its shape has no wider window.


def infer_matrix(param: Parameter) -> Matrix | None:
    """How a leaf holds matrices, or `None` if its axes cannot be told."""
    if len(param.shape) < 2:
        return None
    matrix = _from_bias(param) or _from_class(param) or _from_name(param)
    return matrix and _split_if_fused(param, matrix)


def _from_bias(param: Parameter) -> Matrix | None:
    if param.bias is None:
        return None
    shape, bias, orders = param.shape, param.bias.shape, _orders(param)
    if (matrix := _match_bias(shape, bias, param.depth, orders)) or len(bias) < 2:
        return matrix
    # Under `nn.scan(variable_axes={"params": 1})`, layers lie along the second axis.
    shape, bias = ((x[1], x[0], *x[2:]) for x in (shape, bias))
    if (matrix := _match_bias(shape, bias, 1, orders)) is None:
        return None
    sides = matrix.inputs, matrix.outputs
    inputs, outputs = (tuple(1 - axis if axis < 2 else axis for axis in side) for side in sides)
    return Matrix(inputs, outputs)


def _match_bias(
    shape: Shape, bias: Shape, likely_depth: int, orders: tuple[bool, ...]
) -> Matrix | None:
    """A kernel has stack, input and output axes, and its bias has the same without the inputs."""
    if len(bias) >= len(shape):
        return None
    for depth in sorted(range(len(bias)), key=lambda depth: abs(depth - likely_depth)):
        for outputs_first in orders:
            # Equinox pads a convolution's bias to (out, 1, 1).
            count = 1 if outputs_first and set(bias[depth + 1 :]) == {1} else len(bias) - depth
            matrix = _matrix(len(shape), depth, count, outputs_first)
            outputs = tuple(shape[axis] for axis in matrix.outputs)
            if shape[:depth] + outputs == bias[: depth + count]:
                return matrix
    return None


def _from_class(param: Parameter) -> Matrix | None:
    """A class such as Equinox's `Linear` or `Conv1d` fixes the rank of one layer's kernel."""
    rank, known = len(param.shape), re.fullmatch(r"Linear|Conv(?:Transpose)?(\d)d", param.module)
    if not known or (depth := rank - 2 - int(known[1] or 0)) < 0:
        return None
    return _matrix(rank, depth, 1, _orders(param)[0])


def _from_name(param: Parameter) -> Matrix | None:
    """With no bias to go by, a layer's name and shape say what kind it is."""
    rank, orders = len(param.shape), _orders(param)
    is_conv = param.is_named(".*conv.*") or param.module in ("Conv", "ConvTranspose")
    is_attention = param.has_key("kernel") and param.is_named(f"{INTO_HEADS}|{_OUT_OF_HEADS}")
    is_into_heads = is_attention and param.is_named(INTO_HEADS)
    depth = param.depth if is_conv else _depth_without_bias(param, is_attention)
    core = param.shape[depth:]
    if len(core) <= 2:
        return _matrix(rank, rank - 2, 1, orders[0])
    if len(core) == 3 and is_attention:
        return _matrix(rank, depth, 2 if is_into_heads else 1, outputs_first=False)
    if len(core) == 4 and core[1] in (2, 3) and param.has_key("kernel") and not is_conv:
        width, _, heads, size = core  # Query, key and value in one kernel.
        if is_into_heads or width == heads * size > _LARGEST_WINDOW:
            return _matrix(rank, depth, 3, outputs_first=False)
    for outputs_first in orders:
        window = core[2:] if outputs_first else core[:-2]
        is_square = len(window) > 1 and min(window) == max(window) <= _LARGEST_WINDOW
        if is_square or (window == (1,) and outputs_first == orders[0]):
            return _matrix(rank, depth, 1, outputs_first)
    return _matrix(rank, depth, 1, orders[0]) if is_conv else None


def _depth_without_bias(param: Parameter, is_attention: bool) -> int:
    """The number of leading axes that stack layers or experts."""
    rank = len(param.shape)
    is_expert = re.search("expert|mo_?e(?![a-z])", "/".join(param.layer[-2:]))
    is_stacked = param.depth or param.shares_axis or param.shape[0] < FAR * param.shape[-2]
    if is_expert or (is_stacked and param.is_named(r"(.*_)?dense_\d+")):
        return rank - 2
    if param.shares_axis and (is_attention or (rank == 3 and not param.hides_bias)):
        return max(param.depth, 1)
    return param.depth


def _split_if_fused(param: Parameter, matrix: Matrix) -> Matrix:
    """Outputs of the shape (3, heads, size) are a query, a key and a value: three matrices."""
    # With only two output axes, a leading 2 or 3 may count heads, so the name must confirm it.
    needed = 2 if param.is_named(".*kv.*") else 3
    parts = param.shape[matrix.outputs[0]]
    is_fused = len(matrix.outputs) >= needed and parts in (2, 3)
    return dataclasses.replace(matrix, splits=parts) if is_fused else matrix


def _orders(param: Parameter) -> tuple[bool, ...]:
    """Whether outputs come first, as in Equinox and PyTorch, with the likelier answer first."""
    if param.has_key("kernel") and len(param.shape) > 2:
        return (False,)
    return (True, False) if param.has_key(".*weight") else (False, True)


def _matrix(rank: int, depth: int, outputs: int, outputs_first: bool) -> Matrix:
    axes = tuple(range(depth, rank))
    if outputs_first:
        return Matrix(axes[outputs:], axes[:outputs])
    return Matrix(axes[:-outputs], axes[-outputs:])
