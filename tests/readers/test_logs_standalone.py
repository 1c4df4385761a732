"""Messages of dynamo, gradcheck, pytest.approx, Polygraphy, googletest, Liger and TensorFlow."""

import json
import random
import re
import unittest

import numpy as np
import pytest
import torch
from helpers.shell import cli, failure

import ulpscope as us
from ulpscope._readers.logs import triage

# These tools are not installed. The wordings follow their source, with figures of our own.
HISTOGRAM = "[I]     ---- Histogram ----\n" + 30 * "        (0.1, 0.2) |    4 | ###\n"


def polygraphy(name, error, verdict):
    return (
        f"[I] Comparing Output: '{name}' (dtype=float32, shape=(2, 8)) with '{name}' (dtype=float32)\n"
        f"[I]   Tolerance: [abs=0.001, rel=0.01] | Checking elemwise error\n{HISTOGRAM}"
        f"[I]   Minimum Required Tolerance: elemwise error | [abs={error}] OR [rel=0.5] (requirements)\n"
        f"[I]   Absolute Difference | Stats: mean=0.1, min=0 at (0, 1), max={error} at (1, 2)\n{HISTOGRAM}"
        f"[I]   {verdict}\n"
    )


def near(first, second, a, b):
    return (
        f"op_test.cc:9: Failure\nThe difference between {first} and {second} is {abs(a - b)}, which exceeds "
        f"1e-3, where\n{first} evaluates to {a},\n{second} evaluates to {b}, and\n1e-3 evaluates to 0.001.\n"
    )


def liger(n, *pairs):
    rows = (f"Mismatch at index (1,): tensor1[(1,)] = {a}, tensor2[(1,)] = {b}\n" for a, b in pairs)
    return f"AssertionError: Number of mismatched elements: {n}\n{''.join(rows)}"


PASSED = polygraphy("mask", 0.0001, "PASSED | Output: 'mask' | Difference is within tolerance")
FAILED = "FAILED | Output: 'boxes' | Difference exceeds tolerance (rel=0.01, abs=0.001)"
TENSORFLOW = (
    "Mismatched value: a is different from b. \nnot close where = (array([0]),)\nnot close lhs = [1.]\n"
    "not close rhs = [2.]\ndtype = float16, shape = (900,)"
)
WRITTEN = [
    (
        PASSED + polygraphy("boxes", 2, FAILED) + PASSED,
        {"tool": "polygraphy", "output": "boxes", "max_abs": 2, "max_rel": 0.5, "total": 16, "dtype": None},
        "outputs are float32",
    ),
    (f"[E] {FAILED}\n", {"output": "boxes", "rtol": 0.01, "atol": 0.001, "max_abs": None}, "by how much"),
    (
        "[E] FAILED | Output: `y` | Will not compare outputs of different shapes.\n",
        {"output": "y", "problem": "shape"},
        "shapes differ",
    ),
    (near("expected[i]", "out[i]", 4, 5), {"tool": "googletest", "max_abs": 1, "atol": 0.001}, "is 0.25,"),
    (near("out[i]", "4", 5, 4), {"max_abs": 1}, "is 0.25,"),
    (
        liger(2, (1, 1.5), (12, 10)),
        {"tool": "liger", "mismatched": 2, "max_abs": 2, "max_rel": 1 / 3},
        "2 el",
    ),
    (liger(9, (1, 1.5), (12, 10)), {"mismatched": 9, "max_abs": None, "max_rel": None}, "may be worse"),
    (liger(2, (1, 2), ("nan", 10)), {"problem": "nan"}, "no tolerance covers"),
    (
        f"Not equal to tolerance rtol=0.01, atol=0\n{TENSORFLOW}\nMismatched elements: 1 / 900 (0.1%)\n",
        {"tool": "tensorflow", "dtype": "float16", "mismatched": 1, "rtol": 0.01},
        "1 of 900",
    ),
]


def contents(log):
    return [each.to_dict() | {"line": 0} for each in triage(log)]


