"""A run of PyTorch's Adam continues with PyTorch's numbers."""

import jax
import numpy as np
import pytest

import gradxform as gx
from tests.conversion.support import GRADS, PARAMS, run
from tests.support import assert_close

pytestmark = pytest.mark.slow

TX, NAMES = gx.adamw(0.01, weight_decay=0.01), ("bias", "kernel")


def adamw(name, steps):
    """One parameter and its state after some steps of AdamW, with PyTorch's defaults."""
    param, m, v = np.float64(PARAMS["dense"][name]), 0, 0
    for t, grad in enumerate(np.float64(GRADS["dense"][name][:steps]), 1):
        m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
        direction = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        param = param * (1 - 0.01 * 0.01) - 0.01 * direction
    return param, {"step": np.float32(steps), "exp_avg": m, "exp_avg_sq": v}


def params_after(steps):
    return {"dense": {name: np.float32(adamw(name, steps)[0]) for name in NAMES}}


STATE = {name: adamw(name, 3)[1] for name in NAMES}
MOMENTS = {x: {"dense": {name: STATE[name][x] for name in NAMES}} for x in STATE["bias"]}
GROUPS = [{"params": [0, 1], "param_names": ["dense.bias", "dense.kernel"], "lr": 0.01}]
FORMS = {
    "nested": {"dense": STATE},
    "dotted": {f"dense.{name}": STATE[name] for name in NAMES},
    "trees": MOMENTS,
    "trees_and_one_step": MOMENTS | {"step": 3},
    "state_dict": {"state": dict(enumerate(STATE.values())), "param_groups": GROUPS},
}


@pytest.mark.parametrize("form", FORMS)
def test_the_run_continues(form):
    state = gx.convert(FORMS[form], TX, params_after(3))
    assert_close(run(TX, range(3, 8), params_after(3), state)[0], params_after(8))


def test_a_real_optimizers_state_continues_and_shares_no_memory():
    torch = pytest.importorskip("torch", reason="needs the `torch` extra")
    tensors = {f"dense.{name}": torch.tensor(np.array(PARAMS["dense"][name])) for name in NAMES}
    optimizer = torch.optim.AdamW(tensors.items(), lr=0.01)

    def advance(steps):
        for index in steps:
            for name, tensor in zip(NAMES, tensors.values(), strict=True):
                tensor.grad = torch.tensor(np.array(GRADS["dense"][name][index]))
            optimizer.step()
        return {"dense": {name: tensors[f"dense.{name}"].numpy().copy() for name in NAMES}}

    params = advance(range(3))
    forms = optimizer.state_dict(), {name: optimizer.state[x] for name, x in tensors.items()}
    states = [gx.convert(saved, TX, params) for saved in forms]
    expected = advance(range(3, 8))
    for state in states:
        assert_close(run(TX, range(3, 8), params, state)[0], expected)


def test_a_parameter_that_started_later_keeps_its_own_count():
    saved = {"dense": STATE | {"bias": adamw("bias", 1)[1]}}
    with pytest.raises(ValueError, match="until=2"):
        gx.convert(saved, TX, PARAMS)
    state = gx.convert(saved, gx.groups({"*/bias": TX, "*": TX}), PARAMS)
    assert (state["*/bias"].count, state["*"].count) == (1, 3)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"dense": jax.tree.map(np.transpose, STATE)}, r"\(32, 16\).*Transpose"),
        (FORMS["state_dict"] | {"param_groups": [{"params": [0, 1]}]}, "named_parameters"),
        (MOMENTS | {"max_exp_avg_sq": MOMENTS["exp_avg_sq"]}, "`amsgrad`"),
        (MOMENTS | {"step": None}, "`step=`"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_fix(saved, message):
    with pytest.raises(ValueError, match=message):
        gx.convert(saved, TX, PARAMS)
