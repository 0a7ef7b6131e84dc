"""What each leaf of a model is: a hidden matrix, a table, an output head or something else."""

import collections
import dataclasses
import itertools
import re
from typing import Literal

from gradxform.matrices.axes import infer_matrix
from gradxform.matrices.matrix import PLAIN, Matrix
from gradxform.matrices.parameters import FAR, Keys, Parameter, parameters
from gradxform.trees.paths import FlatTree

Kind = Literal["matrix", "table", "head", "other", "unclear"]
Reasons = dict[Parameter, str]

# Words within a name. "Multi-head" names attention, not an output head.
_EMBEDDING = r"[a-z]*embed[a-z]*|embs?|wte|wpe"
_HEAD_WORD = r"(?<!multi.)(lm)?heads?|logits|classifier"
_VECTOR = r"bias(es)?|scales?"
_MATRIX = r"w[a-z]?|weights?|kernel|matrix|proj(ection)?|lora|dense|linear|einsum|experts?"
# Whole names.
_NETWORK = r".*_(net|network|model|tower)(_\d+)?"  # It has hidden layers, whatever its other words.
_TABLE = r"shared|cls|(.*_)?(tokens?|table)|(.*_)?(rel)?pos(itions?|itional)?(_.*)?"
_HEAD = r"vocab_projector|seq_relationship|qa_outputs"
_HEAD_OUTSIDE_BLOCKS = r"outputs?(_layer)?|score"
_BLOCK = r"\d|att(n|ention)|mlp|ffn|feed_?forward|block|layer|expert"


@dataclasses.dataclass(frozen=True)
class LeafKind:
    """What a leaf is, and why.

    Attributes:
        kind: "matrix" is a hidden layer's kernel, "table" an embedding and "head" an output layer.
            "other" is a bias, a gain or any array that is no linear map. "unclear" would be a
            matrix if its axes could be told.
        reason: A short phrase to show to users.
        matrix: Its axes, if it is a matrix, table or head whose axes can be told. The inputs are
            the layer's true inputs, and a table's are its rows. `matrix.bias` is not set.
        bias: The path of its bias, if that fits `matrix` as one more row.
        layers: The axes that stack separate layers, such as scanned layers or experts.
    """

    kind: Kind
    reason: str
    matrix: Matrix | None = None
    bias: str | None = None
    layers: tuple[int, ...] = ()

    @classmethod
    def of(cls, param: Parameter, kind: Kind, reason: str, matrix: Matrix | None) -> "LeafKind":
        """Fill in `bias` and `layers`, which follow from the leaf's axes."""
        if matrix is None:
            return cls(kind, reason, layers=_layers_without_matrix(param, kind))
        without_inputs = [n for axis, n in enumerate(param.shape) if axis not in matrix.inputs]
        fits = param.bias and _squeezed(param.bias.shape) == _squeezed(without_inputs)
        bias = param.bias.path if param.bias and fits else None
        return cls(kind, reason, matrix, bias, matrix.stack_axes(len(param.shape)))


def classify(flat: FlatTree) -> dict[str, LeafKind]:
    """The kind of each float leaf, by path. This reads only names and shapes, and never raises.

    `flat` must be the whole tree, since a leaf's neighbours tell what it is.
    """
    params = flat.cached(parameters)
    kinds: dict[str, LeafKind] = {}
    others = {param: reason for param in params.values() if (reason := _why_vector(param))}
    matrices = {param: infer_matrix(param) for param in params.values() if param not in others}
    model = _Model(matrices)

    def assign(kind: Kind, reasons: Reasons) -> None:
        for param, reason in reasons.items():
            matrix = None if kind == "other" else matrices[param]
            if kind == "table" and len(param.shape) == 2 and not param.is_linear:
                matrix = PLAIN
            kinds[param.path] = LeafKind.of(param, kind, reason, matrix)
            matrices.pop(param, None)

    # Each step sees only the leaves that the steps before it left.
    assign("other", others)
    assign("table", tables := {p: why for p in matrices if (why := model.why_table(p))})
    root = _root_length(list(params.values())) if tables else 0
    assign("head", model.named_heads(root))
    assign("head", _vocabulary_heads(list(matrices), list(tables), root))
    assign("other", _bare_arrays(list(matrices)))
    assign("head", _classifier(matrices))
    unclear = [param for param, matrix in matrices.items() if matrix is None]
    assign("unclear", dict.fromkeys(unclear, "its input and output axes cannot be told"))
    assign("matrix", dict.fromkeys(matrices, "the kernel of a hidden layer"))
    for param in params.values():
        if param.bias and kinds[param.path].matrix:
            bias, layers = param.bias.path, kinds[param.path].layers
            if all(axis < len(param.bias.shape) for axis in layers):
                kinds[bias] = dataclasses.replace(kinds[bias], layers=layers)
    return {path: kinds[path] for path in params}


