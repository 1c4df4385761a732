"""Every code export is executed, on a sound result and on a wrong one."""

import ast
import csv
import dataclasses
import functools
import importlib
import io
import itertools
import json
import sys

import numpy as np
import pytest
import scipy.linalg
import torch
from helpers.oracle import dtype_of

import ulpscope as us

CODE = ["numpy", "torch", "opinfo", "paddle", "paddle-dicts", "pytest"]
SHIFT = 0.0


def quick(actual, expected, op, dtype, shape=(4, 4)):
    def draw(rng):
        return (rng.random(shape).astype(dtype_of(dtype)),)

    return us.calibrate(actual, expected, draw, op=op, draws=60, fresh_draws=40)


@functools.cache
def tolerance(dtype="float64"):
    return quick("torch", "exact", "softmax", dtype)


def results(dtype):
    x = torch.rand(4, 4, generator=torch.Generator().manual_seed(0)).to(getattr(torch, dtype))
    truth = torch.from_numpy(us.exact("softmax", x).value.astype(float)).to(x.dtype)
    return x.softmax(-1), truth


def check(run, dtype, convert=lambda tensor: tensor):
    good, truth = results(dtype)
    run(convert(good), convert(truth))
    with pytest.raises(AssertionError):
        run(convert(good * (1 + 20 * torch.finfo(good.dtype).eps)), convert(truth))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_assertions(name, dtype):
    def convert(tensor):
        return tensor if name == "torch" else tensor.double().numpy().astype(dtype_of(dtype))

    check(lambda a, e: exec(tolerance(dtype).export(name), {"actual": a, "expected": e}), dtype, convert)


def test_paddle_dicts(monkeypatch):
    here = tolerance()
    there = dataclasses.replace(here, rtol=1e-3, machine={**here.machine, "platform": "aix"})
    text = here.export("paddle-dicts", also=[tolerance("float32"), there])
    for platform, rtol in ((sys.platform, here.rtol), ("aix", 1e-3), ("unmeasured", 1e-3)):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", platform)
            exec(text, scope := {})
        assert scope["RTOL"] == {"float64": rtol, "float32": tolerance("float32").rtol}
        assert scope["ATOL"]["float64"] == here.atol


def test_paddle_dicts_keep_the_tests_other_dtype():
    text = tolerance().export("paddle-dicts")
    exec(text, scope := {"RTOL": {"float32": 1e-6, "float64": 1}, "ATOL": {"float32": 1e-7, "float64": 1}})
    assert scope["RTOL"] == {"float32": 1e-6, "float64": tolerance().rtol}
    assert scope["ATOL"] == {"float32": 1e-7, "float64": tolerance().atol}
    assert "sys.platform" not in text


def run_test_file(text):
    """Run the file's test on each of its cases, then check that it can fail."""
    assert "import ulpscope" not in text
    exec(compile(text.encode(), "test_tolerance.py", "exec"), scope := {})
    (test,) = (value for name, value in scope.items() if name.startswith("test_"))
    calls = [case if isinstance(case, tuple) else (case,) for case in scope["CASES"]]
    for call in calls:
        test(*call)
    scope["run_actual"] = lambda *inputs, sound=scope["run_actual"]: -sound(*inputs)
    with pytest.raises(AssertionError):
        test(*calls[0])


@pytest.mark.parametrize(
    "case",
    [
        ("paddle", "exact", "matrix_exp", "float64"),
        ("paddle", "scipy", "matrix_exp", "float32"),
        ("torch", "exact", "matrix_exp", "complex64"),
        ("torch", "paddle", "sum", "bfloat16"),
        ("torch", "numpy", "softmax", "float16"),
    ],
)
def test_whole_test_of_backends(case, paddle):
    run_test_file(quick(*case).export("pytest"))


def helper(x: np.ndarray, shift=SHIFT):
    return scipy.linalg.expm(x + shift)


def test_whole_test_of_functions():
    one = 1.0
    pairs = [
        (lambda x: helper(x) * one, lambda x: scipy.linalg.expm(x.T).T),
        (us.on("torch", torch.linalg.matrix_exp), scipy.linalg.expm),
    ]
    for actual, expected in pairs:
        run_test_file(quick(actual, expected, "matrix_exp", "float64").export("pytest"))


def test_whole_test_under_pytest(tmp_path):
    import subprocess

    quick("scipy", "exact", "softmax", "float32").export("pytest", tmp_path / "test_it.py")
    run = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "3 passed" in run.stdout


def test_a_function_that_cannot_be_written_out_says_why():
    weights = np.ones(4)
    with pytest.raises(us.UlpscopeError, match="depends on weights"):
        quick(lambda x: (x * weights).sum(), "exact", "sum", "float64").export("pytest")


