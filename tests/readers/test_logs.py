import gzip
import json
import math
import random
import re
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ulpscope import UlpscopeError
from ulpscope._common.text import Source
from ulpscope._readers.logs import failures, triage

KEYS = ("rtol", "atol", "mismatched", "total", "max_abs", "max_rel", "dtype")
A = np.linspace(1, 2, 12, dtype=np.float32)
B = A + np.float32([0, 1e-3, 2e-3] * 4)
CASE = 'paddle.tanh(Tensor([2, 1],"bfloat16"), )'


def said(check, *arguments, **keywords):
    with pytest.raises(AssertionError) as caught:
        check(*arguments, **keywords)
    return f"AssertionError: {caught.value}\n"


def allclose(actual, expected, **keywords):
    return said(np.testing.assert_allclose, actual, expected, **keywords)


def close(actual, expected, **keywords):
    return said(torch.testing.assert_close, torch.as_tensor(actual), torch.as_tensor(expected), **keywords)


def figures(failure):
    return tuple(getattr(failure, key) for key in KEYS)


def only(log):
    (failure,) = triage(log)
    return failure


def contents(log):
    return [failure.to_dict() | {"line": 0} for failure in triage(log)]


# Wordings of releases and harnesses that are not installed, with figures of our own.
WRITTEN = [
    (
        "Not equal to tolerance rtol=1e-05, atol=0\n\n(mismatch 50.0%)\n"
        " x: array([ 1.,  2.], dtype=float32)\n y: array([ 1.,  3.], dtype=float32)\n",
        "numpy",
        (1e-5, 0, None, None, None, None, "float32"),
    ),
    (
        "Arrays are not almost equal to 6 decimals\n\nMismatch: 25%\nMax absolute difference: 32.\n"
        "Max relative difference: 0.125\n x: array([1., 2.,...\n y: array([1., 2.,...\n",
        "numpy",
        (None, None, None, None, 32, 0.125, None),
    ),
    (
        "Not equal to tolerance rtol=0.01, atol=0\n\nx and y nan location mismatch:\n"
        " x: array([nan], dtype=float16)\n y: array([1.])\n",
        "numpy",
        (0.01, 0, None, None, None, None, "float16"),
    ),
    (
        "AssertionError: False is not true : Tensors failed to compare as equal!With rtol=0.001 and "
        "atol=1e-05, found 3 element(s) (out of 40) whose difference(s) exceeded the margin of error "
        "(including 0 nan comparisons). The greatest difference was 0.5 (2.5 vs. 2.0), which occurred at "
        "index (1, 2).\n",
        "torch",
        (1e-3, 1e-5, 3, 40, 0.5, None, None),
    ),
    (
        "AssertionError: Scalars failed to compare as equal! Comparing 1.5 and 1.0 gives a difference of "
        "0.5, but the allowed difference with rtol=1.3e-06 and atol=1e-05 is only 1.13e-05!\n",
        "torch",
        (1.3e-6, 1e-5, None, None, 0.5, None, None),
    ),
    (
        close(1.0, 2.0, rtol=0.25, atol=0.125)
        + "\nCaused by sample input at index 3: SampleInput(input=Tensor[size=(), dtype=torch.float16])\n",
        "torch",
        (0.25, 0.125, None, None, 1, 0.5, "float16"),
    ),
    (
        "AssertionError: False is not true : Output (Y) has diff at CPUPlace\n"
        "Expect [1. 2.]\nBut Got[ 1. nan] in class TestTanh\n",
        "paddle_optest",
        (None,) * 7,
    ),
    (
        allclose(A[:1], 2 * A[:1], err_msg="Operator (tanh) Output (Out) has diff at Place(cpu) in checker"),
        "paddle_optest",
        (1e-7, 0, 1, 1, 1, 0.5, "float32"),
    ),
    (
        "AssertionError: 0.25 not less than or equal to 0.005 : Operator tanh error, Gradient Check On "
        "Place(cpu) variable X (shape: (10, 10), dtype: <class 'numpy.float32'>) max gradient diff "
        "2.500000e-01 over limit 5.000000e-03, the first error element is 7, expected 0.4, but got 0.3.\n",
        "paddle_optest",
        (0.005, None, None, None, None, 0.25, "float32"),
    ),
    (
        "AssertionError: Gradient Check On CPUPlace Variable W max gradient diff 0.020000 over limit "
        "0.005000, the first error element is 3\n",
        "paddle_optest",
        (0.005, None, None, None, None, 0.02, None),
    ),
    (
        allclose(
            A[:1],
            2 * A[:1],
            err_msg="Operator tanh error, Gradient Check On Place(gpu:0) variable X (shape: (1,), "
            "dtype: uint16) max gradient diff over limit",
        ),
        "paddle_optest",
        (1e-7, 0, 1, 1, 1, 0.5, "bfloat16"),
    ),
    (
        f"[accuracy error] backward  {CASE} \n Not equal to tolerance rtol=0.01, atol=0.02\n"
        + close([[1.0], [2.0]], [[1.0], [4.0]], rtol=0.01, atol=0.02).removeprefix("AssertionError: ")
        + "ACTUAL: (shape=torch.Size([2, 1]), dtype=torch.float32)\ntensor([[1.],\n        [2.]])\n"
        "DESIRED: (shape=torch.Size([2, 1]), dtype=torch.float32)\ntensor([[1.],\n        [4.]])\n",
        "paddleapitest",
        (0.01, 0.02, 1, 2, 2, 0.5, "bfloat16"),
    ),
    (
        f"[paddle_accuracy] forward | tensor 1/2 | {CASE}\n"
        + allclose(np.uint16([16256]), np.uint16([16384])),
        "paddleapitest",
        (1e-7, 0, 1, 1, 128, 2**-7, "bfloat16"),
    ),
]
MESSAGES = [
    *(text for text, _, _ in WRITTEN),
    allclose(A, B),
    allclose(np.ones((40, 40)), np.zeros((40, 40))),
    close(A, B),
    close(A, B, rtol=0, atol=0),
    said(np.testing.assert_array_max_ulp, A, B),
]