def _why_vector(param: Parameter) -> str | None:
    core = param.shape[param.depth :]
    if param.is_bias:
        return "a bias"
    if param.is_gain:
        return "a norm's gain"
    if len(core) < 2:
        return "a vector for each layer" if param.depth else "a vector or a scalar"
    if param.is_linear:
        return None
    modules = param.layer[-1 if param.is_kernel else -2 :]
    if _has_word(param.keys[-1:], _VECTOR) or any(_ends_with(key, _VECTOR) for key in modules):
        return "named as a bias or a scale"
    # Examples are a layer scale of (width, 1, 1), and learned queries of (1, tokens, width).
    broadcasts = len(_squeezed(core)) < 2 or (len(core) == 3 and core[0] == 1)
    is_shaped = broadcasts and len(param.shape) > 2 and not param.is_kernel
    return "shaped to broadcast" if is_shaped else None


class _Model:
    """The leaves that may be matrices, and how many of them each module holds."""

    def __init__(self, matrices: dict[Parameter, Matrix | None]) -> None:
        self.matrices = matrices
        self.sizes = collections.Counter(keys for param in matrices for keys in _modules(param))
        self.sizes[()] = len(matrices)
        # A larger module, such as `Classifier_0`, is the network itself rather than a head.
        self.largest_head = max(2, len(matrices) // 2, min(len(matrices) - 1, 4))

    def why_table(self, param: Parameter) -> str | None:
        if param.module in ("Embed", "Embedding"):
            return f"the table of an `{param.module}` layer"
        if param.is_named(_TABLE) and not param.has_key("kernel"):
            return "named as a table"
        if not param.is_linear:
            return "named as an embedding" if _has_word(param.keys, _EMBEDDING) else None
        # `patch_embed/proj` embeds the input, but `time_emb_proj` projects an embedding.
        names = (keys[-1] for keys in _modules(param) if self.sizes[keys] == 1)
        is_embedding = any(_ends_with(name, f"({_EMBEDDING})(_in|_out|_layer)?") for name in names)
        return "the only layer of an embedding" if is_embedding else None

    def named_heads(self, root: int) -> Reasons:
        heads, branches = {}, collections.defaultdict(list)
        for param in self.matrices:
            is_output = param.is_named(_HEAD_OUTSIDE_BLOCKS) and _is_outside_blocks(param, root)
            if is_output or param.is_named(_HEAD) or param.layer[-2:] == ("predictions", "decoder"):
                heads[param] = "named as an output layer"
            elif branch := self._branch(param):
                branches[branch].append(param)
        for branch, members in branches.items():
            heads |= dict.fromkeys(self._last(members), f"the last layer of `{'/'.join(branch)}`")
        return heads

    def _branch(self, param: Parameter) -> Keys | None:
        """The innermost module around a leaf that is named as a head, or is one of some `heads`."""
        if re.search(r"att(n|ention)[^/]*/heads/", "/".join(param.keys)):
            return None
        for keys in reversed(_modules(param)):
            # An item of `heads` is a head, unless that module is the whole network.
            is_part = keys == param.layer or self.sizes[keys[:-1]] < self.sizes[()]
            is_listed = is_part and _has_word(keys[-2:-1], "heads")
            is_named = is_listed or _has_word(keys[-1:], _HEAD_WORD)
            if is_named and self.sizes[keys] <= self.largest_head:
                return keys
        return None

    def _last(self, members: list[Parameter]) -> list[Parameter]:
        """The layers whose outputs no other layer takes, or else the last one by name."""
        inputs, outputs = {}, {}
        for param in members:
            matrix = self.matrices[param] or PLAIN
            inputs[param] = {param.shape[axis] for axis in matrix.inputs}
            outputs[param] = param.shape[matrix.outputs[-1]]
        takers = collections.Counter(itertools.chain(*inputs.values()))
        ends = [p for p in members if takers[outputs[p]] == (outputs[p] in inputs[p])]
        return ends or [max(members, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(9), p.path))]


