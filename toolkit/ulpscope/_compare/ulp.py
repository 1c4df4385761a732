"""The number of representable steps between two arrays."""

import warnings
from typing import Any

import numpy as np

from ulpscope._arrays.convert import to_pair
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, Format, as_dtype, coarsest, format_of, is_integer, widen
from ulpscope._arrays.printed import refuse_printed
from ulpscope._common.errors import UlpscopeError, UlpscopeWarning

UNBOUNDED = np.uint64(2**64 - 1)


def _signed_gap(a_negative: Array, a_size: Array, b_negative: Array, b_size: Array) -> Array:
    """|a - b| from signs and uint64 magnitudes, saturating."""
    apart = a_size + b_size
    apart = np.where(apart < a_size, UNBOUNDED, apart)
    return np.where(a_negative == b_negative, np.maximum(a_size, b_size) - np.minimum(a_size, b_size), apart)


def _integer_parts(x: Array) -> tuple[Array, Array]:
    x = x.astype(np.int8) if x.dtype.kind == "V" else x
    bits = x.astype(np.uint64)
    return x < 0, np.where(x < 0, -bits, bits)


def _float_parts(x: Array) -> tuple[Array, Array]:
    bits = x.view(f"u{x.dtype.itemsize}").astype(np.uint64)
    form = format_of(x.dtype)
    sign = np.uint64(1 << (form.bits - form.signed))
    return bits >= sign, bits & ~sign


def _into(x: Array, form: Format) -> Array:
    if x.dtype == form.dtype:
        return x
    wide = widen(x)
    if is_integer(x.dtype):
        for index in np.flatnonzero(np.abs(wide) >= 2.0**53):
            wide[index] = form.round_ratio(int(x[index]), 1)[0]
    return form.round(wide)


def nonfinite_mismatch(a: Array, b: Array) -> Array:
    """Where NaN or an infinity is not matched by the same on the other side. Takes widened arrays."""
    if "c" in (a.dtype.kind, b.dtype.kind):
        return nonfinite_mismatch(a.real, b.real) | nonfinite_mismatch(a.imag, b.imag)
    return ~(np.isfinite(a) & np.isfinite(b)) & (a != b) & ~(np.isnan(a) & np.isnan(b))


def _float_steps(a: Array, b: Array, form: Format) -> Array:
    x, y = _into(a, form), _into(b, form)
    finite = np.isfinite(x) & np.isfinite(y)
    if not form.has_inf and a.dtype != b.dtype:
        finite &= form.spans(widen(a)) & form.spans(widen(b))
    counted = _signed_gap(*_float_parts(x), *_float_parts(y))
    if finite.all():
        return counted
    a, b = widen(a), widen(b)
    matched = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(finite, counted, np.where(matched, np.uint64(0), UNBOUNDED))


def steps(a: Array, b: Array) -> Array:
    """The distance between two one-dimensional arrays, in steps of the coarser format."""
    dtype = coarsest(a.dtype, b.dtype)
    if dtype is None:
        return _signed_gap(*_integer_parts(a), *_integer_parts(b))
    form = format_of(dtype)
    if dtype.kind != "c":
        return _float_steps(a, b, form)
    a, b = (x if is_integer(x.dtype) else widen(x) for x in (a, b))
    return np.maximum(_float_steps(a.real, b.real, form), _float_steps(a.imag, b.imag, form))


def ulp_distance(a: Any, b: Any, dtype: Any = None) -> Array:
    """How many representable values apart `a` and `b` are, element by element, as uint64.

    -0 equals +0, and NaN equals NaN. NaN or infinity against anything else is 2**64 - 1. Complex
    numbers give the larger distance of their parts, and integers their difference. Two formats are
    counted in the coarser one, with a warning; beyond its range a number is as far as infinity.
    `dtype` says how to read raw bits.
    """
    if np.ma.is_masked(a) or np.ma.is_masked(b):
        raise UlpscopeError("Masked elements have no distance. Use compare(), or fill the mask first.")
    refuse_printed(a, "The first array")
    refuse_printed(b, "The second array")
    with ieee():
        x, y = to_pair(a, b, None if dtype is None else as_dtype(dtype))
        if x.shape != y.shape:
            raise UlpscopeError(f"The shapes differ, {x.shape} against {y.shape}, and are never broadcast.")
        if x.dtype != y.dtype and (common := coarsest(x.dtype, y.dtype)):
            warnings.warn(f"{x.dtype} against {y.dtype}: counting {common} steps.", UlpscopeWarning, 2)
        return steps(x.ravel(), y.ravel()).reshape(x.shape)
