"""A declared precision in the explorer, its pictures and the panels for finished results."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers.explorer import controls, exported, shown, use
from helpers.low_bit import integers, linear, operands, product_of
from matplotlib.figure import Figure

import ulpscope as us
from ulpscope import plots
from ulpscope._ui.widgets import failure
from ulpscope._ui.widgets.explorer.pictures import _overview

QUICK = {"draws": 10, "fresh_draws": 10}
INPUTS = operands(rows=8, terms=32, columns=16)
INT4 = product_of(partial(integers, bits=4, block=32))


def test_the_control_declares_and_clears_a_precision():
    panel = us.explore(INT4, linear, INPUTS, op=linear, precision="int4:32", **QUICK)
    panel.wait()
    assert controls(panel)["precision"].value == "int4:32"
    assert "neither side is at fault: rounding (int4:32)" in shown(panel) and "SQNR" in shown(panel)
    cost, added = (line.get_ydata() for line in _overview().axes[0].lines)
    error = (INT4(*INPUTS) - linear(*INPUTS)).norm() / linear(*INPUTS).norm()
    assert cost[0] == pytest.approx(100 * error.item(), 1e-3)
    assert len(added) >= 10 and max(added) < 1e-3
    assert "tests against the quantised reference" in shown(panel)
    assert "Unknown precision 'int5'" in use(panel, "precision", "int5") and exported(panel) == ""
    assert "Here, enter int4 as Precision." in use(panel, "precision", " ") and "SQNR" not in shown(panel)
    panel.wait()
    assert "ULP" in _overview().axes[0].get_xlabel()
    assert _overview().axes[0].get_yscale() == "linear" and 60 in _overview().axes[0].get_yticks()


def test_a_saved_sweep_keeps_its_precision(tmp_path):
    us.sweep("sum", ["numpy", "exact"], [(4,)], "float32", draws=1, precision="tf32", out=tmp_path / "s")
    panel = us.explore(tmp_path / "s")
    assert controls(panel)["precision"].value == "tf32" and "sum (precision=tf32)" in shown(panel)
    assert us.explore(tmp_path / "s", precision=None)._state.settings.spec.precision is None


def test_a_grid_takes_a_precision_unless_a_function_has_that_keyword():
    def halved(x):
        return x.astype("f2").astype("f4").sum(-1)

    def doubled(x, precision="low"):
        return x * {"low": 3, "high": 2}[precision]

    x = np.random.default_rng(0).standard_normal((32, 4), "f4")
    grids = (
        us.calibrate_grid("sum", sides=[halved, "exact"], inputs=x, axis=-1, precision="float16", **QUICK),
        us.calibrate_grid(doubled, lambda x: x + x, x, precision="high", **QUICK),
    )
    assert [grid.frame["state"].item() for grid in grids] == ["sound", "sound"]


@pytest.mark.parametrize(("spoilt", "title"), [(0.5, "from a sound recipe"), (np.nan, "NaN or inf")])
def test_the_map_shows_what_the_kernel_adds_and_no_limit_in_ulps(spoilt, title):
    inputs = operands()
    result = INT4(*inputs)
    result[3, 5] += spoilt
    verdict = us.diagnose(result, linear, inputs, precision="int4:32")
    ax = plots.error_map(verdict, "actual", Figure().subplots())
    drawn, size = ax.images[0].get_array().filled(np.nan), linear(*inputs).square().mean().sqrt().item()
    assert drawn[3, 5] == pytest.approx(100 * spoilt / size, 1e-3, nan_ok=True)
    assert np.isnan(spoilt) or np.count_nonzero(drawn < 1e-3) == drawn.size - 1
    assert title in ax.get_title("left") and not ax.images[0].colorbar.ax.lines


def test_two_files_are_judged_by_a_precision(tmp_path, monkeypatch):
    monkeypatch.setattr(failure, "section", lambda result: ((), []))
    files = [tmp_path / "actual.pt", tmp_path / "expected.pt"]
    for function, path in zip((INT4, linear), files, strict=True):
        torch.save(function(*INPUTS), path)
    panel = us.investigate(*files, inputs=INPUTS, op=linear, precision="int4:32")
    assert panel.results[1].culprit == "neither" and "the format costs" in panel._view.value
    panel._judging.params.value = ""
    assert panel.results[1].culprit == "actual"
    with pytest.raises(us.UlpscopeError, match="a log is neither"):
        us.investigate("a log", precision="int4")


def test_the_tolerance_of_an_undecided_kernel_is_not_recommended():
    def unknown_recipe(x, w):
        return x @ (w + 0.3 * w * w).T

    grid = us.calibrate_grid(unknown_recipe, linear, INPUTS, op=linear, precision="int4:32", **QUICK)
    assert grid.frame[["state", "standing"]].to_numpy().tolist() == [["undecided", "unconfirmed"]]
    assert "NOT RECOMMENDED: it is undecided whether int4:32 explains the gap" in grid.export()


def test_a_side_that_cannot_be_judged_in_its_precision_has_no_limit_in_ulps():
    x = np.random.default_rng(0).standard_normal((4, 8), "f4") * np.complex64(1 + 1j)
    verdict = us.diagnose(x * np.float32(2.01), lambda x: x + x, (x,), precision="int8")
    assert "cannot be judged in int8" in str(verdict) and "stays within" not in str(verdict)
    assert not plots.error_map(verdict, "actual", Figure().subplots()).images[0].colorbar.ax.lines


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_a_readable_quantiser_is_told_its_precision(convert):
    def kernel(x, w):
        library = torch if torch.is_tensor(w) else np
        scales = library.amax(abs(w), -1)[:, None] / 7
        return x @ (library.round(w / scales) * scales).T

    assert "pass precision='int4'" in us.diagnose(kernel, linear, tuple(map(convert, INPUTS))).advice