@pytest.mark.parametrize("name", CODE)
def test_short_comment_lines_say_how_it_was_measured(name):
    lines = list(itertools.takewhile(lambda line: line[:1] == "#", tolerance().export(name).splitlines()))
    parts = (
        "torch",
        "softmax(axis=-1)",
        "float64 4x4",
        "values from",
        "60 draws",
        "40 fresh draws",
        sys.platform,
    )
    assert all(part in "".join(lines) for part in parts)
    assert len(lines) <= (11 if name == "opinfo" else 8) and max(map(len, lines)) <= 110


def test_the_whole_test_guards_the_live_kernel(tmp_path, monkeypatch):
    source = "import functools\n\n\n@functools.singledispatch\ndef total(x):\n    return x.sum(){}\n"
    (tmp_path / "live_kernel.py").write_text(source.format(""))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    text = quick(importlib.import_module("live_kernel").total, lambda x: x.sum(), None, "float64").export(
        "pytest"
    )
    assert "from live_kernel import total" in text and "Copied for lack of a module: <lambda>." in text
    run_test_file(text)
    (tmp_path / "live_kernel.py").write_text(source.format(" * 1.01"))
    del sys.modules["live_kernel"]
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        run_test_file(text)
    # A file that was loaded by its path cannot be imported by the test.
    kernel = sys.modules["live_kernel"].total
    sys.path.remove(str(tmp_path))
    with pytest.raises(us.UlpscopeError, match="Cannot write"):
        quick(kernel, kernel, None, "float64").export("pytest")
    del sys.modules["live_kernel"]


def test_data_formats():
    t = tolerance()
    assert json.loads(t.export("json")) == t.to_dict()
    rows = list(csv.DictReader(io.StringIO(t.export("csv", also=tolerance("float32")))))
    assert [float(row["rtol"]) for row in rows] == [t.rtol, tolerance("float32").rtol]
    assert f"rtol={t.rtol!r}" in t.export("markdown")


def test_names_stay_text():
    t = dataclasses.replace(tolerance(), actual="=x coding: rot13\nraise SystemExit\r<img> [a](b) *")
    for name in CODE:
        tree = ast.parse(t.export(name).encode())
        assert not any(isinstance(node, ast.Raise) for node in ast.walk(tree))
    assert next(csv.DictReader(io.StringIO(t.export("csv"), newline="")))["actual"].startswith("'=")
    assert r"\<img\> \[a\](b) \*" in t.export("markdown")
    assert "<img>" not in t._repr_html_()


def test_files_are_never_overwritten_unasked(tmp_path):
    path = tmp_path / "t.py"
    first = tolerance().export("numpy", path)
    with pytest.raises(us.UlpscopeError, match="exists already"):
        tolerance().export("torch", path)
    assert path.read_text() == first
    assert tolerance().export("torch", path, overwrite=True) == path.read_text()
    with pytest.raises(us.UlpscopeError, match="Did you mean 'paddle-dicts'"):
        tolerance().export("paddle_dicts")


def test_raw_bits_are_compared_as_values():
    def bits(x):
        return np.asarray(x).astype(dtype_of("bfloat16")).view("u2")

    def total(x):
        return x.view("bfloat16").astype("f4").sum(keepdims=True).astype("bfloat16").view("u2")

    t = us.calibrate(
        total, total, lambda rng: bits(rng.random(16)), dtype="bfloat16", draws=20, fresh_draws=0
    )
    exec(t.export("numpy"), {"actual": bits([8.0]), "expected": np.float32([8.0])})
    with pytest.raises(AssertionError):
        exec(t.export("numpy"), {"actual": bits([8.0]), "expected": bits([9.5])})
    run_test_file(t.export("pytest"))


def test_whole_test_gives_a_function_the_tensors_it_was_calibrated_on():
    def draw(rng):
        return torch.from_numpy(rng.random(9)).bfloat16()

    run_test_file(
        us.calibrate(lambda x: torch.sum(x), "exact", draw, "sum", draws=10, fresh_draws=0).export("pytest")
    )


def test_large_integers_are_asserted_equal():
    t = us.calibrate(
        "numpy", "exact", lambda rng: rng.integers(2**57, size=4), "sum", draws=10, fresh_draws=0
    )
    run_test_file(t.export("pytest"))
    for name, array in (("numpy", np.array), ("torch", torch.tensor)):
        with pytest.raises(AssertionError):
            exec(t.export(name), {"actual": array([2**57 + 1]), "expected": array([2**57])})


def test_nan_on_both_sides_passes_as_it_did_when_measured():
    def draw(rng):
        return np.stack([rng.random(3), np.full(3, -np.inf)])

    t = us.calibrate("torch", "exact", draw, "softmax", draws=10, fresh_draws=0)
    result = torch.from_numpy(draw(np.random.default_rng(0))).softmax(-1)
    exec(t.export("torch"), {"actual": result, "expected": result})
    run_test_file(t.export("pytest"))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_torch_assertion_takes_exact_values_as_they_come(dtype):
    def run(actual, expected):
        array = expected.double().numpy().astype(dtype_of(dtype))
        exec(tolerance(dtype).export("torch"), {"actual": actual, "expected": array})

    check(run, dtype)