@pytest.mark.parametrize(("text", "tool", "expected"), WRITTEN, ids=range(len(WRITTEN)))
def test_wordings_of_other_releases(text, tool, expected):
    failure = only(text)
    assert (failure.tool, figures(failure)) == (tool, expected)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("check", [allclose, close])
def test_figures_match_the_arrays(check, dtype):
    rng = np.random.default_rng(0)
    expected = rng.uniform(1, 9, 7).astype(dtype)
    actual = (expected * (1 + rng.choice([0, 0.05], 7))).astype(dtype)
    error = abs(actual.astype(float) - expected)
    failure = only(check(actual, expected, rtol=0.01, atol=1e-4))
    assert figures(failure)[:4] == (0.01, 1e-4, np.count_nonzero(error), 7)
    assert (failure.max_abs, failure.max_rel) == pytest.approx((max(error), max(error / expected)), rel=2e-3)
    assert failure.dtype == (dtype if check is allclose else None)


SAYINGS = [
    (said(np.testing.assert_array_equal, [1, 2], [1, 5]), "values", "by up to 3 as integers"),
    (said(np.testing.assert_array_almost_equal, A, B), "values", "6 decimals"),
    (said(np.testing.assert_almost_equal, 1.0, 1.25), "values", "1.0 and 1.25"),
    (said(np.testing.assert_array_max_ulp, np.float32(1), np.float32(1 + 2**-20)), "values", "to 8 ULP"),
    (said(np.testing.assert_array_less, B, A), "values", "out of order"),
    (allclose([np.nan, 1], [1, 1]), "nan", "no tolerance covers"),
    (allclose([np.inf, 1], [1, 1]), "inf", "no tolerance covers"),
    (allclose(A, B[:3]), "shape", "(12,), (3,)"),
    (allclose([1.0], [0.0]), "values", "size in ULP is unknown"),
    (
        "Not equal to tolerance rtol=1e-05, atol=0\n\nMismatched elements: 1 / 9 (11.1%)\n"
        "Max absolute difference: 5.\nMax relative difference: 1.2e-07\n",
        "values",
        "failed where the expected value is 0",
    ),
    (allclose([1e-16, 1 + 2**-51], [0.0, 1], rtol=1e-17), "values", "leaves out expected values of 0"),
    (allclose(A, B, rtol=1e-8), "values", "it demands equality\n"),
    (allclose(np.float16([2**-23]), np.float16([2**-24])), "values", "at most 1 ULP"),
    (allclose(np.uint16([3]), np.uint16([4])), "values", "bfloat16 bits"),
    (close(A, B.astype(float)), "dtype", "torch.float32 != torch.float64"),
    (close(A, B[:3]), "shape", "No values were compared"),
    (close([np.nan, 1], [1.0, 1]), "values", "a NaN is involved"),
    (close(A, B), "values", "torch's default for this dtype"),
    (close([1, 2], [1, 3]), "values", "equality"),
]


