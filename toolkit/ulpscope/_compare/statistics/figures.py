"""The statistics of one block of elements, in NumPy. The numba kernel must give the same results."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ulpscope._arrays.formats import Array, format_of, is_integer, widen
from ulpscope._compare.difference import MARGIN, TINY, exceeds, gap, relative_gap
from ulpscope._compare.ulp import UNBOUNDED, nonfinite_mismatch, steps

# The worst element has the highest rank. A gap within the limit ranks below an unmatched NaN, and that
# below a gap outside it. Where the limit is next to zero, gaps rank by their steps, above all others.
LEAST, WITHIN, UNMATCHED, OUTSIDE, MOST, NO_ROOM = 1e-300, 2.0**-70, 1.0, 2.0, 1e250, 1e260
# Sums of a few values below this stay finite.
_NO_OVERFLOW = 1e300


class Limit(NamedTuple):
    rtol: float
    atol: float
    ulps: int | None
    equal_nan: bool

    @property
    def by_steps(self) -> bool:
        return self.ulps is not None or self.rtol == self.atol == 0

    @property
    def most_steps(self) -> np.uint64:
        return np.uint64(min(self.ulps or 0, int(UNBOUNDED) - 1))

    def outside(self, a: Array, e: Array) -> Array:
        if self.ulps is None:
            return exceeds(a, e, gap(a, e), self.rtol, self.atol)
        return steps(a, e) > self.most_steps


@dataclass
class Figures:
    """`outside` and the maxima cover the finite pairs."""

    outside: int = 0
    unmatched: int = 0
    nans: int = 0
    undecided: int = 0
    max_abs: float = 0.0
    max_rel: float = 0.0
    max_ulp: int = 0
    needed: float = 0.0
    # The largest |expected|, and that element.
    size: float = 0.0
    peak: Array | None = None
    # The worst element's rank, which is 0 if none differs, and its flat index.
    rank: float = 0.0
    worst: int = -1
    # The parts of complex numbers that share no digit somewhere.
    lost_parts: set[str] = field(default_factory=set)

    def absorb(self, other: "Figures") -> None:
        for name in ("outside", "unmatched", "nans", "undecided"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in ("max_abs", "max_rel", "max_ulp", "needed"):
            setattr(self, name, max(getattr(other, name), getattr(self, name)))
        if other.size > self.size:
            self.size, self.peak = other.size, other.peak
        if (other.rank, -other.worst) > (self.rank, -self.worst):
            self.rank, self.worst = other.rank, other.worst
        self.lost_parts |= other.lost_parts


def _finite_parts(x: Array) -> Array:
    return x if is_integer(x.dtype) else np.nan_to_num(widen(x), posinf=0, neginf=0).astype(x.dtype)


def _of_finite(a: Array, e: Array, limit: Limit) -> tuple[Figures, Array, Array]:
    """The statistics of finite elements, and each one's share of its limit and its rank."""
    gaps, distances, size = gap(a, e), steps(a, e), np.abs(widen(e))
    if limit.ulps is None:
        outside = exceeds(a, e, gaps, limit.rtol, limit.atol)
    else:
        outside = distances > limit.most_steps
    peak = int(size.argmax())
    found = Figures(
        outside=int(np.count_nonzero(outside)),
        max_abs=float(gaps.max()),
        max_rel=float(relative_gap(a, e, gaps).max()),
        max_ulp=int(distances.max()),
        needed=float(relative_gap(a, e, gaps, floor=1.0).max()),
        size=float(size[peak]),
        peak=e[[peak]],
    )
    if is_integer(a.dtype) and is_integer(e.dtype):
        found.max_abs = found.max_ulp
        if found.max_ulp == UNBOUNDED:
            found.max_abs = max(abs(int(a[i]) - int(e[i])) for i in np.flatnonzero(distances == UNBOUNDED))
    if e.dtype.kind == "c" and not (found.outside or limit.by_steps):
        for name, x, y in (("real", widen(a).real, e.real), ("imaginary", widen(a).imag, e.imag)):
            if (limit.outside(x, y) & (gap(x, y) > np.abs(y) / 2)).any():
                found.lost_parts.add(name)
    need = widen(distances)
    if not limit.by_steps:
        shares = gaps / (limit.atol + limit.rtol * size)
        need = np.where(shares < MOST, shares, NO_ROOM * need)
    need[gaps == 0] = 0
    ranks = np.where(outside, OUTSIDE + need, np.maximum(need * WITHIN, np.where(gaps > 0, LEAST, 0)))
    return found, need, ranks


def measure(a: Array, e: Array, limit: Limit) -> tuple[Figures, Array]:
    """The statistics of two flat, non-empty arrays, and each element's share of its limit."""
    if a.dtype == e.dtype and is_integer(a.dtype) and (a == e).all():
        ends = np.array([e.max(), e.min()])
        peak = ends[[np.abs(widen(ends)).argmax()]]
        return Figures(size=abs(float(peak[0])), peak=peak), np.zeros(a.size, np.float32)
    wide_a, wide_e = widen(a), widen(e)
    if (finite := np.isfinite(wide_a) & np.isfinite(wide_e)).all():
        found, shares, ranks = _of_finite(a, e, limit)
    else:
        nan = np.isnan(wide_a) & np.isnan(wide_e)
        unmatched = nonfinite_mismatch(wide_a, wide_e) | (nan & (not limit.equal_nan))
        if "c" in (a.dtype.kind, e.dtype.kind):
            # In inf+1j against inf+2j the finite parts still have to agree.
            finite, a, e = ~unmatched, _finite_parts(a), _finite_parts(e)
        found, shares, ranks = Figures(), np.where(unmatched, math.inf, 0), np.where(unmatched, UNMATCHED, 0)
        if finite.any():
            found, shares[finite], ranks[finite] = _of_finite(a[finite], e[finite], limit)
        found.unmatched, found.nans = int(unmatched.sum()), int((nan & ~unmatched).sum())
    if ranks[worst := int(ranks.argmax())]:
        found.rank, found.worst = float(ranks[worst]), worst
    return found, shares


def plainly_within(a: Array, e: Array, limit: Limit) -> bool:
    """True only if two float arrays of one dtype and shape pass with nothing to warn about."""
    y = e.astype(np.float64)
    gaps, size = np.abs(a.astype(np.float64) - y), np.abs(y)
    if not (peak := size.max()) < _NO_OVERFLOW:
        return False
    if limit.ulps is not None:
        if not (form := format_of(a.dtype)).signed:
            return False
        bits, sign = f"u{a.itemsize}", 1 << (form.bits - 1)
        low, high = np.minimum(a.view(bits), e.view(bits)), np.maximum(a.view(bits), e.view(bits))
        same_signs = gaps.max() < _NO_OVERFLOW and (low ^ high).max() < sign
        steps_to_zero = int((e.view(bits) & np.array(sign - 1, bits)).max())
        return bool(same_signs and int((high - low).max()) <= limit.ulps < steps_to_zero)
    if limit.by_steps:
        return not gaps.any()
    # The margins cover the rounding of both sides, and the underflow of the product.
    rtol, atol = limit.rtol * (1 - MARGIN), limit.atol * (1 - MARGIN)
    size *= rtol
    size += atol - TINY
    zeros_fail = peak > (limit.atol + limit.rtol * peak) * (1 + MARGIN) + TINY
    return zeros_fail and bool((gaps <= np.maximum(size, 0)).all())
