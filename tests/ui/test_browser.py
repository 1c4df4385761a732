"""The explorer in JupyterLab. Each test walks through several steps, as a browser is slow to start."""

import os
import re
from pathlib import Path

import nbformat
import numpy as np
import pytest
from helpers.execution import IN_THE_BROWSER, check
from helpers.lab import NOTEBOOK
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

# The second cell keeps the kernel busy until a file appears, and counts the calls that are made meanwhile.
KERNEL = """
import os, time
import ulpscope as us

calls = []

def kernel(x):
    calls.append(1)
    return x.sum()
"""
BUSY = """
before = len(calls)
print("busy")
while not os.path.exists("go"):
    time.sleep(0.02)
os.remove("go")
print(len(calls) - before, "calls meanwhile")
"""
EXPLORE = 'us.explore("sum", sides=[kernel, "exact"], shapes=[(8,)], draws=10, fresh_draws=100)'
# The kernel never reads the mask, so the two agree only while that is causal.
ATTENTION = """
import torch
import ulpscope as us

def causal(scores, mask):
    return scores.exp().tril()

def masked(scores, mask):
    return scores.exp() * mask

us.sweep("exp", ["numpy"], [(3,)], draws=2, progress=True)
us.explore(causal, masked, (torch.randn(4, 4), torch.ones(4, 4).tril().bool()), draws=10, fresh_draws=20)
"""


class Seen:
    """The parts of an explorer on the page."""

    def __init__(self, lab, area):
        self.lab, self.panel = lab, area.locator(".us-panel")
        self.answer, self.export = self.panel.get_by_role("status"), self.control("Export")

    def control(self, label):
        return self.panel.get_by_label(label, exact=True)

    def button(self, name):
        return self.panel.get_by_role("button", name=name, exact=True)

    def enter(self, label, text):
        self.control(label).fill(text)
        self.control(label).press("Enter")

    def cell(self, name):
        return self.panel.locator(f"button[value='{name}']")

    def settled(self):
        expect(self.lab.page.locator(".us-awaited")).to_have_count(0)
        expect(self.button("Run")).to_be_visible()
        expect(self.panel.locator(".us-late")).to_have_count(0)


def drawing_the_panel_is_no_move_of_the_user(lab):
    _, area, busy = lab.run(KERNEL, f"(panel := {EXPLORE})", BUSY, wait=False)
    seen = Seen(lab, area)
    expect(busy).to_contain_text("busy")
    expect(seen.control("rtol slider")).to_be_visible()
    expect(seen.answer).to_contain_text("neither side is at fault")
    (lab.folder / "go").touch()
    expect(busy).to_contain_text(re.compile(r"\b0 calls meanwhile"))
    expect(seen.answer).to_contain_text("recommended")
    expect(seen.export).to_have_value(re.compile("100 fresh draws"))
    assert "by hand" not in seen.panel.inner_text()
    return seen


def a_change_withdraws_the_export_while_the_kernel_is_busy(lab, seen):
    lab.page.evaluate(
        f"code => {{ {NOTEBOOK}.sessionContext.session.kernel.requestExecute({{code}}) }}",
        BUSY,
    )
    seen.control("Scale").fill("2")
    assert seen.export.input_value() == ""
    seen.control("Scale").fill("1")
    assert "assert_allclose" in seen.export.input_value()
    seen.control("Actual").select_option("numpy")
    assert seen.export.input_value() == ""
    assert seen.button("Copy").is_disabled() and seen.button("Save").is_disabled()
    assert float(seen.panel.locator(".us-results").evaluate("e => getComputedStyle(e).opacity")) < 0.5
    expect(seen.panel.get_by_text("Waiting for the kernel")).to_be_visible()
    (lab.folder / "go").touch()
    expect(seen.export).to_have_value(re.compile(r"numpy \S+ against exact"))


def a_limit_set_by_hand_outlasts_another_dtype(seen):
    seen.control("rtol slider").press("ArrowRight")
    expect(seen.answer).to_contain_text("set by hand")
    seen.enter("rtol", "0.002")
    expect(seen.control("uint16")).to_be_hidden()
    seen.panel.get_by_text("more", exact=True).click()
    seen.control("float32").check()
    expect(seen.control("uint16")).to_be_visible()
    seen.panel.get_by_text("more", exact=True).click()
    expect(seen.cell("float32 8")).to_contain_text("rtol=")
    expect(seen.cell("float64 8")).to_contain_text("rtol=0.002")
    seen.button("Use proposed").click()
    expect(seen.answer).to_contain_text("recommended")


def a_click_opens_a_cell(seen):
    seen.settled()
    before = [image.get_attribute("src") for image in seen.panel.locator("img").all()]
    seen.cell("float32 8").click()
    expect(seen.answer).to_contain_text("float32 8: neither side")
    seen.settled()
    after = [image.get_attribute("src") for image in seen.panel.locator("img").all()]
    assert len({*before, *after}) == 4