@pytest.mark.parametrize(("log", "fields", "words"), WRITTEN, ids=range(len(WRITTEN)))
def test_written_messages(log, fields, words):
    (found,) = triage(log)
    assert {name: getattr(found, name) for name in fields} == fields
    assert words in repr(found) and "integers" not in repr(found)
    assert contents(re.sub(r"(?m)^(?=.)", "2025-03-04T05:06:07.1Z 12: ", log)) == contents(log)


def test_figures_never_leak_between_neighbours():
    logs = [log for log, _, _ in WRITTEN] + [failure(np.float32([1, 2]), np.float32([1, 3])) + "\n"]
    for first in logs:
        for second in logs:
            assert contents(first + second) == contents(first) + contents(second)


def test_look_alikes_are_no_failures():
    log = "Image comparison failed\nNumber of mismatched elements: 3 / 900 (allowed: 9)\nObtained: 1.5\n"
    assert len(triage(log + PASSED + "Accuracy failed for key name loss\n")) == 0


def said_by_dynamo(result, reference, exact):
    from torch._dynamo.utils import same

    lines = []
    sides = ({"w.grad": x} for x in (reference, result, exact))
    assert not same(*sides, log_error=lambda text, *values: lines.append(text % values))
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    ("errors", "words"),
    [
        ((0.5, 0.0625), "is 8 times as far from float64"),
        ((0.5, 0), "is at least 99,999 times as far"),
        ((float("nan"), 0.0625), "keeps the sides from being ranked"),
    ],
)
def test_dynamo(errors, words):
    exact = torch.ones(2, 3, dtype=torch.float64)
    log = said_by_dynamo(*((exact + error).half() for error in errors), exact)
    (found,) = triage(log)
    assert (found.tool, found.dtype, found.total, found.output) == ("dynamo", "float16", 6, "w.grad")
    assert found.rmse == pytest.approx(errors, nan_ok=True) and found.backward
    assert words in repr(found) and "never says" not in repr(triage(log))


def test_dynamo_without_float64():
    (found,) = triage(said_by_dynamo(torch.ones(2), torch.zeros(2), torch.ones(2)))
    assert (found.tool, found.rmse, found.rtol, found.atol) == ("dynamo", None, 1e-4, 1e-4)


def said_by_gradcheck(n, dtype=torch.float64, **options):
    x = torch.ones(n, dtype=dtype, requires_grad=True)
    with pytest.raises(RuntimeError) as caught:
        torch.autograd.gradcheck(lambda x: x + 0.25 * x.detach(), x, eps=2**-6, **options)
    return f"GradcheckError: {caught.value}\n"


@pytest.mark.filterwarnings("ignore:Input #0 requires gradient")
@pytest.mark.parametrize(
    ("n", "options", "expected"),
    [
        (3, {}, (9, 0.25, "float64")),
        (3, {"dtype": torch.float32}, (9, 0.25, None)),
        (3, {"fast_mode": True}, (9, 0.25, "float64")),
        (12, {}, (144, 0.25, "float64")),
        (40, {}, (None, None, "float64")),
    ],
)
def test_gradcheck(n, options, expected):
    (found,) = triage(said_by_gradcheck(n, **options))
    assert (found.tool, found.backward, found.total, found.max_abs, found.dtype) == (
        "gradcheck",
        True,
        *expected,
    )
    assert ("unless the inputs are float64" in repr(found)) == ("dtype" in options)


SUITE = """
import numpy as np, pytest
def test_list(): assert [1.0, 2.5, 3.0] == pytest.approx([1.0, 2.0, 3.0], abs=0.125)
def test_array(): assert np.array([4.0, 8.0]) == pytest.approx(np.array([2.0, 7.0]))
def test_scalar(): assert 2.5 == pytest.approx(2.0, rel=0.125)
def test_bare(): assert np.allclose(1, 2)
def test_other(): assert "a" == "b"
"""


