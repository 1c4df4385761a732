"""The panels for a log, two files and a pair, without a browser."""

import base64
import html
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers.shell import failure
from matplotlib.figure import Figure

import ulpscope as us
from ulpscope._ui.widgets import failure as failure_panel
from ulpscope._ui.widgets import pair as pair_panel
from ulpscope._ui.widgets.sources import MAX_UPLOAD

X = np.float32([[0.1, 0.7, 1.3], [2.9, 0.4, 0.2]])
NAN, INF = np.nan, np.inf


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, values in {"x": X, "good": X.sum(0), "bad": X.sum(0) * np.float32(1.01)}.items():
        np.save(name, values)


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing takes most of a panel's time."""
    for module in (failure_panel, pair_panel):
        monkeypatch.setattr(module, "section", lambda result: ((), []))


def shown(widget):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", widget.value)).split())


def send(box, name, size, **more):
    """One message of the upload button."""
    box._pipe.value = json.dumps({"name": name, "size": size, **more})
    assert box._pipe.value == ""


def test_the_panel_follows_a_log():
    panel = us.investigate(failure([1, 2], [1, 3]) + failure(np.arange(2000), np.arange(2000) + 1))
    assert [type(each).__name__ for each in panel.results] == ["Failure", "Comparison"]
    assert panel.results[1].mismatched == 1 and "<img" in panel._view.value
    panel._saving.button.click()
    assert "1 of 2 values differ" in Path("report.html").read_text("utf-8")
    panel._choice.index = 1
    assert "2,000 of 2,000" in shown(panel._view) and "no picture" in shown(panel._view)
    panel._saving.button.click()
    assert "tick Overwrite" in shown(panel._saving.status)
    panel._saving.overwrite.value = True
    panel._saving.button.click()
    assert "2,000 of 2,000" in Path("report.html").read_text("utf-8")
    panel._log.box.value = "all <b>passed</b>"
    assert "No numerical failure" in shown(panel._view)
    panel._log.box.value = "absent.log"
    assert "No such file" in shown(panel._view) and panel._saving.button.disabled


@pytest.mark.parametrize(
    "check",
    [
        lambda: np.testing.assert_allclose(
            X[0].astype(float) / 3 + 1e-12, X[0].astype(float) / 3, rtol=1e-14
        ),
        lambda: np.testing.assert_array_less([1.0, 5.0], [2.0, 3.0]),
    ],
)
def test_printed_arrays_that_do_not_show_the_failure_are_left_out(check):
    with pytest.raises(AssertionError) as caught:
        check()
    panel = us.investigate(f"AssertionError: {caught.value}\n")
    assert len(panel.results) == 1 and "printed digits do not show" in shown(panel._view)


def test_the_panel_follows_two_files_and_uploads(no_pictures):
    np.save("a.npy", np.uint16([16256, 16384]))
    panel = us.investigate("a.npy", "[1.0, 2.5]")
    assert "may be bfloat16" in shown(panel._view)
    panel._dtype.value = "bfloat16"
    assert panel.results[0].max_ulp == 32 and "name the Operator and give each Input" in shown(panel._view)
    panel._atol.value = 0.5
    assert panel.results[0].ok
    box, data = panel._sides[1], Path("a.npy").read_bytes()
    send(box, "b.npy", len(data))
    for start in (0, 100):
        assert not panel.results and "Uploading b.npy" in shown(panel._view)
        send(box, "b.npy", len(data), start=start, data=base64.b64encode(data[start : start + 100]).decode())
    assert panel.results[0].max_ulp == 0 and box.box.value == "b.npy (uploaded)"
    for size, more, message in (
        (MAX_UPLOAD + 1, {}, "129 MiB, and an upload may have 128 MiB"),
        (5, {"error": "NotReadableError"}, "NotReadableError"),
        (5, {"start": 3, "data": "AA=="}, "a part was lost"),
    ):
        send(box, "c.npy", size, **more)
        assert not panel.results and re.search(f"{message}.*type its path", shown(panel._view))
    send(box, "d.npy", 0)
    assert "it is empty" in shown(panel._view)


def test_what_has_changed_is_withdrawn_and_read_again(no_pictures):
    panel = us.investigate("good.npy", "good.npy", inputs="x.npy", op="sum", axis=0)
    assert panel.results[1].culprit == "neither"
    verdict, panel._rtol.value = panel.results[1], 0.5
    assert panel.results[1] is verdict and panel.results[0].rtol == 0.5
    for change, wanted in (
        (lambda: np.save("x.npy", 2 * X), "both sides are at fault"),
        (lambda: np.save("good.npy", 2 * X.sum(0)), "neither side is at fault"),
        (Path("good.npy").unlink, "No such file"),
    ):
        change()
        panel._watch.look()
        assert not panel.results and "has changed" in shown(panel._view)
        panel._watch.look()
        assert wanted in shown(panel._view)