def mistakes_and_cancel_leave_nothing_to_copy(seen):
    seen.control("float32").uncheck()
    seen.enter("Shapes of x", "4y4")
    expect(seen.panel).to_contain_text("Cannot read '4y4' as a shape")
    expect(seen.control("Shapes of x")).to_have_value("4y4")
    expect(seen.button("Copy")).to_be_disabled()
    seen.enter("Draws", "90000")
    seen.enter("Shapes of x", "3")
    expect(seen.panel).to_contain_text("of 90,000 draws")
    seen.button("Cancel").click()
    expect(seen.panel).to_contain_text("Cancelled")
    expect(seen.button("Copy")).to_be_disabled()
    seen.enter("Draws", "10")
    expect(seen.answer).to_contain_text("recommended")


def what_is_saved_and_copied_is_what_is_shown(lab, seen):
    (path := lab.folder / "tolerance.py").write_text("mine")
    seen.button("Save").click()
    expect(seen.panel).to_contain_text("tick Overwrite")
    seen.control("Overwrite").check()
    seen.button("Save").click()
    expect(seen.panel).to_contain_text("Saved")
    seen.button("Copy").click()
    assert path.read_text() == seen.export.input_value() == lab.clipboard()
    exec(lab.clipboard(), {"actual": np.float64(1), "expected": np.nextafter(1, 2)})
    with pytest.raises(AssertionError):
        exec(lab.clipboard(), {"actual": np.float64(1), "expected": np.float64(1 + 1e-12)})


def pictures_follow_the_theme(lab, seen):
    for theme, is_inverted in (("Dark", True), ("Light", False)):
        lab.theme(theme)
        applied = seen.panel.locator("img").first.evaluate("e => getComputedStyle(e).filter")
        assert ("invert" in applied) == is_inverted


def test_the_panel_and_its_export_describe_one_measurement(lab):
    seen = drawing_the_panel_is_no_move_of_the_user(lab)
    a_change_withdraws_the_export_while_the_kernel_is_busy(lab, seen)
    a_limit_set_by_hand_outlasts_another_dtype(seen)
    a_click_opens_a_cell(seen)
    mistakes_and_cancel_leave_nothing_to_copy(seen)
    what_is_saved_and_copied_is_what_is_shown(lab, seen)
    pictures_follow_the_theme(lab, seen)
    assert lab.errors() == []


def a_reload_brings_back_the_panel_and_no_dead_widget(lab):
    seen = Seen(lab, *lab.run(ATTENTION))
    assert lab.errors() == []
    lab.reload()
    expect(seen.answer).to_contain_text("float32 4x4: neither side")
    expect(lab.page.locator(".jp-OutputArea")).to_contain_text("exp: 100%")
    expect(lab.page.get_by_text(re.compile("(Error displaying|Loading) widget"))).to_have_count(0)
    return seen


def a_causal_mask_follows_a_new_shape(seen):
    seen.enter("Shapes of scores", "6x6")
    expect(seen.answer).to_contain_text(re.compile("float32 6x6: neither side.*recommended", re.S))


def torch_functions_get_an_export_for_tensors(lab, seen):
    import torch

    seen.button("Copy").click()
    expected = torch.ones(6, 6, requires_grad=True)
    exec(lab.clipboard(), {"actual": expected.clone(), "expected": expected})
    with pytest.raises(AssertionError):
        exec(lab.clipboard(), {"actual": expected * 1.001, "expected": expected})


def test_run_all_in_a_notebook(lab):
    cells = nbformat.read(lab.folder / IN_THE_BROWSER, as_version=4).cells
    lab.run(*(cell.source for cell in cells if cell.cell_type == "code"))
    saved = lab.page.evaluate(f"() => JSON.stringify({NOTEBOOK}.model.toJSON())")
    check(nbformat.reads(saved, as_version=4), IN_THE_BROWSER)
    seen = Seen(lab, lab.page)
    seen.settled()
    expect(seen.answer).to_contain_text("at fault")
    expect(seen.export).to_have_value(re.compile("STOP-GAP"))
    assert seen.export.evaluate("e => e.scrollTop") > 0
    assert "by hand" not in seen.panel.inner_text()
    seen.panel.evaluate("e => e.closest('.jp-Cell').scrollIntoView()")
    for part in (seen.control("Operator"), seen.answer, seen.cell("float64 5x5"), seen.button("Save")):
        expect(part).to_be_in_viewport(ratio=0.99)
    if folder := os.environ.get("ULPSCOPE_SCREENSHOTS"):
        lab.page.set_viewport_size({"width": 1440, "height": 1700})
        seen.panel.screenshot(path=Path(folder) / "explorer.png")
        lab.page.set_viewport_size({"width": 1440, "height": 900})
    # These come here because the notebook has imported torch.
    seen = a_reload_brings_back_the_panel_and_no_dead_widget(lab)
    a_causal_mask_follows_a_new_shape(seen)
    torch_functions_get_an_export_for_tensors(lab, seen)
