"""The explorer's states, without a browser."""

import re
import threading

import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers.explorer import controls, exported, send, shown, use

import ulpscope as us
from ulpscope import plots
from ulpscope._operators.lookup import CATALOGUE

QUICK = {"draws": 10, "fresh_draws": 20}
X = np.random.default_rng(0).standard_normal((4, 8), "f4")


def finished(*given, **options):
    panel = us.explore(*given, **QUICK | options)
    panel.wait()
    return panel


@pytest.fixture
def panel():
    return finished("sum", sides=["numpy", "exact"], shapes=[(3, 3)], current=(1e-17, 0))


def test_each_setting_withdraws_the_old_answer_and_is_measured(panel):
    changes = {
        "shapes of x": ("(4, 4)", "4x4"),
        "dtypes": (["float32"], "float32"),
        "distribution": ("normal", '"normal"'),
        "scale": ("0.5", "0.5"),
        "parameter axis": ("0", '"axis": 0'),
        "false alarms": ("1%", '"false_alarm": 0.01'),
        "portable": (False, '"portable": false'),
        "operator": ("matrix_exp", '"op": "matrix_exp"'),
        "actual": ("scipy", '"actual": "scipy'),
    }
    send(panel, "format", "json")
    for name, (value, recorded) in changes.items():
        before = panel._errors
        send(panel, name, value)
        assert exported(panel) == "" and "side is" not in panel._page and "<img" not in panel._page, name
        panel.wait()
        assert recorded in exported(panel) and panel._errors[0] != before[0], name
        assert f'data-key="{panel._errors[0]}"' in panel._page


def test_a_view_redraws_and_measures_nothing(panel):
    measured = panel._state.measured
    for name, value in (("against", "size"), ("mapped", "expected")):
        before = panel._errors[1]
        send(panel, name, value)
        assert panel._errors[1] != before and panel._state.measured is measured


def test_the_panel_shows_the_table_of_calibrate_grid_and_the_draws_of_sweep():
    options = {"sides": ["scipy", "exact"], "dtypes": ["float64", "float32"], "current": (1e-15, 0)}
    panel, grid = finished("matrix_exp", **options), us.calibrate_grid("matrix_exp", **options, **QUICK)
    assert grid.frame.equals(panel._state.grid.frame) and exported(panel) == grid.export()
    assert "float64 5x5: actual (scipy" in shown(panel) and "stop-gap" in shown(panel)
    assert "float32 2x2: neither side" in use(panel, "cell", "float32 2x2")
    assert "4 of 4 cells, 1 not recommended" in shown(panel)
    frame = us.sweep("matrix_exp", ["scipy", "exact"], [(2, 2)], "float32", draws=10).frame
    assert sorted(row["max_ulp"] for row in panel._state.measurement.rows[:20]) == sorted(frame["max_ulp"])


def test_only_a_checked_tolerance_is_offered():
    panel = us.explore("sum", sides=["numpy", "exact"], shapes=[(9,)], draws=10, fresh_draws=300)
    assert "neither side is at fault" in shown(panel) and "recommended" not in shown(panel)
    assert exported(panel) == ""
    assert "Nothing to export yet" in use(panel, "save")
    panel.wait()
    assert "recommended" in shown(panel) and "300 fresh draws" in exported(panel)


def test_limits_set_by_hand(panel):
    proposed, picture = exported(panel), panel._gaps[1]
    assert re.search(r"\b0% of the first \d+ draws fail", shown(panel))
    send(panel, "atol", "0.5")
    assert "off by 1%" in use(panel, "rtol", "0.02") and panel._gaps[1] != picture
    assert "rtol=0.02, atol=0.5" in exported(panel) and "set by hand" in exported(panel).lower()
    assert "rtol must be" in use(panel, "rtol", "-1") and exported(panel) == ""
    send(panel, "use proposed")
    assert exported(panel) == proposed


def test_adding_a_dtype_keeps_the_other_cells_and_their_limits(panel):
    (before,) = panel._state.measured.values()
    send(panel, "rtol", "0.02")
    send(panel, "dtypes", ["float64", "float32"])
    assert "0.02" in exported(panel) and "float32 3x3: it is not measured" in exported(panel)
    panel.wait()
    assert panel._state.measured[before.cell] is before
    assert [each.standing for each in panel._state.entries] == ["set by hand", "recommended"]
    use(panel, "operator", "mean")
    assert panel._state.by_hand == {}


