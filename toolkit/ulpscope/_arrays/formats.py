"""Number formats, and rounding to them exactly once."""

import functools
import importlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulpscope._common.errors import UlpscopeError, unknown

from .frameworks.bits import is_held_as_bits
from .on_device import as_array

Array = NDArray[Any]
_EXPONENT_BITS = 0x7FF << 52  # of a float64


@dataclass(frozen=True)
class Format:
    """A binary floating-point format. To add one that ml_dtypes has, add it to `FLOATS`."""

    name: str
    precision: int  # significand bits, with the hidden one
    emin: int  # exponent of the smallest normal number
    largest: float
    bits: int
    # Its names in file formats, if they have it.
    safetensors: str = ""
    onnx: str = ""
    has_inf: bool = True
    has_nan: bool = True
    signed_zero: bool = True
    signed: bool = True
    has_zero: bool = True

    @property
    def dtype(self) -> np.dtype:
        return DTYPES[self.name]

    @property
    def eps(self) -> float:
        return 2.0 ** (1 - self.precision)

    @property
    def least(self) -> int:
        """Exponent of the smallest subnormal."""
        return self.emin - self.precision + 1

    @property
    def overflow(self) -> float:
        """What a number beyond the largest rounds to."""
        if self.has_inf:
            return math.inf
        return math.nan if self.has_nan else self.largest

    def ulp(self, x: Array) -> Array:
        """The spacing of this format in the binade of each finite float64 in `x`."""
        binade = (as_array(x).astype(np.float64, copy=False).view(np.int64) & _EXPONENT_BITS).view(np.float64)
        return as_array(binade.clip(2.0**self.emin, 2.0**1023) * self.eps)

    def round(self, x: Array) -> Array:
        """Round float64 to nearest, ties to even.

        A plain cast goes through float32 for some formats, and so rounds twice. As in ml_dtypes, a
        sign or a zero that the format lacks gives NaN, a NaN that it lacks gives zero, and a tie
        between powers of two goes up.
        """
        if self.bits >= 32:
            with np.errstate(over="ignore"):
                return as_array(x).astype(self.dtype)
        step = self.ulp(x)
        near = np.rint(x / step) * step
        if not self.signed_zero:
            near = near + 0.0
        if not self.has_zero:
            near = np.where(x > 0, np.maximum(near, 2.0**self.least), math.nan)
        if not self.signed:
            near = np.where(x < 0, math.nan, near)
        if (beyond := np.abs(near) > self.largest).any():
            near = np.where(beyond, np.copysign(self.overflow, x), near)
        # Float32 holds these exactly, and ml_dtypes converts from it twice as fast.
        return as_array(near).astype(np.float32).astype(self.dtype)

    def spans(self, x: Array) -> Array:
        """Which float64 values round to a finite value of this format, without being clamped to it."""
        step = self.ulp(x)
        near = np.rint(x / step) * step
        least = -self.largest if self.signed else 0 if self.has_zero else 2.0**self.least
        return np.asarray((least <= near) & (near <= self.largest) & (self.signed | (x >= 0)))

    def round_ratio(self, numerator: int, denominator: int) -> tuple[float, int, float]:
        """Round an exact ratio: the result, the exponent of its ULP, and (exact - result) in ULPs."""
        top = abs(numerator)
        if top == 0:
            return 0.0, self.least, 0.0
        binade = top.bit_length() - denominator.bit_length()
        if top << max(-binade, 0) < denominator << max(binade, 0):
            binade -= 1
        unit = max(binade - self.precision + 1, self.least)
        bottom = denominator << max(unit, 0)
        steps, rest = divmod(top << max(-unit, 0), bottom)
        if 2 * rest + (steps & 1) > bottom:
            steps, rest = steps + 1, rest - bottom
        sign = -1.0 if numerator < 0 else 1.0
        if steps.bit_length() + unit > 1024 or (result := math.ldexp(steps, unit)) > self.largest:
            return sign * math.inf, 0, 0.0
        return sign * result, unit, sign * (rest / bottom)


def _all_ones(precision: int, emax: int) -> float:
    return math.ldexp(2 - 2.0 ** (1 - precision), emax)


# As in the names of ml_dtypes: finite, with NaN, unsigned zero, unsigned.
_FN: dict[str, Any] = {"has_inf": False}
_FINITE: dict[str, Any] = _FN | {"has_nan": False}
_FNUZ: dict[str, Any] = _FN | {"signed_zero": False}
_FNU: dict[str, Any] = _FNUZ | {"signed": False}
FLOATS = {
    form.name: form
    for form in (
        Format("float64", 53, -1022, _all_ones(53, 1023), 64, "F64", "DOUBLE"),
        Format("float32", 24, -126, _all_ones(24, 127), 32, "F32", "FLOAT"),
        Format("float16", 11, -14, 65504.0, 16, "F16", "FLOAT16"),
        Format("bfloat16", 8, -126, _all_ones(8, 127), 16, "BF16", "BFLOAT16"),
        Format("float8_e4m3fn", 4, -6, 448.0, 8, "F8_E4M3", "FLOAT8E4M3FN", **_FN),
        Format("float8_e5m2", 3, -14, 57344.0, 8, "F8_E5M2", "FLOAT8E5M2"),
        Format("float8_e4m3fnuz", 4, -7, 240.0, 8, "F8_E4M3FNUZ", "FLOAT8E4M3FNUZ", **_FNUZ),
        Format("float8_e5m2fnuz", 3, -15, 57344.0, 8, "F8_E5M2FNUZ", "FLOAT8E5M2FNUZ", **_FNUZ),
        Format("float8_e4m3b11fnuz", 4, -10, 30.0, 8, **_FNUZ),
        Format("float8_e4m3", 4, -6, 240.0, 8),
        Format("float8_e3m4", 5, -2, 15.5, 8),
        Format("float8_e5m3fnu", 4, -14, 114688.0, 8, **_FNU),
        Format("float8_e8m0fnu", 1, -127, 2.0**127, 8, "F8_E8M0", "FLOAT8E8M0", **_FNU, has_zero=False),
        Format("float6_e2m3fn", 4, 0, 7.5, 6, "F6_E2M3", "FLOAT6E2M3", **_FINITE),
        Format("float6_e3m2fn", 3, -2, 28.0, 6, "F6_E3M2", "FLOAT6E3M2", **_FINITE),
        Format("float4_e2m1fn", 2, 0, 6.0, 4, "F4", "FLOAT4E2M1", **_FINITE),
    )
}
_PARTS = {"complex128": "float64", "complex64": "float32"}
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)]


