"""--ulpscope-tighten: one suite, run "elsewhere" for a report, here for the patch, and then patched."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers.plugin import run

from ulpscope import UlpscopeError
from ulpscope._ui.pytest.report import read_report

pytest.importorskip("libcst")

STORED = Path(__file__).parents[1] / "stored/pytest_report_v1.json"
# «old|new» marks each edit that the patch must make.
SUITE = """
import os
import numpy as np, pytest, ulpscope as us
from numpy.testing import assert_allclose, assert_array_almost_equal, assert_almost_equal

ELSEWHERE, TOL = "ELSEWHERE" in os.environ, 1e-3
x = np.sqrt(np.arange(2.0, 7.0))
y = x * (1 + 3e-10)

def helper(): assert_allclose(y, x, rtol=1e-3)
def wrapper(*sides, rtol):
    __tracebackhide__ = True
    assert_allclose(*sides, rtol=rtol)

def test_keyword(): assert_allclose(y, x, rtol = «1e-3|1e-7», atol=0)  # rtol=1e-3
def test_position(): assert_allclose(y, x, («0.001|1e-7»), «1e-3|1e-7»)
def test_lines():
    np.testing \\
      .assert_allclose(
        y, x,  # the sides
        atol=«1e-2|1e-7»,
    )
def test_one_line(): é = "é"; assert_allclose(x + 1e-4, x, rtol=1e-3); assert_allclose(y, x, rtol=«1e-3|1e-7»)
def test_allclose(): assert np.allclose(y, x, rtol=«1e-3|1e-7») and not np.allclose(x + 1, x, rtol=1e-3)
def test_decimal(): assert_array_almost_equal(y, x, decimal=«2|7»)
def test_own(): us.assert_close(y, x, rtol=«1e-3|1e-7»)
def test_equal_sides(): assert_allclose(x, x, rtol=«1e14|1e-10»)
def test_zeros(): assert_allclose(y * 1e-6, x * 1e-6, atol=«1e-5|1e-10»)
def test_noise(): assert_allclose(x * 1e-17, x * 1e-17, atol=«1e-5|1e-10»)
def test_large(): assert_allclose([1e6 / 3, 0], [1e6 / 3, 0], rtol=0, atol=«1|1e-4»)
def test_widened(): assert_allclose(np.float32(x).tolist(), np.float32(x).tolist(), rtol=«1e-2|1e-4»)
def test_inner():
    def check(a): assert_allclose(a, x, rtol=«1e-3|1e-7»)
    check(x), check(y)
@pytest.mark.parametrize("error", [0, 3e-8])
def test_cases(error): assert_allclose(x * (1 + error), x, rtol=«1e-2|1e-5»)
@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_dtypes(dtype): assert_allclose(y.astype(dtype), x.astype(dtype), rtol=«1e-2|1e-4»)
def test_pooled(): assert_allclose(x * (1 + 3e-8) if ELSEWHERE else x, x, rtol=«1e-3|1e-5»)
@pytest.mark.parametrize("n", [0, pytest.param(1, marks=pytest.mark.skipif(not ELSEWHERE, reason="no GPU"))])
def test_ran_elsewhere(n): assert_allclose(x * (1 + n * 3e-7), x, rtol=«1e-2|1e-4»)

@pytest.mark.parametrize("dtype", ["f8", "f2"])
def test_half(dtype): assert_allclose(y.astype(dtype), x.astype(dtype), rtol=1e-2)
def test_default(): assert_allclose(x, x, rtol=1e-7)
def test_variable(): assert_allclose(y, x, rtol=TOL); assert_allclose(y, x, rtol=2 * 1e-3)
def test_stars(): assert_allclose(*(y,), x, 1e-3, **{"atol": 1e-3})
def test_helper(): helper()
def test_wrapper(): wrapper(y, x, rtol=1e-3)
def test_scalars_are_unseen():
    for a, b in ((y, x), (1.001, 1.0)): assert_almost_equal(a, b, decimal=2)
