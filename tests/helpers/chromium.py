"""Finds a Chromium for the browser test. Run as a script, it fetches one or says how to."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HELP = """No Chromium was found, and Playwright could not download one. Do one of these:
  sudo apt-get install chromium             (Debian)
  brew install --cask google-chrome         (macOS)
  make test CHROMIUM=/path/to/chrome
  .venv/bin/python -m pytest -m "not browser"     (all other tests)"""
NAMES = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)


def find():
    for name in (os.environ.get("CHROMIUM", ""), *NAMES):
        if path := shutil.which(name):
            return path
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        path = playwright.chromium.executable_path
    return path if Path(path).exists() else None


if __name__ == "__main__" and not find():
    subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=False)
    sys.exit(0 if find() else HELP)
