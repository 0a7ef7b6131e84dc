"""Which leaves are the hidden matrices that Muon and SOAP take."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Mapping
from typing import Any

import jax

from gradxform.matrices.layouts import PLAIN, Axes, Parameter, Shape, infer_axes, parameters
from gradxform.matrices.matrix import Matrix
from gradxform.numerics.dtypes import is_float
from gradxform.trees.masks import Mask, Pattern, as_mask
from gradxform.trees.paths import FlatTree, describe, is_hole

# Words within a name. "Multi-head" names attention, not an output head.
_EMBEDDING = r"[a-z]*embed[a-z]*|embs?|wte|wpe"
_HEAD_WORD = r"(?<!multi.)(lm)?heads?|logits|classifier"
_VECTOR = r"bias(es)?|scales?"
_NETWORK = r".*_(net|network|model|tower)(_\d+)?"  # has hidden layers, whatever its other words
# Names of the layer itself.
_TABLE = r"shared|cls|(.*_)?(tokens?|table)|(.*_)?(rel)?pos(itions?|itional)?(_.*)?"
_HEAD = r"vocab_projector|seq_relationship|qa_outputs"
_HEAD_OUTSIDE_BLOCKS = r"outputs?(_layer)?|score"
_BLOCK = r"\d|att(n|ention)|mlp|ffn|feed_?forward|block|layer|expert"


@dataclasses.dataclass(frozen=True)
class Matrices(Mask):
    """The leaves that Muon and SOAP treat as matrices, or with `inverted` all the others."""

    chosen: Mask | None
    axes: tuple[tuple[Pattern, Axes], ...]
    inverted: bool = False

    @classmethod
    def of(cls, matrices: Any, axes: Mapping[Any, Any] | None) -> "Matrices":
        if not isinstance(axes, Mapping | None):
            raise TypeError(f"`axes` must map patterns to (inputs, outputs), but is {axes!r}.")
        named = tuple((Pattern.of(key), _as_axes(value)) for key, value in (axes or {}).items())
        is_empty = isinstance(matrices, list | tuple) and not matrices
        return cls(Pattern(()) if is_empty else as_mask(matrices), named)

    def others(self) -> "Matrices":
        return dataclasses.replace(self, inverted=True)

    def select(self, flat: FlatTree) -> set[str]:
        paths = set(flat.cached(dataclasses.replace(self, inverted=False).choose))
        return _shapes(flat).keys() - paths if self.inverted else paths

    def choose(self, flat: FlatTree) -> dict[str, Matrix]:
        """Each matrix's input and output axes, by path. Its other axes stack separate matrices.

        `flat` must be the whole tree, since a kernel's neighbours tell its layout.
        """
        params = parameters(_shapes(flat), flat.masked, _in_embedding_layers(flat))
        paths = _hidden(params) if self.chosen is None else self.chosen.select(flat)
        named = {path: axes for pattern, axes in self.axes[::-1] for path in pattern.select(flat)}
        chosen = {
            path: Matrix(*_checked(path, param.shape, named.get(path) or infer_axes(param)))
            for path, param in params.items()
            if path in paths or path in named
        }
        # A part of a tree, such as one of optax's groups, may rightly hold only vectors.
        has_matrix = any(len(param.shape) > 1 for param in params.values())
        is_part = flat.masked or (any(map(is_hole, flat.leaves.values())) and not has_matrix)
        if not chosen and self.chosen is None and flat.leaves and not is_part:
            raise ValueError(
                "The parameters hold no hidden matrix, so Muon and SOAP would be plain AdamW. Name "
                "the matrices with `matrices=` or `axes=`, or pass `matrices=[]` if there are none."
            )
        return chosen


def layer_axes(flat: FlatTree) -> dict[str, tuple[int, ...]]:
    """For each leaf, the axes that stack separate layers, such as scanned layers or experts."""

    def of(param: Parameter) -> tuple[int, ...]:
        rank = len(param.shape)
        if rank <= 2 or _is_vector(param):
            return tuple(range(param.depth or (rank == 2 and param.is_gain)))
        axes = infer_axes(param)
        return (0,) if axes is None else Matrix(*axes).stack_axes(rank)

    params = parameters(_shapes(flat), flat.masked, _in_embedding_layers(flat))
    return {path: of(param) for path, param in params.items()}


def _hidden(params: Mapping[str, Parameter]) -> set[str]:
    """The default choice: all but vectors, tables and output heads."""
    tables = [param for param in params.values() if _is_table(param)]
    levels = zip(*(param.layer[:-1] for param in params.values()), strict=False)
    shared = itertools.takewhile(lambda keys: len(set(keys)) == 1, levels)
    root = len(list(shared)) if tables else 0  # how many keys name the model itself
    hidden = {
        path: param
        for path, param in params.items()
        if not (_is_vector(param) or _is_table(param) or _is_head(param, root))
    }
    return hidden.keys() - _vocabulary_heads(hidden, tables, root) - _classifier(hidden)


def _vocabulary_heads(
    hidden: Mapping[str, Parameter], tables: list[Parameter], root: int
) -> set[str]:
    """Whatever its name, the only matrix outside the blocks with an embedding's shape is a head."""
    by_sizes = collections.defaultdict(list)
    for path, param in hidden.items():
        if _is_outer_matrix(param, root) and param.shape[0] != param.shape[1]:
            by_sizes[tuple(sorted(param.shape))].append(path)
    twins = (by_sizes[tuple(sorted(table.shape))] for table in tables)
    return {paths[0] for paths in twins if len(paths) == 1}


