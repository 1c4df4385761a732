"""Independent oracles: formats decoded from their bit layout with fractions, and mpmath."""

import bisect
import functools
import math
from fractions import Fraction

import ml_dtypes
import mpmath
import numpy as np

# exponent bits, fraction bits
LAYOUTS = {
    "float8_e4m3fn": (4, 3),
    "float8_e5m2": (5, 2),
    "float16": (5, 10),
    "bfloat16": (8, 7),
    "float32": (8, 23),
    "float64": (11, 52),
}
SMALL = list(LAYOUTS)[:4]


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def decode(name, code):
    """A code point's value: a Fraction, or a float for infinity and NaN."""
    exponent_bits, fraction_bits = LAYOUTS[name]
    sign = -1 if code >> (exponent_bits + fraction_bits) else 1
    exponent, fraction = (code >> fraction_bits) % 2**exponent_bits, code % 2**fraction_bits
    if exponent == 2**exponent_bits - 1:
        if name != "float8_e4m3fn":
            return math.nan if fraction else sign * math.inf
        if fraction == 7:
            return math.nan
    significand = Fraction(fraction, 2**fraction_bits) + (exponent > 0)
    return sign * significand * Fraction(2) ** (max(exponent, 1) - 2 ** (exponent_bits - 1) + 1)


@functools.cache
def every_value(name):
    """All code points as an array, and their values."""
    bits = 1 + sum(LAYOUTS[name])
    codes = np.arange(2**bits).astype(f"uint{bits}")
    return codes.view(dtype_of(name)), [decode(name, code) for code in range(2**bits)]


def nearest(name, value):
    """Round a Fraction by bisecting the code points, ties to the even code."""
    exponent_bits, fraction_bits = LAYOUTS[name]
    top = 126 if name == "float8_e4m3fn" else ((2**exponent_bits - 1) << fraction_bits) - 1

    def at(code):
        return decode(name, code) if code <= top else 2 * decode(name, top) - decode(name, top - 1)

    code = min(bisect.bisect_right(range(top + 1), abs(value), key=at) - 1, top)
    excess = 2 * abs(value) - at(code) - at(code + 1)
    code += excess > 0 or (excess == 0 and code % 2)
    overflow = math.nan if name == "float8_e4m3fn" else math.inf
    return (overflow if code > top else float(at(code))) * (-1 if value < 0 else 1)


def fraction(number):
    sign, mantissa, exponent, _ = mpmath.mpf(number)._mpf_
    return (-1) ** sign * int(mantissa) * Fraction(2) ** int(exponent)


def to_mp(x):
    """An array as an object array of mpmath numbers, exactly."""
    wide = x.astype(complex if x.dtype.kind == "c" else float)
    return np.array([mpmath.mpmathify(v) for v in wide.ravel().tolist()], object).reshape(x.shape)


def rounded(values, dtype):
    """mpmath numbers, correctly rounded to `dtype` and held in float64 or complex128."""
    name = {"complex64": "float32", "complex128": "float64"}.get(dtype.name, dtype.name)
    values = np.asarray(values, object)
    parts = [[nearest(name, fraction(part(v))) for v in values.ravel()] for part in (mpmath.re, mpmath.im)]
    flat = list(map(complex, *parts)) if dtype.kind == "c" else parts[0]
    return np.array(flat).reshape(values.shape)