@pytest.mark.parametrize(("option", "ci"), [("-q", ""), ("-l", "1"), ("--tb=native", "")])
def test_approx_and_the_failures_that_were_not_recognised(option, ci, tmp_path, python):
    (tmp_path / "test_it.py").write_text(SUITE)
    log = python("-m", "pytest", option, CI=ci, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout
    found = triage(log)
    assert [(each.test, each.tool, each.mismatched, each.total, each.max_abs) for each in found] == [
        ("test_list", "pytest_approx", 1, 3, 0.5),
        ("test_array", "pytest_approx", 2, 2, 2),
        ("test_scalar", "pytest_approx", None, None, 0.5),
    ]
    assert "±0.125" in repr(found[0]) and "±0.25" in repr(found[2]) and "NumPy" not in repr(found)
    assert found.unrecognised == triage(log.rpartition("5 failed")[0]).unrecognised == 2
    (tmp_path / "ci.log").write_text(log, encoding="utf-8")
    assert "reports 2 failed tests with no recognised" in cli("triage", str(tmp_path / "ci.log")).output


MIXED = """
import numpy as np, pytest
@pytest.fixture
def broken(): np.testing.assert_allclose(1.0, 2.0)
def test_error(broken): pass
@pytest.mark.xfail
def test_known(): np.testing.assert_allclose(1.0, 3.0)
def test_complex(): assert 3 + 5j == pytest.approx(1j)
def test_bare(): assert np.allclose(1, 2)
"""


def test_errors_and_expected_failures_hide_no_failed_test(tmp_path, python):
    (tmp_path / "test_it.py").write_text(MIXED)
    found = triage(python("-m", "pytest", "--xfail-tb", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout)
    said = [(each.max_abs, "did not fail the run" in repr(each)) for each in found]
    assert said == [(1, False), (5, False), (2, True)] and found.unrecognised == 1
    assert triage("..E\n2 passed, 1 error in 0.12s\n").unrecognised == 1
    assert triage("lint\n3 errors in 2 files\n").unrecognised == 0


ONES = np.ones(2000)


@pytest.mark.parametrize(
    ("check", "fields", "words"),
    [
        (lambda: unittest.TestCase().assertAlmostEqual(1, 1.5), ("unittest", None, 0.5), "7 decimal places"),
        (lambda: unittest.TestCase().assertAlmostEqual(1, 3, delta=1), ("unittest", None, 2), "atol=1"),
        (lambda: us.assert_close(ONES + 2**-40, ONES), ("ulpscope", 2000, 9.09e-13), "up to 4,096 ULP"),
        (lambda: us.assert_close([1.5], [1.0], max_ulp=2), ("ulpscope", 1, 0.5), "2 ULP"),
        (lambda: us.assert_close([5000], [1]), ("ulpscope", 1, 4999), "4,999"),
        (lambda: us.assert_close([np.nan, 1.5], [1.0, 1.0]), ("ulpscope", 2, 0.5), "NaN"),
    ],
)
def test_unittest_and_our_own_message(check, fields, words):
    with pytest.raises(AssertionError) as caught:
        check()
    (found,) = triage(f"AssertionError: {caught.value}\n")
    assert (found.tool, found.mismatched, found.max_abs) == fields and words in repr(found)


def test_one_test_with_many_failures_hides_no_other():
    log = "[ RUN      ] Op.Near\n" + 3 * near("a", "b", 1, 2) + "[  FAILED  ] Op.Near (1 ms)\n"
    log += "[ RUN      ] Op.Equal\n[  FAILED  ] Op.Equal (1 ms)\n 2 FAILED TESTS\n"
    found = triage(log + "0% tests passed, 1 tests failed out of 1\n")
    assert [each.test for each in found] == ["Op.Near"] * 3 and found.unrecognised == 1
    assert triage("Ran 9 tests in 1s\n\nFAILED (failures=2, errors=1)\n").unrecognised == 3


def test_mutated_messages_never_crash():
    rng, logs = random.Random(0), [log for log, _, _ in WRITTEN] + [said_by_gradcheck(2)]
    logs.append(said_by_dynamo(torch.ones(2), torch.zeros(2), torch.zeros(2).double()))
    for _ in range(300):
        words = re.split(r"([\d.e-]+|\s)", "".join(rng.sample(logs, 2)).replace(HISTOGRAM, ""))
        for _ in range(rng.randrange(1, 8)):
            words[rng.randrange(len(words))] = rng.choice(
                ["inf", "nan", "1e999", "0", "9" * 300, "\n", "", "."]
            )
        found = triage("".join(words) + "\n")
        assert json.dumps(found.to_dict(), allow_nan=False) and repr(found)
