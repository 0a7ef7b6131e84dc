"""Reading the state of PyTorch's Adam and AdamW, whose moments are the same as ours."""

import collections
from typing import Any

import jax
import numpy as np

from gradxform.conversion.reading import key_of
from gradxform.trees.masks import near_paths
from gradxform.trees.paths import FlatTree, PyTree, describe

_OUR_NAMES = {"exp_avg": "mu", "exp_avg_sq": "nu", "step": "count"}


def in_our_form(saved: PyTree, flat: FlatTree, step: int | None) -> PyTree:
    """A list of Adam's states, one for each count. Another library's state is left as it is.

    PyTorch's may be a dict for each parameter, or one dict with a tree for each of its names.
    """
    if isinstance(saved, dict) and saved.keys() == {"state", "param_groups"}:
        saved = _by_name(saved["state"], saved["param_groups"])
    values = {key_of(path): x for path, x in jax.tree.leaves_with_path(saved)}
    where = next((key[: key.index("exp_avg_sq")] for key in values if "exp_avg_sq" in key), None)
    if where is None or (*where, "count") in values:  # optax's Prodigy has this name, and a count.
        return saved
    name_is_first = any(key[0] == "exp_avg_sq" for key in values)
    leaves: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for key, value in values.items():
        name, leaf = (key[0], key[1:]) if name_is_first else (key[-1], key[:-1])
        if name not in _OUR_NAMES:
            raise ValueError(
                f"The saved state has PyTorch's `{name}`, but `convert` reads only "
                f"{list(_OUR_NAMES)}, which are what Adam and AdamW keep without `amsgrad`."
            )
        leaves["/".join(leaf).replace(".", "/")][_OUR_NAMES[name]] = _copy(value)

    paths = {path.replace(".", "/"): path for path in flat.leaves}
    shared_count, states = leaves[""].pop("count", step), collections.defaultdict[int, Any](dict)
    for name, slots in leaves.items():
        count = slots.pop("count", shared_count)
        if slots:
            _check_fits(paths.get(name, name), slots, count, flat)
            states[int(count)][paths[name]] = slots
    return [
        {"count": count} | {x: flat.build({p: own[p][x] for p in own}) for x in ("mu", "nu")}
        for count, own in states.items()
    ]


def _by_name(state: dict[int, Any], groups: list[dict[str, Any]]) -> dict[Any, Any]:
    """`state_dict()` numbers the parameters, and has their names if the optimizer was given any."""
    pairs = (zip(x["params"], x.get("param_names", x["params"]), strict=True) for x in groups)
    return {name: state[index] for group in pairs for index, name in group if index in state}


def _copy(value: Any) -> np.ndarray:
    """A copy, since PyTorch updates its tensors in place. NumPy has no bfloat16."""
    if hasattr(value, "detach"):
        value = (value.float() if value.element_size() == 2 else value).cpu().numpy()
    return np.array(value)


def _check_fits(path: str, slots: dict[str, np.ndarray], count: Any, flat: FlatTree) -> None:
    if path not in flat.leaves:
        raise ValueError(
            f"PyTorch's state has moments for '{path}', which `params` lacks. "
            f"{near_paths(path, flat.leaves)} Key the state by the parameters' paths, as in "
            "`{name: optimizer.state[p] for name, p in model.named_parameters()}`."
        )
    if len(slots) < 2 or count is None:
        raise ValueError(
            f"For {describe(path)}, PyTorch's state must have all of {list(_OUR_NAMES)}. A missing "
            "count can be passed as `step=`."
        )
    old, new = slots["mu"].shape, np.shape(flat.leaves[path])
    if old != new and sorted(old) == sorted(new):
        raise ValueError(
            f"PyTorch's moments for {describe(path)} have shape {old}, but the parameter has shape "
            f"{new}. Transpose them as you transposed the weights, square ones too."
        )