def column_sums(x, factor=1):
    return factor * x.sum(0)


def test_two_files_get_a_verdict_from_the_controls(no_pictures, monkeypatch):
    for name, value in (("column_sums", column_sums), ("my_x", X)):
        monkeypatch.setattr(sys.modules["__main__"], name, value, raising=False)
    Path("mine.py").write_text("def total(x):\n    return x.sum(0)\n")
    panel = us.investigate("bad.npy", "good.npy", rtol=0.1)
    controls = panel._judging
    controls.op.value = "sum"
    assert "For a verdict, give each Input" in shown(panel._view)
    controls.inputs[0].box.value = "x.npy"
    for op, params, source, wanted in (
        (
            "sum",
            "axis=0",
            "x.npy",
            "^actual .* is at fault.* operator sum, with axis=0.* x = x.npy.*not catch",
        ),
        ("column_sums", "", "my_x", "^actual .bad.npy. is at fault.* the function column_sums"),
        ("column_sums", "factor=1.01", "my_x", "^expected .* is at fault"),
        ("mine.py:total", "", "my_x", "^actual .* is at fault"),
        ("matmul", "", "my_x", "No verdict. matmul also takes y. Give it as the next Input"),
        ("summ", "", "my_x", "No verdict. Unknown operator 'summ'"),
        ("sum", "axis=__import__('os')", "my_x", "Cannot read the parameters"),
        ("sum", "0) + f(", "my_x", "Cannot read the parameters"),
        ("sum", "axis=0", "absent.npy", "No verdict. Cannot read absent.npy"),
    ):
        controls.op.value, controls.params.value, controls.inputs[0].box.value = op, params, source
        assert re.search(wanted, shown(panel._view)), shown(panel._view)
        assert len(panel.results) == (2 if "fault" in wanted else 1)


def test_named_inputs_are_matched_by_name(no_pictures):
    np.savez("inputs.npz", y=X[1], x=X[0])
    np.save("difference.npy", X[0] - X[1])
    for op in ("subtract", lambda x, y: x - y):
        for inputs in ("inputs.npz", {"y": X[1], "x": X[0]}, (X[0], X[1])):
            panel = us.investigate("difference.npy", "difference.npy", inputs=inputs, op=op)
            assert panel.results[1].culprit == "neither", shown(panel._view)


def test_a_pair_gets_a_verdict_and_loses_it_with_its_inputs():
    pair = us.Pair(np.load("bad.npy"), np.load("good.npy"), 1e-6, 0.0, "test_sum")
    panel = us.explore(pair, inputs=X, op="sum", axis=0)
    assert panel.verdict.culprit == "actual" and "<img" in panel._errors.value
    panel._rtol.box.value = 0.1
    assert "does not catch the fault" in shown(panel._summary)
    panel._judging.inputs[0].box.value = "absent.npy"
    assert panel.verdict is None and "No such file" in shown(panel._answer)
    assert "fault" not in shown(panel._summary) and not panel._errors.value


@pytest.mark.parametrize("x", [[NAN, 1], [INF, 1], [1e30, 1], [0, 0], []])
def test_odd_inputs_get_a_verdict(x):
    with np.errstate(all="ignore"):
        np.save("y.npy", np.exp(x := np.float32(x)))
    panel = us.investigate("y.npy", "y.npy", inputs=x, op="exp")
    assert panel.results[0].ok and panel.results[1].culprit == "neither", shown(panel._view)


@pytest.mark.parametrize(
    ("actual", "expected", "limits", "by_size", "by_place"),
    [
        ([NAN, NAN], [1.0, 2], {}, "Every element has NaN", "2 unmatched"),
        ([INF, 2], [1.0, 2], {}, "0 of 1 finite values differ; 1 with NaN or inf", "1 unmatched"),
        ([INF, 2], [INF, 2], {}, "1 with NaN or inf", "No finite element differs"),
        ([1.0], [1.0], {}, "0 of 1", "No finite element differs"),
        ([1e308], [-1e308], {"rtol": 0.5}, "1 of 1", "unbounded"),
        ([6.001], [5.0], {"atol": 1}, "1 of 1", "just over its limit"),
        (
            "tensor([0.1235, 0.6789])",
            np.float32([0.12346, 0.67891]),
            {},
            "printed digits",
            "printed digits show no gap",
        ),
    ],
)
def test_captions_agree_with_the_message(actual, expected, limits, by_size, by_place):
    found = us.compare(us.load(actual) if isinstance(actual, str) else actual, expected, **limits)
    for plot, wanted in ((us.plots.gaps, by_size), (us.plots.gap_map, by_place)):
        assert wanted in " ".join(plot(found, Figure().subplots()).get_title("left").split())


def test_a_missing_array_is_not_listed_as_none_failing():
    text = str(us.compare({"a": 1, "b": 2, "c": 3}, {"a": 1, "b": 2}))
    assert text.startswith("not close") and "0 of 2 arrays not close" not in text
