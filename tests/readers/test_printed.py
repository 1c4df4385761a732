import json
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

import ulpscope as us

pytestmark = pytest.mark.filterwarnings("ignore::ulpscope.UlpscopeWarning")


def with_options(x, **options):
    with np.printoptions(**options):
        return repr(x)


def in_torch(x):
    return repr(torch.tensor(x.astype("f4")).bfloat16() if x.dtype == ml_dtypes.bfloat16 else torch.tensor(x))


def lines(form):
    return lambda x: "".join(form % value + "\n" for value in x.tolist())


PRINTERS = [
    repr,
    str,
    in_torch,
    lambda x: with_options(x, precision=3, suppress=True),
    lambda x: with_options(x, precision=4),
    lambda x: "".join(f"{value!s}\n" for value in x),
    lambda x: json.dumps([round(value, 4) for value in x.tolist()]),
    *map(lines, ("%g", "%.4f", "%f", "%.3e", "%.9g", "%.15g", "%.16g", "%.17g", "%.17f", "%r")),
]


def draws(dtype, count=12):
    rng = np.random.default_rng(1)
    for _ in range(count):
        size = rng.integers(5, 30)
        spread = 10.0 ** (rng.uniform(-1, 1, size) * rng.choice([0, 1, 2]) + rng.uniform(-1, 1))
        yield rng, (rng.standard_normal(size) * spread).astype(dtype)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("printer", PRINTERS)
def test_printing_is_never_counted_as_error(printer, dtype):
    for rng, x in draws(dtype):
        y = (x.astype("f8") * (1 + rng.standard_normal(x.size) * 10 ** rng.uniform(-9, -1))).astype(dtype)
        shown, other = us.load(printer(x)), us.load(in_torch(y))
        for pair in ((shown, x), (x, shown), (shown, us.load(in_torch(x)))):
            same = us.compare(*pair)
            assert (same.ok, same.max_ulp, same.max_abs) == (True, 0, 0), printer(x)
        # What is reported is never more than the truth, and what is called close is close.
        gaps = [abs(Fraction(a) - Fraction(b)) for a, b in zip(x.tolist(), y.tolist(), strict=True)]
        limit = float(sorted(gaps)[x.size // 2]) * 1.001
        outside = sum(gap > limit for gap in gaps)
        for side in (y, other):
            seen = us.compare(shown, side, atol=limit)
            assert seen.max_abs <= float(max(gaps)) * (1 + 1e-12), printer(x)
            assert seen.mismatched <= outside <= seen.mismatched + seen.undecided, printer(x)


def test_the_message_says_what_was_lost():
    x = np.array([0.12345678, 0.6789123], np.float32)
    shown = us.load("tensor([0.1235, 0.6789])")
    assert str(us.compare(shown, x, rtol=1e-6)).startswith("undecided: no mismatch shows, but 2 of 2")
    assert "printed with 4 digits" in str(us.compare(shown, x))
    assert str(us.compare(shown, x, atol=1e-3)).startswith("close")
    wrong = us.compare(shown[::-1], x, atol=1e-3)
    assert wrong.mismatched == 2 and "at least 0.555" in str(wrong) and "0.6789 against" in wrong.worst
    with pytest.warns(us.UlpscopeWarning, match="undecided"):
        us.assert_close(shown, x)
    assert us.compare(np.asarray(shown), x).mismatched == 2
    assert type(shown * 2) is np.ndarray


def test_two_texts_of_one_printer_differ_but_not_by_a_known_amount():
    found = us.compare(us.load("tensor([0.1235, 0.5000])"), us.load("tensor([0.1236, 0.5000])"))
    assert (found.mismatched, found.max_ulp, found.undecided) == (1, 1, 1)


@pytest.mark.parametrize(
    "text",
    [
        "1.0,2.5,3.0\n",
        "[0.1, 0.2, 0.3]",
        "[1.0, 2.0, 3.001]",
        "0.1 0.30000000000000004 1e-20\n",
        "0x1.8p0 0x1p-3\n",
    ],
)
def test_text_with_no_sign_of_rounding_hides_no_difference(text):
    x = us.load(text)
    found = us.compare(x, np.nextafter(np.asarray(x), 9))
    assert (found.mismatched, found.max_ulp) == (x.size, 1)


def test_enough_digits_pin_a_narrow_format_down():
    assert type(us.load("array([-12.945, -21.53 ], dtype=float16)")) is np.ndarray
    assert us.compare(us.load("0.1 0.2\n"), np.float32([0.1, 0.2])).ok


def test_complex_parts_are_printed_too():
    z = np.array([1 / 3 + 2j / 7, -5 / 9 - 1j / 11], np.complex64)
    shown = us.load(repr(torch.tensor(z)))
    assert us.compare(shown, z).max_abs == 0 and us.compare(shown, z.conj(), atol=0.1).mismatched == 2


def test_printed_values_get_no_verdict_and_no_distance():
    x = np.float32([0.1, 0.7])
    shown = us.load(repr(torch.tensor(np.exp(x))))
    for call in (
        lambda: us.diagnose(shown, "numpy", (x,), op="exp"),
        lambda: us.diagnose(np.exp(np.exp(x)), "numpy", (shown,), op="exp"),
        lambda: us.ulp_distance(shown, np.exp(x)),
    ):
        with pytest.raises(us.UlpscopeError, match="would count as error"):
            call()
    assert us.diagnose("torch", "numpy", (shown,), op="exp").culprit == "neither"


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0.1\n0.25\n0.5\n1\n", np.float32([0.1000001, 0.25, 0.5000001, 1.0000001])),
        ("0.000023\n0.000073\n", [2.27e-5, 7.28e-5]),
        ("0.12 0.57 0.33\n", [0.1234, 0.5678, 0.3333]),
        ("1.042513e+06\n", [1042513.375]),
        ("123457 0.5\n", [123456.7, 0.5]),
        (
            "0.12,0.12345678\n0.57,0.56789012\n0.33,0.33333333\n",
            np.outer([0.12345678, 0.56789012, 1 / 3], [1, 1]),
        ),
        (repr(z := torch.tensor([1234.5678 + 12345.678j, 2000.25 + 1.5j])), z),
    ],
)
def test_short_and_mixed_formats_are_no_error(text, values):
    found = us.compare(us.load(text), values)
    assert (found.ok, found.max_abs) == (True, 0) and found.undecided