def test_saving_never_overwrites_unasked(panel, tmp_path):
    (path := tmp_path / "t.py").write_text("mine")
    send(panel, "file", str(path))
    assert "tick Overwrite" in use(panel, "save") and path.read_text() == "mine"
    send(panel, "overwrite", True)
    assert "Saved" in use(panel, "save")
    assert (path.read_text(), panel._state.overwrite) == (exported(panel), False)


def test_mistakes_give_a_message_and_no_stale_answer(panel):
    good = exported(panel)
    for name, value, message in (
        ("shapes of x", "<b>5y5", "Cannot read '<b>5y5"),
        ("shapes of x", "5000x5000", "limit"),
        ("scale", "-1", "scale must be"),
        ("draws", "0", "draws must be"),
        ("dtypes", [], "at least one dtype"),
        ("parameter axis", "import os", "Cannot read 'import os'"),
        ("parameter axis", "7", "cannot take shape"),
    ):
        before = controls(panel)[name].value
        text = use(panel, name, value)
        assert message in text and "neither side" not in text and "<b>5" not in panel._page
        assert exported(panel) == ""
        send(panel, name, before)
        panel.wait()
        assert exported(panel) == good


def test_cells_with_no_tolerance_say_why():
    panel = finished("matrix_exp", sides=["scipy", "exact"], shapes="2x2, 3x4", dtypes="float32")
    assert "float32 3x4" in exported(panel) and "same length" in use(panel, "cell", "float32 3x4")
    send(panel, "cell", "float32 2x2")
    text = use(panel, "scale", "1e5")
    assert ("NaN or infinity" in text or "no finite" in text) and exported(panel) == ""


@pytest.mark.parametrize("shape", [(0, 3), (2, 3)])
def test_exact_and_empty_results_get_no_charts(shape):
    panel = finished("abs", sides=["numpy", "exact"], shapes=[shape])
    assert "recommended test for equality" in shown(panel)
    assert "<img" not in panel._page and 'type="range"' not in panel._page
    exec(exported(panel), {"actual": np.ones(shape), "expected": np.ones(shape)})
    with pytest.raises(AssertionError):
        exec(exported(panel), {"actual": np.ones(shape, "f4"), "expected": np.ones(shape)})


def test_integer_results_export_a_safe_range_and_no_tolerance():
    def mean(x):
        return (x.astype("f4").sum() / np.float32(x.size)).astype(x.dtype)

    panel = finished("mean", sides=[mean, "exact"], shapes="16", dtypes="int32", scale=2.0**26)
    assert "test for equality, with |input| <= 1,048,576" in shown(panel)
    assert "1,048,576" in exported(panel) and "assert_array_equal" in exported(panel)
    assert "atol" not in exported(panel) and panel._state.grid.frame["safe_range"][0] == 2**20


def test_cancel_stops_the_work_and_run_goes_on():
    calls = []

    def counted(x):
        calls.append(1)
        if len(calls) == 500:
            send(panel, "cancel")
        return x.sum()

    panel = us.explore("sum", sides=[counted, "numpy"], shapes=[(4,)], draws=10, fresh_draws=600)
    panel.wait()
    assert "Cancelled" in shown(panel) and len(calls) < 510 and exported(panel) == ""
    first = panel._state.measurement.rows
    send(panel, "run")
    panel.wait()
    assert "recommended" in shown(panel) and panel._state.measurement.rows[0] is first[0]


def test_the_work_keeps_clear_of_the_callers_code_and_random_state():
    drawn, called = [], threading.Event()

    def draw(rng):
        called.set()
        drawn.append(np.random.random(4))
        return (drawn[-1],)

    np.random.seed(1)
    panel = us.explore(np.cumsum, np.cumsum, draw, **QUICK)
    shown(panel)
    called.clear()
    assert not called.wait(0.2)
    first = len(drawn)
    panel.wait()
    assert np.random.random() == np.random.RandomState(1).random()
    assert len(drawn) > first and not {x[0] for x in drawn[:first]} & {x[0] for x in drawn[first:]}


