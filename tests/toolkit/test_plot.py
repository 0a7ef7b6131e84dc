import numpy as np
import optax
import pytest
from matplotlib.figure import Figure
from matplotlib.quiver import Quiver

import gradxform as gx
from gradxform import plot, study

LABELS = ["_hidden", r"$5 or \nonsense $6"]


def bowl(point):
    return point[0] ** 2 / 20 + point[1] ** 2


def drawn_legend(ax):
    ax.figure.draw_without_rendering()
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_paths_and_arrows_follow_the_closed_form():
    ax = Figure().subplots()
    optimizers = dict(zip(LABELS, [optax.sgd(0.95), optax.sgd(50.0)], strict=True))
    assert plot.optimizer_paths(bowl, optimizers, (-7, 2), ax=ax) is ax
    expected = [-7, 2] * np.array([0.905, -0.9]) ** np.arange(31)[:, None]
    np.testing.assert_allclose(ax.lines[0].get_xydata(), expected, rtol=1e-4)
    assert -10 < ax.get_xlim()[0] < -7, "the diverged path must not set the limits"
    (arrows,) = (each for each in ax.collections if isinstance(each, Quiver))
    downhill = np.arctan2(-2 * arrows.Y, -arrows.X / 10)
    np.testing.assert_allclose(np.arctan2(arrows.V, arrows.U), downhill, atol=1e-5)
    assert drawn_legend(ax) == LABELS


def test_learning_curves_of_two_runs_share_axes():
    train, validation = np.array([3, 2, 1, np.nan]), np.array([4, 3, 5, np.nan])
    ax = Figure().subplots()
    stopped = study.Fit(None, None, study.History(train, validation), 2, 3, False)
    diverged = study.Fit(None, None, study.History(train), 4, 4, True)
    for label, run in zip(LABELS, (stopped, diverged), strict=True):
        plot.learning_curves(run, label=label, ax=ax)
    assert ax.lines[1].get_xydata().tolist() == [[1, 4], [2, 3], [3, 5]]
    assert ax.lines[2].get_xydata().tolist() == [[2, 3]]
    assert {"_hidden: stopped (3)", f"{LABELS[1]}: diverged (4)"} < set(drawn_legend(ax))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="xlim"):
        plot.landscape(bowl, (1, 1), (0, 1))
    with pytest.raises(ValueError, match="one point"):
        plot.optimizer_paths(bowl, {"sgd": optax.sgd(1)}, (1, 2, 3))
    with pytest.raises(TypeError, match=r"study\.fit"):
        plot.learning_curves([1.0, 0.5])


def row_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def red_pixels(ax):
    ax.figure.canvas.draw()
    red, green, blue, _ = np.asarray(ax.figure.canvas.buffer_rgba()).T
    return np.sum((red > 200) & (green < 60) & (blue < 60))


def scanned_history(steps, leaves):
    figures = ["grad_rms", "param_rms", "update_ratio"]
    leaves = {path: dict.fromkeys(figures, x) for path, x in leaves.items()}
    return {"step": np.arange(1, steps + 1), "leaves": leaves}


@pytest.mark.parametrize("step", [1001, 5002, 7003])
def test_one_bad_step_shows_in_a_long_run(step):
    values = np.ones(20_000)
    values[step] = np.nan
    assert red_pixels(plot.layer_history(scanned_history(20_000, {"w": values}))) > 100


def test_the_first_step_of_a_zeroed_bias_raises_no_alarm():
    tx, params = gx.monitor(gx.sgd(0.5)), {"bias": np.zeros(2)}
    state = tx.update({"bias": np.ones(2)}, tx.init(params), params)[1]
    assert not red_pixels(plot.layer_history([gx.metrics(state)]))


def test_a_deep_model_has_a_band_for_each_kind_of_leaf_with_its_layers_in_order():
    leaves = {f"blocks/{i}/{name}": np.full(2, i + 1.0) for i in range(20) for name in "qk"}
    ax = plot.layer_history(scanned_history(2, leaves | {"head": np.ones(2)}))
    assert row_labels(ax) == ["blocks/*/k", "blocks/*/q", "head"]
    assert ax.collections[0].get_array()[:, 0].tolist() == [*range(1, 21), *range(1, 21), 1]
    assert ax.get_yticks().tolist() == [0.5, 1.5, 2.5]


def test_layer_history_has_a_row_for_each_layer_and_marks_what_is_not_finite():
    tx = gx.monitor(gx.skip_nonfinite(gx.sgd(0.5)))
    params = {"$a$ \\oops{": np.ones(4), "stack": np.ones((3, 4, 4))}
    state, history = tx.init(params), []
    for size in 1, 2, np.nan:
        grads = params | {"stack": np.reshape([1, size, 0], (3, 1, 1)) * params["stack"]}
        state = tx.update(grads, state, params)[1]
        history.append(gx.metrics(state))
    ax = plot.layer_history(history, "grad_rms")
    ax.figure.canvas.draw()
    values = ax.collections[0].get_array()
    assert values.tolist() == [[1, 1, 1], [1, 1, 1], [1, 2, None], [None] * 3]
    assert [path.get_extents().bounds for path in ax.collections[1].get_paths()] == [(2, 2, 1, 1)]
    assert row_labels(ax) == [next(iter(params)), "stack[0]", "stack[1]", "stack[2]"]
    assert len(plot.layer_history(history, pattern="stack").collections[0].get_array()) == 3
    with pytest.raises(TypeError, match="monitor"):
        plot.layer_history([gx.metrics(gx.sgd(0.1).init(params))])