def _vocabulary_heads(hidden: list[Parameter], tables: list[Parameter], root: int) -> Reasons:
    by_sizes = collections.defaultdict(list)
    for param in hidden:
        if _is_outside_blocks(param, root) and param.shape[0] != param.shape[1]:
            by_sizes[tuple(sorted(param.shape))].append(param)
    twins = (by_sizes[tuple(sorted(table.shape))] for table in tables)
    reason = "the only matrix outside the blocks with an embedding's shape"
    return {found[0]: reason for found in twins if len(found) == 1}


def _bare_arrays(hidden: list[Parameter]) -> Reasons:
    """A module that keeps its kernels in layers uses its own arrays otherwise, as decay rates.

    The exceptions are named as matrices, or fit a product: the two factors of a low-rank adapter,
    and a square matrix as wide as a layer beside it.
    """
    widths: dict[Keys, set[int]] = collections.defaultdict(set)
    bare = collections.defaultdict(list)
    for param in hidden:
        if param.layer != param.keys:
            widths[param.keys[:-2]].update(param.shape[-2:])
        elif not (param.is_kernel or param.bias or _has_word(param.keys[-1:], _MATRIX)):
            bare[param.keys[:-1]].append(param)
    found = []
    for module in bare.keys() & widths.keys():
        shapes = {param.shape[-2:] for param in bare[module]}
        for param in bare[module]:
            rows, columns = param.shape[-2:]
            is_factor = any(rows == n or columns == m for m, n in shapes - {(rows, columns)})
            if not is_factor and not (rows == columns and rows in widths[module]):
                found.append(param)
    return dict.fromkeys(found, "a bare array beside layers that have kernels")


def _classifier(hidden: dict[Parameter, Matrix | None]) -> Reasons:
    dense = [param for param, matrix in hidden.items() if len((matrix or PLAIN).inputs) == 1]
    is_sole = len(dense) == 1 < len(hidden) and len(dense[0].shape) == 2
    return {dense[0]: "the only dense layer among convolutions"} if is_sole else {}


def _layers_without_matrix(param: Parameter, kind: Kind) -> tuple[int, ...]:
    rank = len(param.shape)
    if kind == "other" or param.depth:
        return tuple(range(param.depth or (rank == 2 and param.is_gain)))
    return (0,) if param.shape[0] < FAR * min(param.shape[1:]) else ()


def _root_length(params: list[Parameter]) -> int:
    """The number of keys that all leaves share, which name the model itself."""
    levels = zip(*(param.layer[:-1] for param in params), strict=False)
    return len(list(itertools.takewhile(lambda keys: len(set(keys)) == 1, levels)))


def _is_outside_blocks(param: Parameter, root: int) -> bool:
    """The `root` around the whole model is no block, even if it has a digit, as "t5" does."""
    return len(param.shape) == 2 and not re.search(_BLOCK, "/".join(param.layer[root:-1]))


def _modules(param: Parameter) -> list[Keys]:
    """The keys of each module around a leaf, from the outermost down to the leaf itself."""
    return [param.keys[: length + 1] for length in range(len(param.keys))]


def _has_word(keys: Keys, words: str) -> bool:
    pattern = f"(?<![a-z])({words})(?![a-z])"
    return any(re.search(pattern, key) and not re.fullmatch(_NETWORK, key) for key in keys)


def _ends_with(key: str, words: str) -> bool:
    return bool(re.fullmatch(rf"(.*[^a-z])?({words})[_\d]*", key))


def _squeezed(shape: tuple[int, ...] | list[int]) -> list[int]:
    return [size for size in shape if size != 1]
