"""What a test can demand of a side on one case."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, coarsest, integer_range, is_integer, widen
from ulpscope._references.exact import OperatorTruth
from ulpscope._references.noise import Noise

# How a library that keeps an integer dtype may drop a fraction.
CUTS: dict[str, Callable[[Fraction], int]] = {
    "cut towards zero": math.trunc,
    "rounded down": math.floor,
    "rounded to nearest, ties to even": round,
    "rounded to nearest, ties up": lambda q: math.floor(q + Fraction(1, 2)),
    "rounded to nearest, ties away from zero": lambda q: math.trunc(q + Fraction(1 if q > 0 else -1, 2)),
}


class Expectation(NamedTuple):
    """`limit` is the absolute error allowed per element; None demands equality."""

    value: Array
    limit: Array | None = None


def keeps_integers(truth: OperatorTruth, dtype: np.dtype) -> bool:
    return truth.truncates and all(map(is_integer, (dtype, *(x.dtype for x in truth.inputs))))


def cut(truth: OperatorTruth, rule: str, dtype: np.dtype) -> Array | None:
    """The exact result under one of `CUTS`, or None if it is NaN or does not fit `dtype`."""
    fractions = [each for each in truth.fractions() if each is not None]
    if len(fractions) < math.prod(truth.shape):
        return None
    wholes = [bool(each) if dtype == np.bool_ else CUTS[rule](each) for each in fractions]
    least, most = integer_range(dtype)
    if not all(least <= n <= most for n in wholes):
        return None
    return np.array(wholes, dtype).reshape(truth.shape)


def usual_cut(results: Sequence[tuple[OperatorTruth, Array]]) -> str:
    """The rule that most of one side's results follow."""
    kept = [(truth, value) for truth, value in results if keeps_integers(truth, value.dtype)]
    return max(CUTS, key=lambda rule: sum(np.array_equal(cut(t, rule, y.dtype), y) for t, y in kept))  # type: ignore[arg-type]


def at_a_jump(truth: OperatorTruth) -> bool:
    """Whether a sound side may give another result than the exact one."""
    with ieee():
        return truth.declares_jumps and any(
            truth.excuse(i, None, truth.form) for i in np.ndindex(truth.shape)
        )


def expectation(truth: OperatorTruth, dtype: np.dtype | None, rule: str) -> Expectation | None:
    """For a side that returns `dtype`. None where there is no one right answer."""
    dtype = truth.dtype if dtype is None else dtype
    if keeps_integers(truth, dtype):
        value = cut(truth, rule, dtype)
        return None if value is None else Expectation(value)
    if is_integer(truth.dtype) and (is_integer(dtype) or truth.fixed_dtype):
        try:
            reference = truth.rounded()
        except ValueError:
            return None
        fits = truth.fixed_dtype or np.array_equal(reference.value.astype(dtype), reference.value)
        return Expectation(reference.value) if reference.certified and fits else None
    result = (coarsest(*(x.dtype for x in truth.inputs)) or truth.float_dtype) if is_integer(dtype) else dtype
    reference = truth.rounded(truth.dtype_for(result))
    if not reference.certified:
        return None
    if truth.is_unrounded or not all(x.size for x in truth.inputs):
        return Expectation(reference.value)
    with ieee():
        noise = Noise(truth, reference, truth.probes[-1])
        limit = (noise.limit(math.inf) + 1) * noise.level
        known = np.isfinite(limit) & np.isfinite(widen(reference.value))
        return Expectation(reference.value, np.where(known, limit, 0.0))
