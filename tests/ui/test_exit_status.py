"""Success needs something checked, and nothing left unchecked."""

import io
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from ulpscope._common import progress
from ulpscope._ui.cli import main

KERNELS = """
import sys
import numpy as np

def extra_axis(x):
    return np.exp(x)[None]

def refuses(x):
    raise RuntimeError("view size is not supported")

def only_even(x):
    return refuses(x) if x.size % 2 else np.exp(x)

def leaves(x):
    sys.exit(0)
"""
SWEEP = "sweep exp --shapes 3,4 --draws 1 --sides"


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        (f"{SWEEP} numpy", 0, "2 sound"),
        (f"{SWEEP} kernels.py:extra_axis", 1, "shape (1, 3), not (3,)"),
        (f"{SWEEP} kernels.py:refuses", 3, "neither sound nor faulty on 2 of 2 cases"),
        (f"{SWEEP} kernels.py:only_even", 0, "neither sound nor faulty on 1 of 2 cases"),
        (f"{SWEEP} kernels.py:only_even", 0, "unsupported on shape 3"),
        (f"{SWEEP} numpy,torch:cuda:99", 3, "Incomplete: torch:cuda:99"),
        (f"{SWEEP} kernels.py:leaves", 2, "called sys.exit(0)"),
        ("diagnose kernels.py:leaves --op exp", 2, "called sys.exit(0)"),
        ("diagnose script.py:kernel --op exp", 2, "called sys.exit(None)"),
        ("diagnose --cases cases.txt", 3, "2 of 2 cases did not run"),
    ],
)
def test_the_status(tmp_path, monkeypatch, line, status, said):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "script.py").write_text("raise SystemExit")
    (tmp_path / "cases.txt").write_text("paddle.ones(list[2], )\npaddle.abs(\n")
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status and said in result.output, result.output


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs /dev/full")
def test_a_full_standard_output_is_one_line():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "ulpscope", "compare", "[1]", "[1]"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "Error: [Errno 28] No space left on device.\n")


@pytest.mark.parametrize(
    ("is_terminal", "show", "shown"), [(False, None, False), (True, None, True), (False, True, True)]
)
def test_a_bar_stays_out_of_a_log_unless_asked_for(monkeypatch, is_terminal, show, shown):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    log.isatty = lambda: is_terminal
    progress.bar(2, "work", show, delay=0).close()
    assert ("work" in log.getvalue()) == shown