def test_a_saved_sweep_is_labelled_and_can_be_rerun():
    panel = us.explore(us.sweep("sum", ["numpy"], [(9,)], ["float32"], draws=3), **QUICK)
    assert "recorded earlier" in shown(panel) and panel._errors and exported(panel) == ""
    assert "neither side" in use(panel, "run")
    panel.wait()
    assert "float32" in exported(panel)


def test_an_operators_parameters_and_inputs_are_controls():
    panel = us.explore("matmul", sides=["numpy", "exact"], shapes="2x3", **QUICK)
    assert controls(panel)["shapes of y"].value == "3x2"
    assert "2x3+3x5: neither side" in use(panel, "shapes of y", "3x5")
    use(panel, "shapes of x", "2x3, 4x4")
    assert controls(panel)["shapes of y"].value == "3x5, 4x4"
    assert "one for each row" in use(panel, "shapes of y", "1x1, 2x2, 3x3")
    use(panel, "shapes of y", "")
    assert panel._state.settings.shapes == ((2, 3), (4, 4))
    send(panel, "operator", "grid_sample")
    kinds = {name: each.kind for name, each in controls(panel).items() if name.startswith("parameter")}
    assert kinds == {
        "parameter mode": "choice",
        "parameter padding_mode": "choice",
        "parameter align_corners": "flag",
    }
    send(panel, "cancel")


def test_every_operator_has_controls():
    panel = us.explore("sum", sides=["numpy", "exact"], **QUICK)
    for name, op in CATALOGUE.items():
        send(panel, "operator", name)
        expected = {
            *(f"parameter {each}" for each in op.params),
            *(f"shapes of {each}" for each in op.inputs),
        }
        assert expected <= controls(panel).keys() and panel._state.job, name
    send(panel, "cancel")


def test_a_functions_keywords_are_controls():
    def ours(x, eps=1e-2):
        return x / (np.abs(x) + eps)

    def theirs(x, eps=1e-5):
        return x / (eps + np.abs(x))

    panel = us.explore(ours, theirs, (X,), **QUICK)
    assert controls(panel)["parameter eps"].placeholder == "0.01 or 1e-05"
    assert "different formulas" in shown(panel) and "Choose a Definition" in shown(panel)
    assert "actual (ours) is at fault" in use(panel, "definition", "theirs (yours)")
    assert "neither side is at fault" in use(panel, "parameter eps", "1e-3")
    assert panel._state.selected.tolerance.params == {"eps": 1e-3}


def test_functions_with_keyword_inputs():
    def shifted(x, bias, gain):
        return gain * x + bias

    inputs = {"x": X, "bias": X[0].copy(), "gain": 2}
    panel = us.explore(lambda x, bias, gain: gain * (x + bias), shifted, inputs, shapes="3x5+5", **QUICK)
    assert "3x5+5: the sides compute different formulas" in shown(panel)
    assert "neither side is at fault" in use(panel, "parameter gain", "1")


def test_op_says_what_is_meant():
    def doubled(x):
        return 2 * np.exp(x)

    for op in (np.exp, "exp"):
        assert "actual (doubled) is at fault" in shown(us.explore(doubled, np.exp, (X,), op=op, **QUICK))
    assert repr(us.explore(op="exp", sides=[doubled, "exact"], **QUICK)) == "<ulpscope explorer: exp>"
    with pytest.raises(us.UlpscopeError, match="Give one of them"):
        us.explore("sum", op="exp")


def test_a_faulty_integer_draw_is_the_one_shown():
    def sometimes(x):
        return x.sum() + (x[0] % 5 == 3)

    panel = us.explore("sum", sides=[sometimes, "exact"], dtypes="int64", scale=1000, shapes=[(4,)], draws=30)
    text = shown(panel)
    assert "is at fault" in text and "neither" not in text and "sound on" in text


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


def test_legends_keep_off_the_data():
    frame = us.sweep("sum", ["numpy", "exact"], [(4,), (40,)], draws=3).frame
    t = us.calibrate("numpy", "exact", lambda rng: (rng.random(9),), "sum", **QUICK)
    for ax in (plots.error_distribution(frame), plots.error_against(frame, "size"), plots.tolerance_lines(t)):
        ax.figure.canvas.draw()
        legend = ax.get_legend().get_window_extent()
        assert 0 <= legend.y0 < legend.y1 <= ax.xaxis.label.get_window_extent().y0
    plt.close("all")