@functools.cache
def _dtype(name: str) -> np.dtype:
    # Importing ml_dtypes can take most of a second, so it waits until one of its formats is named.
    if not is_held_as_bits(name):
        return np.dtype(name)
    if not hasattr(library := importlib.import_module("ml_dtypes"), name):
        raise UlpscopeError(f"ml_dtypes {library.__version__} has no {name}. Run: pip install -U ml_dtypes")
    return np.dtype(getattr(library, name))


class _Dtypes(Mapping[str, np.dtype]):
    """The supported dtypes by name."""

    _names = (*FLOATS, *_PARTS, *_INTEGERS, "bool")

    def __getitem__(self, name: str) -> np.dtype:
        if name not in self._names:
            raise KeyError(name)
        return _dtype(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


DTYPES = _Dtypes()


@functools.lru_cache(256)
def is_supported(dtype: np.dtype) -> bool:
    return dtype.name in DTYPES and DTYPES[dtype.name] == dtype


@functools.lru_cache(256)
def _format(dtype: np.dtype) -> Format | None:
    return FLOATS.get(_PARTS.get(dtype.name, dtype.name))


def as_dtype(spec: Any) -> np.dtype:
    """A supported dtype from its name, or from a NumPy, torch or Paddle dtype."""
    name = str(spec).removeprefix("torch.").removeprefix("paddle.")
    if name in DTYPES:
        return DTYPES[name]
    try:
        return DTYPES[np.dtype(spec).name]
    except (TypeError, ValueError, KeyError, SyntaxError):
        raise unknown("dtype", name, DTYPES) from None


def is_integer(dtype: np.dtype) -> bool:
    """True for integers and bool."""
    return _format(dtype) is None


def is_code(dtype: np.dtype) -> bool:
    """True for the formats that a function decodes from their bits: scales, and those below a byte."""
    return is_scale(dtype) or bits_of(dtype) < 8


def is_scale(dtype: np.dtype) -> bool:
    """True for a format of powers of two, which scale other values and are not computed in."""
    return not is_integer(dtype) and format_of(dtype).precision == 1


def integer_range(dtype: np.dtype) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype or bool."""
    count = 2 ** bits_of(dtype) if dtype.kind != "b" else 2
    return (-count // 2, count // 2 - 1) if dtype.name.startswith("int") else (0, count - 1)


def bits_of(dtype: np.dtype) -> int:
    """The width of a value. In memory, one that is narrower than a byte has the low bits of its own."""
    if dtype.itemsize > 1 or dtype.kind == "b":
        return 8 * dtype.itemsize
    return int(dtype.name.partition("int")[2]) if is_integer(dtype) else format_of(dtype).bits


def format_of(dtype: np.dtype) -> Format:
    """The format of a float dtype, or of a complex dtype's parts."""
    if (form := _format(dtype)) is None:
        raise UlpscopeError(f"{dtype} is not a floating-point format.")
    return form


def coarsest(*dtypes: np.dtype) -> np.dtype | None:
    """The float dtype with the fewest digits, then the most range; complex if any is; None for integers."""
    forms = [format_of(dtype) for dtype in dtypes if not is_integer(dtype)]
    if not forms:
        return None
    form = min(forms, key=lambda each: (each.precision, -each.largest, -each.emin))
    if any(dtype.kind == "c" for dtype in dtypes):
        return DTYPES["complex128" if form.precision == 53 else "complex64"]
    return form.dtype


def widen(x: Array) -> Array:
    """As float64 or complex128. Exact, except for integers past 2**53."""
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64, copy=False)


def little_endian(x: Array) -> Array:
    """Swaps between native and stored order, either way."""
    return x if np.little_endian else x.byteswap()


def join_parts(real: Array, imag: Array, dtype: np.dtype) -> Array:
    """A complex array from its parts; `real + 1j * imag` would turn an infinite part into NaN."""
    out = np.empty(real.shape, dtype)
    out.real, out.imag = real, imag
    return out


def round_to(x: Array, dtype: np.dtype) -> Array:
    """Round once to a float or complex dtype."""
    x, form = widen(x), format_of(dtype)
    if dtype.kind == "c":
        return join_parts(form.round(x.real), form.round(x.imag), dtype)
    return form.round(x)


def keep_bits(x: Array, bits: int) -> Array:
    """Round to `bits` significant bits, in the same dtype and range. Integers stay as they are."""
    if is_integer(x.dtype):
        return x
    wide = np.ascontiguousarray(widen(x))
    fraction, exponent = np.frexp(wide.view(np.float64))
    cut = np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits)
    return round_to(cut.view(wide.dtype).reshape(x.shape), x.dtype)


def is_storage_only(dtype: np.dtype) -> bool:
    """True for the formats that NumPy has only through ml_dtypes, and that frameworks pass as bits."""
    return is_held_as_bits(dtype.name)
