from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from helpers.oracle import LAYOUTS, SMALL, every_value, nearest
from hypothesis import given
from hypothesis import strategies as st

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS


@pytest.mark.parametrize("name", SMALL)
def test_every_value_and_midpoint_rounds_right(name):
    values = np.array(sorted({float(v) for v in every_value(name)[1] if isinstance(v, Fraction) and v >= 0}))
    middle = (values[:-1] + values[1:]) / 2
    even = np.where(np.arange(middle.size) % 2, values[1:], values[:-1])
    cases = [
        (values, values),
        (middle, even),
        (np.nextafter(middle, 0), values[:-1]),
        (np.nextafter(middle, np.inf), values[1:]),
    ]
    form = FLOATS[name]
    assert form.largest == values[-1]
    for x, want in cases:
        for sign in (1, -1):
            with ieee():
                assert np.array_equal(form.round(sign * x).astype(float), sign * want)
        assert [form.round_ratio(*v.as_integer_ratio())[0] for v in x.tolist()] == want.tolist()


@pytest.mark.parametrize("name", LAYOUTS)
@given(st.integers(-(2**70), 2**70), st.integers(1, 1000), st.floats(-1.2, 1.05))
def test_ratios_round_as_the_oracle_does(name, top, bottom, where):
    form = FLOATS[name]
    value = Fraction(top, bottom << abs(top).bit_length()) * Fraction(2) ** int(where * -form.emin)
    result, unit, offset = form.round_ratio(value.numerator, value.denominator)
    want = nearest(name, value)
    assert result == want or (np.isnan(want) and np.isinf(result))
    if np.isfinite(result):
        assert offset == pytest.approx(float((value - Fraction(result)) / Fraction(2) ** unit))


def test_overflow_without_infinity_is_nan_and_never_saturates():
    with ieee():
        result = FLOATS["float8_e4m3fn"].round(np.array([464.0, 465.0, 500.0])).astype(float)
    np.testing.assert_equal(result, [448, np.nan, np.nan])


@pytest.mark.parametrize("name", SMALL)
def test_the_fields_describe_every_code_point(name):
    form = FLOATS[name]
    assert form.bits == 8 * form.dtype.itemsize
    with ieee():
        values = np.arange(2**form.bits).astype(f"uint{form.bits}").view(form.dtype).astype(float)
    assert (form.has_inf, form.has_nan) == (np.isinf(values).any(), np.isnan(values).any())
    assert form.signed_zero == np.signbit(values[values == 0]).any()


@pytest.mark.parametrize("form", [FLOATS[name] for name in LAYOUTS], ids=LAYOUTS)
def test_the_aliases_are_those_of_the_file_formats(form):
    onnx = pytest.importorskip("onnx")
    code = getattr(onnx.TensorProto, form.onnx)
    assert onnx.helper.tensor_dtype_to_np_dtype(code) == form.dtype
    header = safetensors.numpy.save({"x": np.zeros(1, form.dtype)})
    assert f'"dtype":"{form.safetensors}"'.encode() in header
    assert form.largest == float(ml_dtypes.finfo(form.dtype).max)
