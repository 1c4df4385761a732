import threading

import matplotlib.pyplot as plt
import numpy as np
import pytest

import ulpscope as us
from ulpscope import plots


@pytest.fixture
def panel():
    panel = us.explore("matrix_exp", sides=["torch", "scipy"], draws=10, current=(1e-15, 1e-15))
    panel.wait()
    return panel


def change(panel, control, value):
    """Set a control, and return the panel's message."""
    getattr(panel, control).value = value
    panel.wait()
    return panel._jobs.message.value


def test_every_control_redraws(panel):
    changes = {
        "_shapes": "3x3, (2, 4, 4)",
        "_dtypes": ("float32",),
        "_distribution": "normal",
        "_scale": 0.5,
        "_draws": 11,
        "_expected": "exact",
        "_against": "size",
        "_mapped": "expected",
        "_operator": "matmul",
        "_actual": "numpy",
    }
    for control, value in changes.items():
        before = bytes(panel._figure.value)
        assert change(panel, control, value) == ""
        assert bytes(panel._figure.value) != before, control
    change(panel, "_rate", 0.01)
    assert "for 1% false alarms" in panel._limits.text.value


def test_the_panel_measures_what_sweep_does(panel):
    frame = us.sweep("matrix_exp", ["torch", "scipy"], draws=10).frame
    assert sorted(row["max_ulp"] for row in panel._results["float64"].rows) == sorted(frame["max_ulp"])


def test_moving_the_tolerance(panel):
    limits = panel._limits
    proposed = limits.text.value
    assert "0% of draws fail" in limits.effect.value
    for limit in (limits.rtol, limits.atol):
        limit.slider.value = 1e-300
    assert "100% of draws fail" in limits.effect.value
    assert "rtol=0.0, atol=0.0" in limits.text.value
    limits.rtol.box.value = 0.02
    assert "off by 1%" in limits.effect.value
    assert "set by hand" in limits.text.value
    limits.rtol.box.value = -1
    assert "rtol must be" in limits.effect.value
    limits.reset.click()
    assert limits.text.value == proposed


def test_the_check_on_fresh_draws_reaches_the_export(panel):
    assert "not checked on fresh draws" in panel._limits.text.value
    panel._limits.check.click()
    panel.wait()
    assert "of 2,000 fresh draws failed" in panel._limits.text.value


def test_several_dtypes_export_together(panel):
    change(panel, "_dtypes", ("float64", "float32"))
    panel._limits.format.value = "paddle-dicts"
    exec(panel._limits.text.value, scope := {})
    both = {dtype: scope["RTOL"][dtype] + scope["ATOL"][dtype] for dtype in scope["RTOL"]}
    assert both["float64"] < 1e-9 < both["float32"]
    change(panel, "_dtype", "float32")
    assert panel._limits.rtol.box.value == scope["RTOL"]["float32"]


def test_saving_never_overwrites_unasked(panel, tmp_path):
    limits, path = panel._limits, tmp_path / "t.py"
    path.write_text("mine")
    limits.file.value = str(path)
    limits.save.click()
    assert (path.read_text(), "exists already" in limits.saved.value) == ("mine", True)
    limits.overwrite.value = True
    limits.save.click()
    assert (path.read_text(), limits.overwrite.value) == (limits.text.value, False)


@pytest.mark.parametrize(
    ("control", "value", "message"),
    [
        ("_shapes", "<b>5y5", "Cannot read &#39;&lt;b&gt;5y5"),
        ("_shapes", "3x4", "same length"),
        ("_shapes", "5000x5000", "limit"),
        ("_scale", -1, "scale must be"),
        ("_draws", 0, "Draws must be"),
        ("_dtypes", (), "at least one dtype"),
    ],
)
def test_mistakes_give_a_message_and_no_stale_answer(panel, control, value, message):
    good = getattr(panel, control).value
    assert message in change(panel, control, value)
    assert (panel._body.layout.display, panel._limits.text.value) == ("none", "")
    assert change(panel, control, good) == ""
    assert "assert_allclose" in panel._limits.text.value


@pytest.mark.parametrize(
    ("control", "value", "problem"),
    [
        ("_dtypes", ("float8_e5m2",), "unsupported"),
        ("_scale", 1e5, "NaN or infinity|no finite"),
        ("_shapes", "0x0", "no finite"),
    ],
)
def test_cases_with_no_tolerance_say_why(panel, control, value, problem):
    assert change(panel, control, value) == ""
    assert any(part in panel._problem.value for part in problem.split("|"))
    assert panel._limits.text.value == ""


def test_long_work_shows_progress_and_can_be_cancelled():
    calls, shown = [], threading.Event()

    def counted(x):
        calls.append(1)
        return x.sum()

    panel = us.explore("sum", sides=[counted, "numpy"], draws=50_000)
    panel._jobs.message.observe(lambda change: "of 100,000 draws" in change.new and shown.set(), "value")
    assert shown.wait(60)
    panel._jobs.cancel.click()
    panel.wait()
    assert "Cancelled" in panel._jobs.message.value
    assert 0 < len(calls) < 50_000


def test_a_saved_sweep_is_labelled_and_can_be_rerun():
    panel = us.explore(us.sweep("sum", ["numpy", "torch"], [(9,)], ["float32"], draws=3))
    assert "Recorded" in panel._verdict.value
    panel._again.click()
    panel.wait()
    assert "neither side" in panel._verdict.value
    assert "sum float32 9 " in panel._limits.text.value


def test_titles_state_the_measured_finding():
    def drifting(x):
        return x.sum() * (1 + 1e-15 * x.size)

    drifting.__name__ = "$drift_"
    frame = us.sweep("sum", [drifting, "exact"], [(4,), (400,)], draws=5).frame
    worst = f"{frame['scale_ulp'].max():,.0f}"
    assert f"stays within {worst} ULP" in plots.error_distribution(frame).get_title("left")
    ax = plots.error_against(frame, "size")
    assert "drift_: typical error grows" in ax.get_title("left")
    ax.figure.canvas.draw()
    wrong = np.ones((300, 300))
    wrong[123, 45] = 2
    verdict = us.diagnose(wrong, "exact", (np.ones((300, 300, 1)),), op="sum", axis=-1)
    ax = plots.error_map(verdict, "actual")
    assert "at [123, 45]" in ax.get_title("left").replace("\xa0", " ")
    assert ax.images[0].get_array().max() == 2**52
    plt.close("all")


def test_a_faulty_integer_draw_is_the_one_shown():
    def sometimes(x):
        return x.sum() + (x[0] % 5 == 3)

    panel = us.explore("sum", sides=[sometimes, "exact"], dtypes="int64", scale=1000, shapes=[(4,)], draws=30)
    panel.wait()
    shown = panel._verdict.value
    assert "is at fault" in shown and "neither" not in shown and "sound on" in shown


def test_functions_with_keyword_inputs():
    def shifted(x, bias, gain):
        return gain * x + bias

    rng = np.random.default_rng(0)
    inputs = {"x": rng.random((4, 8), "f4"), "bias": rng.random(8, "f4"), "gain": 2}
    panel = us.explore(lambda x, bias, gain: gain * (x + bias), shifted, inputs, shapes="3x5+5", draws=10)
    panel.wait()
    (result,) = panel._results.values()
    assert result.verdict.cause == "different_formula" and {row["shape"] for row in result.rows} == {"3x5+5"}
