"""Grades an integer result. It has no rounding to blame: it is exact, follows a convention, or is wrong."""

import math

import numpy as np

from ulpscope._arrays.formats import Array, integer_range, is_integer
from ulpscope._references.truth import Truth

from .accuracy import Accuracy
from .terms import Cause

# An integer of more bits has no float64.
_MOST_BITS = 1000


def _convention(got: int, whole: int, dtype: np.dtype, truth: Truth) -> str:
    """What makes `got` a valid result where the exact one is the integer `whole`; "" if nothing does."""
    low, high = integer_range(dtype)
    wraps = bool(whole) == got if dtype == np.bool_ else (got - whole) % 2 ** (8 * dtype.itemsize) == 0
    if wraps and not truth.fixed_dtype:
        return f"it wraps around in {dtype}"
    if truth.is_inferred and got == min(max(whole, low), high):
        return "it saturates"
    if _may_cast(truth) and not low <= whole <= high:
        return f"it casts a value that {dtype} cannot hold"
    return ""


def _cut(got: int, error: float, exact: float, dtype: np.dtype, truth: Truth) -> str:
    """As `_convention`, where the exact result has a fraction."""
    if not truth.truncates or not (truth.is_inferred or all(is_integer(x.dtype) for x in truth.inputs)):
        return ""
    if dtype == np.bool_:
        return "it casts the result to bool" if got else ""
    # To nearest, down, or towards zero.
    is_cut = abs(error) <= 0.5 or (abs(error) < 1 and (error < 0 or exact < 0))
    return "it cuts the result to an integer" if is_cut else ""


def _may_cast(truth: Truth) -> bool:
    return truth.is_inferred and not all(is_integer(x.dtype) for x in truth.inputs)


def measure_integers(name: str, value: Array, truth: Truth, notes: list[str]) -> Accuracy:
    reference = truth.rounded(np.dtype(np.complex128 if truth.dtype.kind == "c" else np.float64))
    elements = zip(
        map(int, value.ravel().tolist()),
        [None] * value.size if truth.dtype.kind == "c" else truth.integers(),
        reference.value.ravel().tolist(),
        (reference._offset * reference._unit).ravel().tolist(),
        strict=True,
    )
    gaps, conventions, is_unknown = list[float](), set(), False
    for got, whole, nearest, offset in elements:
        if whole is not None:
            gaps.append(abs(got - whole) if whole.bit_length() < _MOST_BITS else math.inf)
            if got != whole:
                conventions.add(_convention(got, whole, value.dtype, truth))
        elif isinstance(nearest, float) and math.isfinite(nearest):
            error = got - int(nearest) - (nearest - int(nearest)) - offset
            gaps.append(abs(error))
            conventions.add(_cut(got, error, nearest, value.dtype, truth))
        else:
            gaps.append(math.inf)
            if _may_cast(truth) and not reference.undecided:
                conventions.add("it casts a NaN or infinity to an integer")
            else:
                is_unknown = True
    is_wrong = "" in conventions
    # A function's wrong integer need have nothing to do with types.
    is_about_types = (
        (conventions or is_unknown) and not truth.is_unrounded and not (truth.is_inferred and is_wrong)
    )
    ulps = np.array(gaps, float).reshape(value.shape)
    largest = float(ulps.max(initial=0))
    return Accuracy(
        name,
        grade="faulty" if is_wrong else "unclear" if is_unknown else "sound",
        reason="the exact result is no real, finite number" if is_unknown and not is_wrong else "",
        dtype=value.dtype.name,
        max_ulp=largest,
        scale_ulp=largest,
        max_abs=largest,
        max_rel=float(np.where(ulps == 0, 0.0, ulps / np.abs(reference.value)).max(initial=0)),
        misrounded=float(np.mean(ulps > 0.5)) if value.size else 0.0,
        worst=tuple(map(int, np.unravel_index(ulps.argmax(), value.shape))) if value.size else None,
        notes=(*notes, *sorted(filter(None, conventions))),
        _ulps=ulps,
        _suspect=(ulps > 0) & reference._decided,
        _cause=Cause.TYPE_SEMANTICS if is_about_types else None,
    )
