import json
import subprocess
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers.oracle import LAYOUTS, SMALL, dtype_of, every_value
from hypothesis import given
from hypothesis import strategies as st

import ulpscope as us

quiet = pytest.mark.filterwarnings("ignore::ulpscope.UlpscopeWarning")
finite = st.floats(allow_nan=False, allow_infinity=False)
limits = st.one_of(st.just(0.0), st.floats(0, 3), st.floats(0, 1e308))


def passes(a, e, rtol, atol):
    return abs(Fraction(a) - Fraction(e)) <= Fraction(atol) + Fraction(rtol) * abs(Fraction(e))


@quiet
@given(finite, limits, limits, st.integers(-2, 2))
def test_the_edge_of_the_tolerance_is_exact(e, rtol, atol, steps):
    a = min(e + atol + rtol * abs(e), 1e308)
    for _ in range(abs(steps)):
        a = float(np.nextafter(a, steps * np.inf))
    if np.isfinite(a):
        assert us.compare(a, e, rtol=rtol, atol=atol).ok == passes(a, e, rtol, atol)


@quiet
@given(st.integers(-(2**63), 2**63 - 1), st.integers(0, 2**64 - 1), limits)
def test_integers_of_mixed_sign_are_exact(a, e, rtol):
    c = us.compare(np.int64(a), np.uint64(e), rtol=rtol)
    assert (c.ok, c.max_abs) == (passes(a, e, rtol, 0), abs(a - e))


@quiet
@pytest.mark.parametrize("name", SMALL)
def test_every_finite_value_against_a_neighbour(name):
    array, values = every_value(name)
    keep = [i for i, v in enumerate(values) if isinstance(v, Fraction)]
    array, values = array[keep], [values[i] for i in keep]
    rtol, atol = 2.0 ** -LAYOUTS[name][1], float(values[1])
    want = sum(not passes(a, e, rtol, atol) for a, e in zip(values, values[2:], strict=False))
    assert us.compare(array[:-2], array[2:], rtol=rtol, atol=atol).mismatched == want > 0


@given(finite, finite)
def test_needed_is_just_enough(a, e):
    needed = us.compare(a, e).needed
    if 1e-300 < needed < np.inf:
        assert passes(a, e, needed, needed)
        assert not passes(a, e, needed * 0.999, needed * 0.999)


def test_int64_past_the_float64_integers():
    c = us.compare(np.array([2**53 + 1]), np.array([2**53]))
    assert (c.ok, c.max_abs, c.max_ulp) == (False, 1, 1)
    assert not us.compare(np.array([2**53 + 1]), np.array([2.0**53])).ok
    assert us.compare(torch.tensor([2**63 - 1]), torch.tensor([-(2**63)])).max_abs == 2**64 - 1


def test_bfloat16_held_as_uint16():
    a, e = (np.array([v], ml_dtypes.bfloat16).view(np.uint16) for v in (-1, -12))
    c = us.compare(a, e, rtol=1e-2, dtype="bfloat16")
    assert (c.ok, c.max_abs) == (False, 11)
    with pytest.warns(us.UlpscopeWarning, match="dtype='bfloat16'"):
        us.compare(a, e, rtol=1e-2)


@pytest.mark.parametrize("limit", [{"max_ulp": 2**70}, {"rtol": 1e300, "atol": 1e300}])
@quiet
def test_infinity_never_passes_for_the_largest_finite(limit):
    c = us.compare(np.float32(np.inf), np.finfo(np.float32).max, **limit)
    assert (c.ok, c.nonfinite_mismatches) == (False, 1)


def test_a_tolerance_that_passes_zeros_warns():
    softmax = torch.full((131_072,), 1 / 131_072)
    with pytest.warns(us.UlpscopeWarning, match="all zeros"):
        us.assert_close(softmax, softmax, rtol=1.3e-6, atol=1e-5)
    assert us.compare(softmax, softmax, rtol=1.3e-6, atol=1e-9).notes == ()


