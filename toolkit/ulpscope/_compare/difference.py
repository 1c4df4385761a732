"""Element-by-element differences, and the test |actual - expected| <= atol + rtol * |expected|, exactly."""

from fractions import Fraction

import numpy as np

from ulpscope._arrays.double_double import beyond, is_moderate
from ulpscope._arrays.formats import Array, is_integer, widen

# Float64 settles an element unless it is this close to its limit, or near the ends of the range.
MARGIN = 2.0**-48
TINY = 2.0**-1000


def _remainder(x: Array) -> Array | float:
    """What widening to float64 drops from 64-bit integers."""
    if not is_integer(x.dtype) or x.dtype.itemsize < 8:
        return 0.0
    low = x & x.dtype.type(0xFFFFFFFF)
    return (widen(x - low) - widen(x)) + widen(low)


def gap(a: Array, e: Array) -> Array:
    """|a - e| in float64, to a few roundings of the difference itself."""
    return np.abs((widen(a) - widen(e)) + (_remainder(a) - _remainder(e)))


def relative_gap(a: Array, e: Array, gaps: Array, floor: float = 0.0) -> Array:
    """|a - e| / (floor + |e|) for finite elements: 0 where equal, infinite where only the divisor is zero."""
    size = floor + np.abs(widen(e))
    ratio = np.where(gaps == 0, 0.0, gaps / size)
    if (huge := np.isinf(gaps) | np.isinf(size)).any():
        x, y = widen(a[huge]) / 4, widen(e[huge]) / 4
        ratio[huge] = np.abs(x - y) / (floor / 4 + np.abs(y))
    return ratio


def _rational(x: np.generic) -> tuple[Fraction, Fraction]:
    value = x.item() if is_integer(x.dtype) else complex(widen(np.asarray(x)))
    return Fraction(value.real), Fraction(value.imag)


def _exceeds_exactly(a: np.generic, e: np.generic, rtol: Fraction, atol: Fraction) -> bool:
    (ar, ai), (er, ei) = _rational(a), _rational(e)
    # Both moduli are square roots, so square twice.
    size = er**2 + ei**2
    excess = (ar - er) ** 2 + (ai - ei) ** 2 - atol**2 - rtol**2 * size
    return excess > 0 and excess**2 > 4 * atol**2 * rtol**2 * size


def exceeds(a: Array, e: Array, gaps: Array, rtol: float, atol: float) -> Array:
    """Which elements of two finite one-dimensional arrays lie outside the tolerance."""
    if rtol == atol == 0:
        return gaps != 0
    limit = atol + rtol * np.abs(widen(e))
    outside = gaps > limit
    clear = (np.abs(gaps - limit) > MARGIN * limit + TINY) & np.isfinite(gaps)
    unclear = np.flatnonzero(~clear & (gaps != 0))
    if unclear.size and "c" not in (a.dtype.kind, e.dtype.kind) and is_moderate(rtol) & is_moderate(atol):
        x, y = widen(a[unclear]), widen(e[unclear])
        held = (_remainder(a[unclear]) == 0) & (_remainder(e[unclear]) == 0)
        held = held & is_moderate(np.abs(x)) & is_moderate(np.abs(y))
        outside[unclear], unclear = beyond(x, y, rtol, atol), unclear[~held]
    if unclear.size:
        # Whole arrays can sit on the limit, so each distinct pair is settled once.
        pairs = np.hstack([x[unclear].view(np.uint8).reshape(unclear.size, -1) for x in (a, e)])
        keys = pairs.view(f"V{pairs.shape[1]}")
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        limits = Fraction(rtol), Fraction(atol)
        settled = np.array([_exceeds_exactly(a[i], e[i], *limits) for i in unclear[first]])
        outside[unclear] = settled[inverse.ravel()]
    return outside