def test_unmeasured():
    for n in (1, 2**22 + 1): assert_allclose(np.ones(n, "i1") * (1 if n > 1 else x), 1 if n > 1 else x, 1e-3)
@pytest.mark.parametrize("n", [0, 1])
def test_skipped(n):
    if n: pytest.skip()
    assert_allclose(y, x, rtol=1e-3)
@pytest.mark.parametrize("n", ["kept", "deselected"])
def test_selected(n): assert_allclose(y, x, rtol=1e-3)
@pytest.mark.parametrize("n", [0, pytest.param(1, marks=pytest.mark.xfail)])
def test_xfail(n):
    assert not n
    assert_allclose(y, x, rtol=1e-3)
def test_caught():
    for a in (np.float32(x) + 1, y):
        try: assert_allclose(a, x, rtol=1e-3)
        except AssertionError: pass
def test_fails_elsewhere(): assert_allclose(x + ELSEWHERE, x, rtol=1e-3)
class TestCpu:
    def test_shared(self): assert_allclose(y, x, rtol=1e-3)
@pytest.mark.skip
class TestGpu(TestCpu): pass
def test_called(error=0): assert_allclose(x + error, x, rtol=1e-3)
@pytest.mark.skip
def test_caller(): test_called(1e-4)
class TestBase:
    def test_super(self): assert_allclose(y, x, rtol=1e-3)
@pytest.mark.skip
class TestDerived(TestBase):
    def test_super(self): super().test_super()
def test_round(): assert_allclose([1.5], [1.5], rtol=1e-2)
"""
SMALL = (
    "import numpy as np\n\n\ndef test_loose():\n    np.testing.assert_allclose(1 / 3, 1 / 3, rtol=«0.1|{}»)"
)
FILES = {
    "test_it.py": (SUITE, "utf-8"),
    # The stored report has float32 gaps on this file's last line, which has no line end.
    "test_sample.py": (SMALL.format("1e-4"), "utf-8"),
    "a folder/test_windows.py": ((SMALL.format("1e-10") + "\n").replace("\n", "\r\n"), "utf-8-sig"),
    "test_latin.py": ("# coding: latin-1\n" + SMALL.format("1e-10").replace("np.t", "'é'; np.t"), "latin-1"),
}
OPTIONS = ("-k", "not deselected")


def contents(side):
    return {name: re.sub(r"«(.*?)\|(.*?)»", side, text).encode(code) for name, (text, code) in FILES.items()}


def read(folder):
    return {name: (folder / name).read_bytes() for name in FILES}


def write(folder):
    (folder / "a folder").mkdir()
    for name, content in contents(r"\1").items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("suite"))
    run(folder, *OPTIONS, "--ulpscope-json=other.json", "test_it.py", ELSEWHERE="1")
    pool = ("--ulpscope-pool=other.json", f"--ulpscope-pool={STORED}")
    done = run(folder, *OPTIONS, "--ulpscope-tighten=t.diff", *pool)
    assert done.returncode == 0, done.stdout + done.stderr
    return SimpleNamespace(folder=folder, said=done.stdout, patch=(folder / "t.diff").read_bytes())


def test_the_printed_command_makes_just_the_marked_edits_and_the_tests_pass(made, tmp_path):
    assert read(made.folder) == contents(r"\1")
    subprocess.run(shlex.split(re.search(r"`(git apply .*)`", made.said)[1]), cwd=write(tmp_path), check=True)
    assert read(tmp_path) == contents(r"\2")
    done = run(tmp_path, *OPTIONS, "--tb=no", ELSEWHERE="1")
    assert re.findall(r"FAILED \S+::(\w+)", done.stdout) == ["test_fails_elsewhere"]


@pytest.mark.skipif(not shutil.which("patch"), reason="needs patch")
def test_patch_applies_it_too(made, tmp_path):
    subprocess.run(["patch", "-p1"], input=made.patch, cwd=write(tmp_path), check=True)
    assert read(tmp_path) == contents(r"\2")


@pytest.mark.parametrize(
    ("source", "note"),
    [
        ("test_keyword", "rtol 1e-3 -> 1e-7; 2 comparisons in 2 runs, gaps up to 7.3e-10"),
        ("test_noise", "which zeros still satisfy"),
        ("test_half", "left: no room"),
        ("test_variable", "left: its tolerance is not a number"),
        ("def helper", "left: in a helper"),
        ("test_wrapper", "left: the checker is called through a wrapper"),
        ("test_selected", "left: some of its tests were skipped or not run"),
        ("test_shared", "left: some of its tests were skipped or not run"),
        ("test_called", "left: some of its tests were skipped or not run"),
        ("test_super", "left: some of its tests were skipped or not run"),
        ("test_round", "left: no room to tighten it tenfold; its values may have been computed in fewer"),
        ("test_fails_elsewhere", "left: it or its test also failed"),
        ("try: assert", "left: it or its test also failed"),
    ],
)
def test_each_call_has_its_evidence_or_reason(made, source, note):
    line = SUITE[: SUITE.index(source)].count("\n") + 1
    assert re.search(rf"# test_it\.py:{line}  .*{re.escape(note)}", made.patch.decode("latin-1"))


def test_the_summary_says_how_thin_the_evidence_is(made):
    assert "tightens 20 of" in made.said and "2 seen in this run alone, 2 in a single comparison" in made.said
    assert "other.json has comparisons for 17 of them" in made.said
    assert "pytest_report_v1.json has comparisons for 1 of them" in made.said


INHERITED = """import numpy as np
class Base:
    def test_it(self): np.testing.assert_allclose(1 / 3, 1 / 3, rtol=0.1)