@pytest.mark.parametrize(("text", "problem", "words"), SAYINGS, ids=[each[2] for each in SAYINGS])
def test_what_a_failure_says(text, problem, words):
    failure = only(text)
    assert failure.problem == problem
    assert words in repr(failure)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_range_of_ulps_holds_the_true_distance(dtype):
    rng = np.random.default_rng(1)
    for value, steps in zip(rng.uniform(0.1, 50, 30).astype(dtype), rng.integers(2, 9, 30), strict=True):
        actual = dtype(value + steps * np.spacing(value))
        distance = (float(actual) - float(value)) / float(np.spacing(value))
        failure = only(close(np.array([actual]), np.array([value]), rtol=0, atol=0))
        low, high = re.search(rf"if {np.dtype(dtype)} +(\S+) to (\S+) ULP", repr(failure)).groups()
        assert float(low) * 0.95 <= distance <= float(high) * 1.05


def test_arrays_are_kept_only_when_whole():
    failure = only(allclose(A, B))
    assert failure.actual.endswith("], dtype=float32)")
    assert list(map(float, failure.expected[7:-17].split(","))) == pytest.approx(B.tolist(), abs=1e-6)
    for size in (200, 2000):  # NumPy cuts the first and elides the second
        failure = only(allclose(np.arange(size) + 0.5, np.arange(size) + 1.0))
        assert (failure.actual, failure.expected, failure.dtype) == (None, None, None)
    assert only(allclose(A, B).replace(",\n", ",\n42\n", 1)).actual is None
    assert only(allclose([np.inf, 1], [-np.inf, 1])).actual in (None, "array([inf,  1.])")


def test_another_order_is_pointed_out():
    assert "another order" in repr(only(allclose(A, A[::-1])))
    assert "another order" not in repr(only(allclose(A, B)))


def test_a_case_is_kept_as_printed():
    failure = only(WRITTEN[-2][0])
    assert (failure.case, failure.backward, failure.compared_dtype) == (CASE, True, "float32")
    assert (failure.actual, failure.expected) == ("tensor([[1.], [2.]])", "tensor([[1.], [4.]])")
    assert "64 to 128 ULP in bfloat16" in repr(failure) and "diagnose_cases" in repr(failure)
    assert only(f"[accuracy error] {CASE[:-3]}\n").case is None


def test_jax():
    import jax
    from jax._src import public_test_util

    with pytest.raises(AssertionError) as caught:
        public_test_util.check_close(A.astype(ml_dtypes.bfloat16), (2 * A).astype(ml_dtypes.bfloat16))
    failure = only(str(caught.getrepr(style="native")))
    assert (failure.tool, failure.mismatched, failure.max_rel, failure.dtype) == ("jax", 12, 0.5, "float32")
    assert "widens bfloat16" in repr(failure)
    failure = only(said(public_test_util.check_grads, jax.lax.stop_gradient, (A,), 1, modes=["rev"]))
    assert (failure.tool, failure.backward, failure.max_rel) == ("jax", True, 1)


SUITE = '''
import numpy as np, pytest

def check():
    """
    >>> check()
    Traceback (most recent call last):
    ...
    AssertionError: Scalars are not close!
    Absolute difference: 9.0 (up to 1e-05 allowed)
    """
    header = "Not equal to tolerance rtol=9, atol=9 " + 300 * "."
    np.testing.assert_allclose(np.float32([1, 2]), np.float32([1, 4]), rtol=0.25)

@pytest.mark.parametrize("name", ["a - b", "c\\nd"])
def test_twice(name):
    check()

def test_other():
    assert 1 == 2

class TestChain:
    def test_wrapped(self):
        try:
            check()
        except AssertionError as error:
            print(error)
            raise RuntimeError(f"forward failed: {error}")

def test_one_line():
    np.testing.assert_array_max_ulp(np.float32(1), np.float32(2))
'''