def test_the_tolerance_is_not_rounded_to_the_format():
    a, e = torch.tensor([1 + 2**-7]).bfloat16(), torch.ones(1).bfloat16()
    assert us.compare(a, e, atol=2**-7).ok
    assert not us.compare(a, e, atol=2**-7 * 0.9999).ok


def test_nan_hides_nothing():
    c = us.compare([np.nan, 100.0, 1.0, np.inf], [1.0, 1.0, 1.0, -np.inf], rtol=1e-3)
    assert (c.mismatched, c.nonfinite_mismatches, c.max_abs, c.max_rel) == (3, 2, 99, 99)
    assert c.worst == "100.0 against 1.0 at [1]"


def test_a_finite_part_counts_beside_an_infinite_one():
    assert us.compare(complex(np.inf, 1), complex(np.inf, 1)).ok
    assert us.compare(complex(np.inf, 1), complex(np.inf, 2), rtol=1e-3).mismatched == 1


def test_differences_past_the_largest_float():
    c = us.compare(1.7e308, -1.7e308, rtol=0.5)
    assert (c.ok, c.max_rel, c.nonfinite_mismatches) == (False, 2, 0)


@pytest.mark.parametrize(
    ("a", "e"), [(np.ones((3, 1)), np.ones(3)), (np.zeros(3), 0.0), (np.ones((0, 3)), np.ones(0))]
)
def test_shapes_are_never_broadcast(a, e):
    assert not us.compare(a, e).ok
    with pytest.raises(AssertionError, match="shapes differ"):
        us.assert_close(a, e)


@pytest.mark.parametrize("name", ["float64", "float32", "bfloat16"])
def test_flush_to_zero_does_not_blind_the_checker(name, flush_to_zero):
    dtype = dtype_of(name)
    a, e = (np.array([n], f"u{dtype.itemsize}").view(dtype) for n in (5, 0))
    flush_to_zero()
    c = us.compare(a, e, rtol=1e-3)
    assert (c.ok, c.max_ulp) == (False, 5)
    assert us.exact("sum", np.concatenate([a, a])).value.tobytes() == (10).to_bytes(
        dtype.itemsize, sys.byteorder
    )
    assert (torch.tensor([1e-38]) / 100).item() == 0, "the user's mode is put back"


@quiet
@pytest.mark.parametrize(
    ("a", "e", "note"),
    [
        (np.full(3, np.nan), np.full(3, np.nan), "3 of 3 are NaN"),
        (np.ma.masked_all(3), np.ma.masked_all(3), "3 of 3 are masked"),
        (np.ones(3, np.float16), np.ones(3), "actual is float16 but expected is float64"),
        (1e8 + 1j, 1e8 - 1j, "imaginary parts"),
        (np.ones((0, 2)), np.ones((0, 2)), "empty"),
        ({}, {}, "nothing to compare"),
    ],
)
def test_hollow_passes_get_a_note(a, e, note):
    c = us.compare(a, e, rtol=1e-7)
    assert c.ok
    assert note in str(c)


def test_equal_nan_can_be_refused():
    assert us.compare([np.nan], [np.nan], equal_nan=False).nonfinite_mismatches == 1


def test_nested_outputs():
    a = {"out": (np.ones(2), [np.zeros(1), np.array([1.0, 5.0])]), "n": 3, "none": None}
    e = {"none": None, "n": 3, "out": (np.ones(2), [np.zeros(1), np.array([1.0, 2.0])])}
    c = us.compare(a, e)
    assert (c.total, c.mismatched, c.worst) == (6, 1, "5.0 against 2.0 at ['out'][1][1][1]")
    assert "only expected has 'b'" in str(us.compare({"a": 1}, {"a": 1, "b": 2}))
    assert "2 outputs but expected has 1" in str(us.compare((np.ones(1), np.ones(1)), (np.ones(1),)))


