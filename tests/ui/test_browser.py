"""`ulpscope lab` in a real Chromium: run a notebook, change a widget, export."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import numpy as np
import pytest
from helpers import chromium
from helpers.execution import IN_THE_BROWSER, check
from playwright.sync_api import expect, sync_playwright

IDLE = "() => window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def lab(tmp_path):
    # The user's own kernel of that name has no ulpscope, and must not be taken.
    (kernel := tmp_path / "jupyter/kernels/python3").mkdir(parents=True)
    (kernel / "kernel.json").write_text(json.dumps({"argv": ["false"], "display_name": "Another Python"}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    (settings := tmp_path / "config/lab/user-settings/@jupyterlab/notebook-extension").mkdir(parents=True)
    (settings / "tracker.jupyterlab-settings").write_text('{"windowingMode": "none"}')
    command = [
        *(sys.executable, "-m", "ulpscope", "lab", "lab", "--", "--no-browser", "--expose-app-in-browser"),
        *("--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}", "--LabApp.news_url=None"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    folders = {
        "JUPYTER_CONFIG_DIR": str(tmp_path / "config"),
        "JUPYTER_PATH": str(tmp_path / "jupyter"),
        "JUPYTER_RUNTIME_DIR": str(tmp_path / "runtime"),
    }
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | folders) as server:
        try:
            for _ in range(600):
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0 or server.poll() is not None:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/?token={token}"
        finally:
            server.terminate()


@pytest.fixture
def page():
    path = chromium.find() or pytest.fail(chromium.HELP)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        permissions = ["clipboard-read", "clipboard-write"]
        page = browser.new_context(
            viewport={"width": 1280, "height": 1400}, permissions=permissions
        ).new_page()
        page.set_default_timeout(300_000)
        expect.set_options(timeout=60_000)
        yield page
        browser.close()


@pytest.mark.browser
def test_from_run_all_to_an_exported_file(lab, page, tmp_path):
    page.goto(lab)
    page.wait_for_function(IDLE)
    expect(page.get_by_role("heading", name="Start here")).to_be_visible()
    page.get_by_role("link", name=IN_THE_BROWSER.removesuffix(".ipynb")).click()
    expect(page.get_by_role("heading", name="Why did Paddle's")).to_be_visible()
    page.wait_for_function(IDLE)
    page.evaluate("() => window.jupyterapp.commands.execute('application:toggle-left-area')")
    page.evaluate("() => window.jupyterapp.commands.execute('notebook:run-all-cells').then(() => null)")
    page.wait_for_function(IDLE)
    saved = page.evaluate("() => JSON.stringify(window.jupyterapp.shell.currentWidget.model.toJSON())")
    check(nbformat.reads(saved, as_version=4), IN_THE_BROWSER)
    panel = page.locator(".ulpscope")
    panel.scroll_into_view_if_needed()
    expect(panel).to_contain_text("at fault")
    expect(panel).to_contain_text("0% of draws fail")
    expect(panel).to_contain_text("fitted on")
    if folder := os.environ.get("ULPSCOPE_SCREENSHOTS"):
        page.evaluate("() => document.querySelector('.jp-toastContainer, .Toastify')?.remove()")
        panel.screenshot(path=Path(folder) / "explorer.png")

    # The browser must not take a new proposal, far from the last one, for a move of the sliders.
    proposed = panel.locator("textarea").input_value()
    for dtype in ("float32", "float64"):
        panel.get_by_label("Dtypes").select_option(dtype)
        expect(panel.locator("textarea")).to_have_value(re.compile(dtype))
        page.wait_for_timeout(1500)
        expect(panel).to_contain_text("fitted on")
    assert panel.locator("textarea").input_value() == proposed

    figure, text = panel.locator("img").first, panel.locator("textarea")
    before, shapes = figure.screenshot(), panel.get_by_label("Shapes")
    shapes.fill("4y4")
    shapes.press("Enter")
    expect(panel).to_contain_text("Cannot read '4y4' as a shape")
    shapes.fill("3x3, 2x4x4")
    shapes.press("Enter")
    panel.get_by_label("Expected").select_option("exact")
    page.wait_for_function(
        "() => /against exact.*3x3, 2x4x4/.test(document.querySelector('.ulpscope textarea').value)"
    )
    assert figure.screenshot() != before

    panel.get_by_label("Draws").fill("20000")
    panel.get_by_label("Draws").press("Enter")
    panel.get_by_role("button", name="Cancel").click()
    expect(panel).to_contain_text("Cancelled")
    panel.get_by_label("Draws").fill("15")
    panel.get_by_label("Draws").press("Enter")

    panel.get_by_role("slider").first.press("ArrowRight")
    expect(panel).to_contain_text("set by hand")
    panel.get_by_role("button", name="Use proposed").click()
    expect(panel).to_contain_text("fitted on")
    panel.get_by_role("button", name="Save").click()
    expect(panel).to_contain_text("Saved")
    panel.get_by_role("button", name="Copy").click()
    saved = (tmp_path / "lab/notebooks/tolerance.py").read_text()
    assert saved == text.input_value() == page.evaluate("() => navigator.clipboard.readText()")
    exec(saved, {"actual": np.ones(3), "expected": np.nextafter(np.ones(3), 2)})
    with pytest.raises(AssertionError):
        exec(saved, {"actual": np.ones(3), "expected": np.ones(3) + 1e-12})
    assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0
