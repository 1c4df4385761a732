"""Finds the few elements that could change a maximum or lie near their limit, and counts the others."""

from typing import Any

import numpy as np

from ..._formats import Array
from ..figures import OUTSIDE, UNMATCHED, WITHIN
from .base import (
    GAP,
    NEEDED,
    RANK,
    RELATIVE,
    SIZE,
    STEPS,
    code_of,
    f64,
    i64,
    inner,
    multiply_add,
    recast,
    u64,
    value_of,
)


@inner
def prepare(limit: Any, fine: Any, counts: Array, maxima: Array, marks: Array, steps: Array) -> bool:
    """Sets the screen's thresholds a little below the maxima so far. False if it cannot be trusted."""
    rtol, atol, ulps, by_ulps, _ = limit
    eps, tiny, largest, unit, exact = fine
    by_steps = by_ulps or rtol == atol == 0
    small, large, below, rank = 8 * tiny / eps, largest / 32, 1 - 8 * eps, maxima[RANK]
    need = rank - OUTSIDE if rank >= OUTSIDE else 1.0 if rank == UNMATCHED else rank / WITHIN
    if 0 < rtol < small or 0 < atol < small or max(rtol, maxima[GAP], atol + rtol * maxima[SIZE]) > large:
        return False
    if maxima[GAP] > 0 and min(need, maxima[NEEDED], maxima[GAP]) < small:
        return False
    relative, edge = min(maxima[RELATIVE], large) * below, (f64(ulps) + 0.5 if by_steps else 1.0)
    marks[0], marks[1] = rtol, unit if by_steps else max(atol, tiny)
    marks[2], marks[3] = edge * below, edge / below
    # Without rtol, the worst element has the largest gap or the most steps, and is flagged for that.
    marks[4] = min(need, large) * below if rtol else np.inf
    # Where |expected| is so small that a product could underflow, this line flags every gap.
    marks[5], marks[6] = relative, -2 * relative * small / (min(rtol, 1.0) if rtol else 1.0)
    marks[7], marks[8] = maxima[NEEDED] * below, maxima[SIZE]
    marks[9], marks[10] = maxima[GAP], maxima[GAP] * below
    marks[9] = marks[9] if marks[9] <= maxima[GAP] else marks[10]
    steps[0], steps[1] = counts[STEPS] * u64(unit), exact
    return True


@inner
def screen(
    a: Array, e: Array, by_steps: bool, marks: Array, steps: Array, shares: Array, flags: Array
) -> Any:
    """Flags what has to be measured. Returns how many elements that is, and how many others are outside."""
    real, whole = marks.dtype.type, steps.dtype.type
    rtol, atol, low, high, need = marks[0], marks[1], marks[2], marks[3], marks[4]
    relative, offset, needed, size, gap, near = marks[5], marks[6], marks[7], marks[8], marks[9], marks[10]
    far, exact = steps[0], steps[1]
    counted = whole(0)
    for i in range(len(a)):
        x, y, m, n = value_of(a[i]), value_of(e[i]), code_of(a[i]), code_of(e[i])
        apart = (recast(x) ^ recast(y)) < 0
        distance = whole(whole(m) + whole(n)) if apart else whole(max(m, n) - min(m, n))
        g, s = abs(x - y), abs(y)
        share = (real(distance) if by_steps else g) / multiply_add(rtol, s, atol)
        bound = max(min(multiply_add(relative, s, offset), multiply_add(needed, s, needed)), real(0))
        # A gap of few steps is exact here, so it may tie with the largest, as many do in a narrow format.
        flag = (not g <= min(bound, near if distance > exact else gap)) | (s > size) | (distance > far)
        out = share > high
        flag |= (share > need) | ((share > low) & (not out))
        flags[i], shares[i] = flag, share
        counted = whole(counted + (whole(1) if flag else whole(2**16) if out else whole(0)))
    return i64(counted) & 0xFFFF, i64(counted) >> 16
