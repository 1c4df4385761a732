"""The panels for a log, two files and a pair, and the progress bar, in a real Chromium."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from helpers.lab import NOTEBOOK
from helpers.shell import failure
from playwright.sync_api import expect

import ulpscope as us
from ulpscope._compare.pair import write_pair
from ulpscope._ui.widgets.sources import MAX_UPLOAD

X = np.random.default_rng(0).standard_normal((8, 6), np.float32)
GOOD = X.sum(0)
BAD = X.astype(np.float16).sum(0).astype(np.float32)


def enter(panel, label, text):
    box = panel.get_by_label(label, exact=True)
    box.fill(text)
    box.press("Enter")


def photograph(panel, name):
    if folder := os.environ.get("ULPSCOPE_SCREENSHOTS"):
        panel.evaluate("element => element.scrollIntoView()")
        panel.page.screenshot(path=Path(folder) / f"{name}.png")


def two_files_reach_a_verdict(lab, panel):
    expect(panel).to_contain_text("For a verdict, name the Operator and give each Input")
    enter(panel, "Operator", "sum")
    enter(panel, "Parameters", "axis=0")
    enter(panel, "Input 1", "x.npy")
    expect(panel).to_contain_text(re.compile(r"actual \(.*\) is at fault"))
    photograph(panel, "two_files")


def a_changed_file_is_read_again(lab, panel):
    np.save(lab.folder / "actual.npy", GOOD)
    expect(panel).to_contain_text(re.compile("neither side is at fault.*close: 6 elements", re.S))


def a_large_upload_is_refused_or_arrives(lab, panel):
    with (path := lab.folder / "huge.npy").open("wb") as file:
        file.truncate(MAX_UPLOAD + 1)
    with lab.page.expect_file_chooser() as choosing:
        panel.get_by_role("button", name="Upload").first.click()
    choosing.value.set_files(path)
    expect(panel).to_contain_text(re.compile("may have 128 MiB.*type its path"))
    expect(panel).not_to_contain_text(re.compile("close|fault"))
    photograph(panel, "refused")
    # More than one message to the kernel may hold.
    np.save(path, np.zeros(11 * 2**17))
    panel.locator(".ulpscope-source:visible input[type=file]").first.set_input_files(path)
    expect(panel).to_contain_text("the shapes differ, (1441792,) against (6,)")
    path.unlink()


def a_long_paste_arrives_and_the_log_is_not_contradicted(lab, panel):
    panel.get_by_role("tab", name="A log").click()
    with pytest.raises(AssertionError) as caught:
        np.testing.assert_allclose(np.arange(1, 5) / 7 + 1e-12, np.arange(1, 5) / 7, rtol=1e-14)
    log = ("." * 999 + "\n") * 600 + f"AssertionError: {caught.value}\n" + failure([1, 2], [1, 3])
    lab.page.evaluate("text => navigator.clipboard.writeText(text)", log)
    (box := panel.get_by_placeholder("Paste a log")).press("ControlOrMeta+v")
    expect(panel).to_contain_text(re.compile("4 of 4 values differ.*digits do not show", re.S))
    expect(box).to_have_value("pasted.txt (uploaded)")
    expect(panel.locator("img:visible")).to_have_count(0)
    panel.get_by_label("Failure").select_option(index=1)
    expect(panel).to_contain_text("by their printed digits, not close: 1 of 2")
    photograph(panel, "log")


def the_advice_to_overwrite_has_its_control(lab, panel):
    (report := lab.folder / "report.html").write_text("")
    panel.get_by_role("button", name="Save report").click()
    expect(panel).to_contain_text("tick Overwrite")
    panel.get_by_label("Overwrite").check()
    panel.get_by_role("button", name="Save report").click()
    expect(panel).to_contain_text("Saved")
    assert "1 of 2 values differ" in report.read_text("utf-8")


def a_pair_is_judged_by_a_function_of_the_notebook(lab, panel):
    enter(panel, "Operator", "column_sums")
    enter(panel, "Input 1", "my_x")
    expect(panel).to_contain_text(re.compile("is at fault.*the function column_sums, on x = my_x", re.S))
    photograph(panel, "pair")
    enter(panel, "Input 1", "absent.npy")
    expect(panel).to_contain_text("No verdict. Cannot read absent.npy")
    expect(panel).not_to_contain_text("at fault")
    # The second box has appeared since the panel was drawn.
    enter(panel, "Input 1", "")
    panel.locator("input[type=file]").nth(1).set_input_files(lab.folder / "x.npy")
    expect(panel).to_contain_text("on x = x.npy (uploaded)")


def progress_leaves_no_widget_in_the_notebook(lab, cell):
    expect(cell).to_have_text(re.compile(r"^\s*exp: 100%[^%]*2/2 \[[^%]*$"))
    saved = json.loads(lab.page.evaluate(f"() => JSON.stringify({NOTEBOOK}.model.toJSON())"))
    assert [list(each["data"]) for each in saved["cells"][-1]["outputs"]] == [["text/plain"], []]


@pytest.mark.browser
def test_from_a_failure_to_a_verdict(lab):
    for name, values in {"x": X, "actual": BAD, "expected": GOOD}.items():
        np.save(lab.folder / name, values)
    write_pair(lab.folder / "sum.pair", us.Pair(BAD, GOOD, 1e-6, 0.0, "test_sum"))
    _, files, pair, bars = lab.run(
        "import numpy as np, ulpscope as us\nmy_x = np.load('x.npy')\ndef column_sums(x): return x.sum(0)",
        "us.investigate('actual.npy', 'expected.npy', rtol=1e-6)",
        "us.explore('sum.pair')",
        "us.sweep('exp', ['numpy'], [(3,)], draws=2, progress=True)\n"
        "from ulpscope._common.progress import bar\nbar(2, 'passing', None, delay=0).close()",
    )
    progress_leaves_no_widget_in_the_notebook(lab, bars)
    two_files_reach_a_verdict(lab, files)
    a_changed_file_is_read_again(lab, files)
    a_large_upload_is_refused_or_arrives(lab, files)
    a_long_paste_arrives_and_the_log_is_not_contradicted(lab, files)
    the_advice_to_overwrite_has_its_control(lab, files)
    a_pair_is_judged_by_a_function_of_the_notebook(lab, pair)
    assert lab.errors() == []