@pytest.mark.parametrize("name", [*LAYOUTS, "complex64", "complex128", "int8", "uint8", "int64", "bool"])
def test_tensors_keep_their_dtype_and_values(name, paddle):
    x = np.array([[0, 1, 2], [3, 4, 6]]).astype(dtype_of(name))
    ours = torch.tensor([[0.0, 1, 2], [3, 4, 6]], requires_grad=True).to(getattr(torch, name))
    theirs = paddle.to_tensor([[0.0, 1, 2], [3, 4, 6]], stop_gradient=False).astype(name)
    for tensor, want in ((ours, x), (ours.T, x.T), (ours[1, 1], x[1, 1]), (theirs, x), (theirs.T, x.T)):
        c = us.compare(tensor, want)
        assert (c.ok, c.notes, c.total) == (True, (), want.size)


def test_lazy_and_sparse_torch_tensors():
    assert us.compare(torch.tensor([1 + 2j]).conj(), np.complex64([1 - 2j])).ok
    assert us.compare(torch.eye(3).to_sparse(), np.eye(3, dtype="f4")).ok


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_tensors():
    assert us.compare(torch.ones(3, device="cuda").bfloat16(), torch.ones(3).bfloat16()).ok


def test_strides_and_byte_order():
    x = np.arange(24.0).reshape(4, 6)
    assert us.compare(x.astype(">f8")[::-1, ::2], x[::-1, ::2].copy()).ok
    assert us.ulp_distance(np.array([1.0], ">f4"), np.float32([1 + 2**-22])) == 2


def looped():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("a", "options", "cause"),
    [
        ("1.0", {}, "not str"),
        ([[1, 2], [3]], {}, "ragged"),
        ([2**53 + 1, 0.5], {}, "exactly"),
        (2**70, {}, "64 bits"),
        (looped(), {}, "nested more than"),
        (np.zeros(1, "V2"), {}, "dtype="),
        (np.zeros(1, "u4"), {"dtype": "bfloat16"}, "widths differ"),
        (np.zeros(1, "f4"), {"dtype": "bfloat"}, "Did you mean 'bfloat16'"),
        (1.0, {"rtol": -1}, "rtol must be"),
        (1.0, {"atol": np.nan}, "atol must be"),
        (1.0, {"max_ulp": 1.5}, "whole number"),
        (1.0, {"max_ulp": 1, "rtol": 1}, "one kind of limit"),
    ],
)
def test_bad_arguments_name_their_cause(a, options, cause):
    with pytest.raises(us.UlpscopeError, match=cause):
        us.compare(a, a, **options)


def test_forms_of_the_result():
    c = us.compare({"<b>": 1.0}, {"<b>": 0.0})
    assert json.loads(json.dumps(c.to_dict(), allow_nan=False))["max_rel"] == "inf"
    assert "&lt;b&gt;" in c._repr_html_()
    assert not c


def test_import_is_light():
    heavy = {"torch", "paddle", "pandas", "matplotlib", "scipy", "flint"}
    code = f"import sys, ulpscope; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@quiet
def test_masks_must_agree():
    a, e = np.ma.array([1.0, 2], mask=[0, 1]), np.ma.array([1.0, 5], mask=[0, 1])
    assert us.compare(a, e).ok
    assert not us.compare(a, np.ma.array([1.0, 5], mask=[1, 0])).ok
    assert not us.compare(np.ma.masked_all(2), np.ones(2)).ok


def test_a_mixed_list_keeps_its_values():
    assert us.compare([ml_dtypes.float8_e4m3fn(1), np.int8(101)], [1.0, 101.0]).ok


@pytest.mark.parametrize(("e", "rtol"), [(1.0, 1e-300), (0.0, 0.1)])
def test_with_no_room_the_furthest_is_the_worst(e, rtol):
    assert us.compare([2.0, 5.0, 3.0], [e] * 3, rtol=rtol).worst == f"5.0 against {e} at [1]"
