"""`ulpscope lab` in a real Chromium, for the browser tests and the benchmark of the explorer."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import time

from playwright.sync_api import expect, sync_playwright

from . import chromium

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
NOTEBOOK = "window.jupyterapp?.shell.currentWidget"
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "docmanager-extension/plugin": {"autosave": False},
    "apputils-extension/notification": {"fetchNews": "false"},
}


@contextlib.contextmanager
def serving(folder):
    """Starts the server on a copy of the notebooks in `folder`/lab, and gives its address."""
    # The user's own kernel of that name has no ulpscope, and must not be taken.
    (kernel := folder / "jupyter/kernels/python3").mkdir(parents=True)
    (kernel / "kernel.json").write_text(json.dumps({"argv": ["false"], "display_name": "Another Python"}))
    for name, values in SETTINGS.items():
        path = folder / f"config/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    command = [
        *(sys.executable, "-m", "ulpscope", "lab", "lab", "--", "--no-browser", "--expose-app-in-browser"),
        *("--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}", "--LabApp.news_url=None"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        "--log-level=WARN",
    ]
    folders = {
        "JUPYTER_CONFIG_DIR": str(folder / "config"),
        "JUPYTER_PATH": str(folder / "jupyter"),
        "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
    }
    with subprocess.Popen(command, cwd=folder, env=os.environ | folders) as server:
        try:
            for _ in range(600):
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0 or server.poll() is not None:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/?token={token}"
        finally:
            server.terminate()


@contextlib.contextmanager
def browsing(address, folder):
    """A 1440x900 window on the notebook that the server opens with."""
    if not (path := chromium.find()):
        raise RuntimeError(chromium.HELP)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        size, permissions = {"width": 1440, "height": 900}, ["clipboard-read", "clipboard-write"]
        page = browser.new_context(viewport=size, permissions=permissions).new_page()
        page.set_default_timeout(120_000)
        expect.set_options(timeout=60_000)
        page.goto(address)
        lab = Lab(page, folder / "lab/notebooks")
        lab.idle()
        expect(page.get_by_role("heading", name="Start here")).to_be_visible()
        yield lab
        browser.close()


class Lab:
    """The open notebook. `folder` is its kernel's working directory."""

    def __init__(self, page, folder):
        self.page, self.folder = page, folder

    def command(self, name, **arguments):
        script = "([name, given]) => window.jupyterapp.commands.execute(name, given).then(() => null)"
        self.page.evaluate(script, [name, arguments])

    def idle(self):
        self.page.wait_for_function(f"() => {NOTEBOOK}?.sessionContext?.session?.kernel?.status === 'idle'")

    def run(self, *sources, wait=True):
        """Replace the notebook's cells with these, and Run All. Gives each cell's output area."""
        cells = [{"cell_type": "code", "source": each, "metadata": {"trusted": True}} for each in sources]
        self.page.evaluate(
            f"""cells => {{
                const shared = {NOTEBOOK}.model.sharedModel, old = shared.cells.length;
                shared.insertCells(0, cells);
                shared.deleteCellRange(cells.length, cells.length + old);
            }}""",
            cells,
        )
        if wait:
            self.command("notebook:run-all-cells")
        else:
            self.page.evaluate("() => { window.jupyterapp.commands.execute('notebook:run-all-cells') }")
        return [self.page.locator(".jp-Cell").nth(i).locator(".jp-OutputArea") for i in range(len(cells))]

    def reload(self):
        """Save and reload the page. The notebook's file is then put back as it was."""
        path = self.folder.parent / self.page.evaluate(f"() => {NOTEBOOK}.context.path")
        original = path.read_bytes()
        self.command("docmanager:save")
        self.page.reload()
        self.idle()
        self.page.wait_for_function(f"() => {NOTEBOOK}.context.isReady")
        path.write_bytes(original)

    def theme(self, name):
        """Switch to "Light" or "Dark"."""
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {name}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def clipboard(self):
        return self.page.evaluate("() => navigator.clipboard.readText()")

    def errors(self):
        """The text of all tracebacks and warnings on the page."""
        return self.page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts()