class TestCpu(Base): pass
class TestOther(Base): pass
"""
OPTIONAL = """import os, pytest
if "ELSEWHERE" not in os.environ: pytest.skip(allow_module_level=True)
import test_cpu
class TestGpu(test_cpu.TestCpu): pass
"""


def test_tests_that_were_not_collected_or_matched_keep_their_tolerance(tmp_path):
    def said(*options, folder=tmp_path):
        return run(folder, "--ulpscope-tighten=t.diff", *options).stdout

    (tests := tmp_path / "tests").mkdir()
    (tests / "test_cpu.py").write_text(INHERITED)
    assert "1 left: some of its tests were skipped" in said("tests/test_cpu.py::TestCpu")
    (tests / "test_gpu.py").write_text(OPTIONAL)
    assert "1 left: some of its tests were skipped" in said()
    run(tmp_path, "--ulpscope-json=gpu.json", ELSEWHERE="1")
    assert "tightens 1 of 1" in said("--ulpscope-pool=gpu.json")
    assert "1 left: ../gpu.json is from another" in said("--ulpscope-pool=../gpu.json", folder=tests)
    (tests / "test_cpu.py").write_text("\n" + INHERITED)
    assert "1 left: gpu.json is from another version" in said("--ulpscope-pool=gpu.json")


def test_a_forgotten_file_name_does_not_overwrite_the_tests(tmp_path):
    done = run(write(tmp_path), "--ulpscope-tighten", "test_it.py")
    assert (
        done.returncode == 4 and "needs a file to write" in done.stderr and read(tmp_path) == contents(r"\1")
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "no whole report"),
        (lambda text: "[]", "no report"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "upgrade"),
        (lambda text: text.replace('"used"', '"use"'), "lacks 'used'"),
        (lambda text: text.replace('"failed": 0', '"failed": -1'), "negative"),
        (lambda text: text.replace('"test_sample.py:5"', "5"), "no whole report"),
    ],
)
def test_bad_reports_are_explained(tmp_path, change, message):
    (tmp_path / "r.json").write_text(change(STORED.read_text()))
    with pytest.raises(UlpscopeError, match=rf"r\.json: .*{message}"):
        read_report(tmp_path / "r.json")


def test_a_report_reads_back_as_written(made):
    path = made.folder / "other.json"
    assert read_report(path).to_dict() == json.loads(path.read_text())