def _classifier(hidden: Mapping[str, Parameter]) -> set[str]:
    """The only dense layer among convolutions, which have several input axes, is a head too."""
    dense = [path for path, param in hidden.items() if len((infer_axes(param) or PLAIN)[0]) == 1]
    is_sole = len(dense) == 1 < len(hidden) and len(hidden[dense[0]].shape) == 2
    return set(dense) if is_sole else set()


def _is_vector(param: Parameter) -> bool:
    core = param.shape[param.depth :]
    own = param.keys[max(len(param.layer) - (1 if param.is_kernel or param.bias else 2), 0) :]
    if len(core) < 2 or param.is_bias or param.is_gain or _has_word(own, _VECTOR):
        return True
    if len(param.shape) == 2 or param.is_kernel or param.bias:
        return False
    # Shaped to broadcast, like a layer scale (width, 1, 1) or learned queries (1, tokens, width).
    return sum(size > 1 for size in core) < 2 or (len(core) == 3 and core[0] == 1)


def _is_table(param: Parameter) -> bool:
    """A list of tables may be most of a model, but has no biases."""
    is_named = param.is_named(_TABLE) and not param.has_key("kernel")
    keys = param.parts if param.bias else param.keys
    return param.is_table or is_named or _has_word(keys, _EMBEDDING)


def _is_head(param: Parameter, root: int) -> bool:
    is_attention_head = re.search(r"att(n|ention)[^/]*/heads/", "/".join(param.keys))
    return (
        (_has_word(param.parts, _HEAD_WORD) and not is_attention_head)
        or _has_word(param.layer[-2:-1], "heads")
        or param.is_named(_HEAD)
        or param.layer[-2:] == ("predictions", "decoder")
        or (param.is_named(_HEAD_OUTSIDE_BLOCKS) and _is_outer_matrix(param, root))
    )


def _is_outer_matrix(param: Parameter, root: int) -> bool:
    """The `root` around the whole model is no block, even if it has a digit, as "t5" does."""
    return len(param.shape) == 2 and not re.search(_BLOCK, "/".join(param.layer[root:-1]))


def _has_word(keys: tuple[str, ...], words: str) -> bool:
    names = "/".join(key for key in keys if not re.fullmatch(_NETWORK, key))
    return bool(re.search(f"(?<![a-z])({words})(?![a-z])", names))


def _in_embedding_layers(flat: FlatTree) -> set[str]:
    """The leaves of layers like Equinox's `Embedding`, which may have no name but an index."""

    def flags(structure: Any, inside: bool) -> list[bool]:
        if (node := structure.node_data()) is None:
            return [inside]
        is_table = node[0].__name__ in ("Embed", "Embedding")
        return [flag for child in structure.children() for flag in flags(child, is_table)]

    return set(itertools.compress(flat.leaves, flags(flat.structure, False)))


def _shapes(flat: FlatTree) -> dict[str, Shape]:
    return {path: tuple(leaf.shape) for path, leaf in flat.leaves.items() if is_float(leaf)}


def _as_axes(pair: Any) -> Axes:
    if isinstance(pair, tuple | list) and len(pair) == 2:
        inputs, outputs = (tuple(jax.tree.leaves(side)) for side in pair)
        if inputs and outputs and all(type(axis) is int for axis in inputs + outputs):
            return inputs, outputs
    raise TypeError(
        f"Each value of `axes` must be (inputs, outputs), such as ((0, 1, 2), 3), not {pair!r}."
    )


def _checked(path: str, shape: Shape, axes: Axes | None) -> Axes:
    """`axes` counted from zero."""
    if axes is None:
        raise ValueError(
            f"Muon and SOAP cannot take {describe(path)} of shape {shape}: it is no matrix, or its "
            f"input and output axes cannot be told. Name them with `axes={{'{path}': (inputs, "
            "outputs)}`, or leave the leaf to AdamW by naming the others with `matrices=`."
        )
    rank, named = len(shape), axes[0] + axes[1]
    if len({axis % rank for axis in named if -rank <= axis < rank}) != len(named):
        raise ValueError(f"The axes {axes} are not distinct axes of {describe(path)}, {shape}.")
    inputs, outputs = (tuple(axis % rank for axis in side) for side in axes)
    return inputs, outputs
