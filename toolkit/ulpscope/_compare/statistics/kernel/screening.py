"""Finds the few elements that could change a maximum or lie near their limit, and counts the others."""

from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._compare.statistics.figures import MOST, OUTSIDE, UNMATCHED, WITHIN

from .base import CHUNK, GAP, NEEDED, RANK, RELATIVE, SIZE, f64, i32, i64, inner, multiply_add, u64, value_of


@inner
def prepare(limit: Any, fine: Any, maxima: Array, rough: float, marks: Array) -> bool:
    """Sets the screen's thresholds a little below the maxima so far. False if it cannot be trusted."""
    rtol, atol, ulps, _, by_steps, _ = limit
    eps, tiny, largest, sparse = fine
    small, large, below, rank = 8 * tiny / eps, largest / 32, 1 - 8 * eps, maxima[RANK]
    edge = f64(ulps) + 0.5 if by_steps else 1.0
    need = rank - OUTSIDE if rank >= OUTSIDE else edge if rank == UNMATCHED else rank / WITHIN
    if 0 < rtol < small or 0 < atol < small or max(rtol, maxima[GAP], atol + rtol * maxima[SIZE]) > large:
        return False
    if maxima[GAP] > 0 and min(need, maxima[NEEDED], maxima[GAP]) < small:
        return False
    marks[0], marks[1] = rtol, 1 if by_steps else max(atol, tiny)
    marks[2], marks[3] = edge * below, edge / below
    # With atol alone, the worst element has the largest gap, and is flagged for that.
    need = need + 0.5 if by_steps else need if rtol else np.inf
    marks[4] = min(need, MOST, large if rank >= OUTSIDE else edge) * below
    # Narrow formats tie with their maxima all the time. No ratio of theirs lies just above a small one, and
    # an exact gap is compared as it is, so those ties need no second look.
    relative = min(maxima[RELATIVE], large) * (1 + 2 * eps if maxima[RELATIVE] <= sparse else below)
    marks[8] = maxima[GAP]
    if marks[8] > maxima[GAP] or 2 * rough >= maxima[GAP] * below:
        marks[8] = maxima[GAP] * below
    # Where |expected| is so small that a product could underflow, the offset flags every gap.
    marks[5], marks[6] = relative, -2 * relative * small / (min(rtol, 1.0) if rtol else 1.0)
    marks[7] = maxima[NEEDED] * below
    return True


@inner
def screen(sides: Any, by_steps: bool, codes: Array, marks: Array, shares: Array, flags: Array) -> Any:
    """Flags a possible new maximum, and NaN or infinity.

    From the bits of finite pairs, it returns the most steps, the largest |expected|, and a bound on the
    magnitudes whose gap it may have rounded. Those take lanes no wider than the format.
    """
    (a, e, a_bits, e_bits), real, whole = sides, marks.dtype.type, codes.dtype.type
    rtol, atol, need = marks[0], marks[1], marks[4]
    relative, offset, needed, gap = marks[5], marks[6], marks[7], marks[8]
    sign, infinity, exact = codes[0], codes[1], codes[2]
    far = size = rough = whole(0)
    for i in range(CHUNK):
        m, n = whole(a_bits[i] & ~sign), whole(e_bits[i] & ~sign)
        high, low = max(m, n), min(m, n)
        distance = whole(m + n) if whole(a_bits[i] ^ e_bits[i]) >= sign else whole(high - low)
        distance, n = (distance, n) if high < infinity else (whole(0), whole(0))
        far, size = max(far, distance), max(size, n)
        rough = max(rough, high if distance > exact else whole(0))
        g, s = abs(value_of(a[i]) - value_of(e[i])), abs(value_of(e[i]))
        share = real(distance) if by_steps else g / multiply_add(rtol, s, atol)
        bound = min(multiply_add(relative, s, offset), multiply_add(needed, s, needed), gap)
        flags[i], shares[i] = (not g <= max(bound, real(0))) | (share > need), share
    return far, size, rough


@inner
def count_outside(marks: Array, shares: Array, flags: Array) -> int:
    """Of the elements that are not flagged. Those too near their limit to tell are flagged first."""
    low, high, outside = marks[2], marks[3], i32(0)
    for i in range(len(shares)):
        flags[i] |= (shares[i] > low) & (shares[i] <= high)
        outside = i32(outside + ((shares[i] > high) & (flags[i] == 0)))
    return int(outside)


@inner
def count_flags(words: Array) -> int:
    """Eight flags to a word. No byte of the sum can overflow in 128 words."""
    total = 0
    for first in range(0, len(words), 128):
        part, run = u64(0), words[first : first + 128]
        for i in range(len(run)):
            part += run[i]
        for byte in range(8):
            total += int(i64(part >> u64(8 * byte)) & 255)
    return total