@pytest.mark.parametrize(
    ("options", "ci"),
    [("-l --color=yes", "1"), ("--tb=native", ""), ("--tb=line --show-capture=no", "1")],
)
def test_pytest_reports_each_failure_once(options, ci, tmp_path, python):
    (tmp_path / "test_it.py").write_text(SUITE)
    variables = {"CI": ci, "COLUMNS": "160", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    found = triage(python("-m", "pytest", *options.split(), **variables).stdout)
    assert list(map(figures, found)) == [(0.25, 0, 1, 2, 2, 0.5, "float32")] * 3 + [(None,) * 7]
    if "line" not in options:
        names = ("test_twice[a - b]", "test_twice[c\\nd]", "test_wrapped", "test_one_line")
        assert all(failure.test.endswith(name) for failure, name in zip(found, names, strict=True))


def test_unittest_names_one_failure_only():
    log = f"FAIL: test_a (m.T.test_a)\n{'-' * 70}\nTraceback (most recent call last):\n" + 2 * close(A, B)
    assert [failure.test for failure in triage(log)] == ["test_a (m.T.test_a)", None]


def test_other_output_is_no_failure():
    log = (
        "Max absolute difference: 0.001\nMismatched elements: 0 / 8 (0%)\n x: array([1.])\n"
        'with self.assertRaisesRegex(AssertionError, "Tensor-likes are not close!"):\n'
        "header = f'Not equal to tolerance rtol={rtol:g}, atol={atol:g}'\n"
    ) + said(np.testing.assert_equal, "a", "b")
    assert len(triage(log)) == 0
    assert repr(triage(log)).startswith("No numerical failure") and "Tensor-likes" in repr(triage(log))


def test_figures_never_leak_between_neighbours():
    for first in MESSAGES:
        for second in MESSAGES:
            assert contents(first + second) == contents(first) + contents(second)


def test_interleaved_ctest_output():
    rng = random.Random(0)
    waiting = {number: text.splitlines() for number, text in enumerate(MESSAGES)}
    log = ""
    while waiting:
        number = rng.choice(list(waiting))
        log += f"{number}: {waiting[number].pop(0)}\n"
        waiting = {number: rest for number, rest in waiting.items() if rest}
    assert sorted(map(str, contents(log))) == sorted(map(str, contents("".join(MESSAGES))))
    assert (lines := [failure.line for failure in triage(log)]) == sorted(lines)


PREFIXES = [
    "2025-03-04T05:06:07.1234567Z ",
    "[2025-03-04T05:06:07.123Z] ",
    "2025-03-04 05:06:07 ",
    "[05:06:07] ",
    "[05:06:07]W:\t [Step 1/2] ",
    "I0304 05:06:07.123456  4242 runner.cc:12] ",
    "373: ",
    "E       ",
    "[gw3] ",
    "[rank0]: ",
    "#12 3.45 ",
    "> ",
    "    ",
]


@settings(max_examples=60)
@given(
    texts=st.lists(st.sampled_from(MESSAGES), min_size=1, max_size=3),
    job=st.sampled_from(["", "test (3.12)\tRun tests\t2025-03-04T05:06:07.1234567Z "]),
    prefixes=st.lists(st.sampled_from(PREFIXES), max_size=3),
    escape=st.sampled_from(["", "\x1b", "^[", "\u241b"]),
    noise=st.sampled_from(["", "collecting ...\n", " 10%|#  | 1/10\r 90%|###| 9/10\r"]),
    end=st.sampled_from(["\n", "\r\n", "\r\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_dressing_changes_nothing(texts, job, prefixes, escape, noise, end, encoding, pack):
    on, off = (f"{escape}[1;31m", f"{escape}[0m") if escape else ("", "")
    lead = job + "".join(prefixes)
    log = "".join(noise + "".join(f"{lead}{on}{row}{off}{end}" for row in t.splitlines()) for t in texts)
    assert contents(Source("log", data=pack(log.encode(encoding)))) == contents("".join(texts))


def test_a_message_flattened_to_one_line():
    for text in MESSAGES:
        assert contents(json.dumps({"message": text})) == contents(text)


def test_spaces_as_a_web_page_leaves_them():
    for text in (allclose(A[:2], B[:2]), close(A, B), WRITTEN[-1][0]):
        assert contents(text.replace(" ", "\xa0")) == contents(text)
        assert figures(only(" ".join(text.split()))) == figures(only(text))


def test_a_long_custom_message_does_not_split_a_failure():
    custom = "Error: see below\n" + 20 * "words\n" + str(np.arange(900) / 7)
    assert contents(allclose(A, B, err_msg=custom)) == contents(allclose(A, B))


def test_a_cut_log_gives_no_wrong_figure(tmp_path):
    path = tmp_path / "cut.log"
    for text in (allclose(A[:2], 1.000001 * B[:2], atol=1.5e-12), close(A, B), WRITTEN[8][0]):
        whole = figures(only(text))
        for end in range(1, len(text)):
            path.write_text(text[:end])
            for failure in triage(path):
                kept = all(x in (None, y) for x, y in zip(figures(failure), whole, strict=True))
                assert kept or failure.cut_short, text[:end]
    assert (
        only("FAILED a.py::t - AssertionError: Not equal to tolerance rtol=0.01, atol=0.0...\n").atol is None
    )
    assert "may be cut short" in repr(only("Scalars are not equal!\nAbsolute difference: 1.5"))


PIECES = [
    *"0.-()[],\n\\'\x1b",
    "inf",
    "nan",
    "1e999",
    "0.0",
    "9" * 400,
    "...",
    "\\n",
    "E   ",
    "12: ",
    "_ a _\n",
]


def test_mutated_logs_give_failures_or_an_error():
    rng = random.Random(0)
    for _ in range(500):
        words = re.split(r"([\d.e-]+|\s)", "".join(rng.sample(MESSAGES, 2)))
        for _ in range(rng.randrange(1, 12)):
            at = rng.randrange(len(words))
            words[at : at + rng.choice([0, 1, 1, 9])] = [rng.choice(rng.choice([PIECES, words]))]
        found = triage("".join(words) + "\n")
        json.dumps(found.to_dict(), allow_nan=False)
        assert "\x1b" not in repr(found) + found._repr_html_()


def test_names_stay_text():
    found = triage("____ test[<script>\x07\x1b]0;x] ____\n" + allclose([1.0], [0.0]))
    assert "<script>" not in found._repr_html_() and repr(found).replace("\n", "").isprintable()
    assert found[0].max_rel == math.inf and found[0].to_dict()["max_rel"] == "inf"


def test_paths_and_standard_input(tmp_path, monkeypatch):
    with pytest.raises(UlpscopeError, match=r"Cannot read mistyped\.log"):
        triage("mistyped.log")
    (path := tmp_path / "log").write_text(30 * close(A, B))
    assert repr(triage(path)).split("\n")[-1].startswith("10 more are in .failures")
    with path.open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert [failure.line for failure in triage("-")] == list(range(1, 150, 5))


def test_an_overlong_line_is_cut_and_counted(monkeypatch):
    monkeypatch.setattr("ulpscope._readers.logs.scan.LONGEST_LINE", 100)
    found = triage("Greatest absolute difference: 1.25".rjust(101) + "\n" + close(A, B))
    assert [failure.total for failure in found] == [12]
    assert found.cut_lines == 1 and "1 line ran past" in repr(found)


def test_memory_does_not_grow_with_the_failures(monkeypatch):
    monkeypatch.setattr("ulpscope._readers.logs.scan._WRITERS", 300)

    def peak(n):
        source = Source("log", data=b"".join(b"%d: Scalars are not close!\n" % i for i in range(n)))
        tracemalloc.start()
        try:
            assert sum(1 for _ in failures(source)) == n
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1000) < 1.2 * peak(500)


def test_a_failure_at_an_expected_zero_is_not_called_rounding():
    text = repr(only(allclose(np.float32([5, 1.0000002]), np.float32([0, 1]))))
    assert "differ by up to 5" in text and "few roundings" not in text
