"""The operations of `figures.measure`, in one loop. Maxima are taken on bits, which vectorises."""

from typing import Any

import numpy as np

from ulpscope._arrays.double_double import beyond, halves, is_moderate, two_product, two_sum
from ulpscope._arrays.formats import Array
from ulpscope._compare.difference import MARGIN, TINY
from ulpscope._compare.statistics.figures import LEAST, MOST, NO_ROOM, OUTSIDE, UNMATCHED, WITHIN

from .base import GAP, NANS, NEEDED, OUT, RANK, RELATIVE, SIZE, STEPS, UNPAIRED, f64, i64, inner, recast, u64

_FAR = u64(2**64 - 1)

for _function in (two_sum, halves, two_product, is_moderate, beyond):
    inner(_function)


@inner
def _step(size: float, form: Any) -> Any:
    """How many values of the format lie between zero and `size`, once that is rounded to it."""
    shift, half, odd, below, normal, scale, _ = form
    bits = recast(size)
    small = recast(size * scale + 2.0**52) - 0x4330000000000000
    return small if size < normal else ((bits + half + ((bits >> shift) & odd)) >> shift) - below


@inner
def _larger(bits: Any, x: float) -> Any:
    return max(bits, recast(x))


@inner
def measure(x: Array, y: Array, limit: Any, form: Any, counts: Array, maxima: Array, work: Any) -> int:
    """Returns the place of a new worst element, -1 for none, or -2 if the values are too extreme."""
    rtol, atol, ulps, by_ulps, by_steps, equal_nan = limit
    shares, ranks = work
    gap = relative = needed = size = rank = outside = unclear = special = i64(0)
    far = u64(0)
    for i in range(len(x)):
        finite = (abs(x[i]) < np.inf) & (abs(y[i]) < np.inf)
        u, v = (x[i], y[i]) if finite else (0.0, 0.0)
        g, s = abs(u - v), abs(v)
        m, n = _step(abs(u), form), _step(s, form)
        distance = u64(m) + u64(n) if (u < 0) != (v < 0) else u64(abs(m - n))
        distance = _FAR if (max(m, n) > form[6]) & (g > 0) else distance
        room = atol + rtol * s
        need = f64(distance) if by_steps else g / room if g / room < MOST else NO_ROOM * f64(distance)
        need = need if g > 0 else 0.0
        edge = (not by_steps) & (g > 0) & (not abs(g - room) > MARGIN * room + TINY)
        out = (distance > ulps if by_ulps else g > room) & (not edge)
        shares[i] = np.float32(min(need, 1e38))
        # Multiplying by a boolean keeps this loop free of branches.
        ranks[i] = -need - 0.0 if edge else OUTSIDE + need if out else max(need * WITHIN, LEAST * (g > 0))
        gap, size, far = _larger(gap, g), _larger(size, s), max(far, distance)
        relative, needed = _larger(relative, g / s if g > 0 else 0.0), _larger(needed, g / (1 + s))
        rank = _larger(rank, ranks[i])
        outside, unclear, special = outside + out, unclear + edge, special + (not finite)
    if recast(gap) == np.inf:
        return -2
    for i in range(len(x) if unclear else 0):
        if recast(ranks[i]) < 0:
            if not (is_moderate(abs(x[i])) & is_moderate(abs(y[i])) & is_moderate(rtol) & is_moderate(atol)):
                return -2
            out = beyond(x[i], y[i], rtol, atol)
            ranks[i] = OUTSIDE - ranks[i] if out else max(-ranks[i] * WITHIN, LEAST)
            outside, rank = outside + out, _larger(rank, ranks[i])
    unpaired = nans = 0
    for i in range(len(x) if special else 0):
        both = (x[i] != x[i]) & (y[i] != y[i]) & equal_nan
        lone = (not (abs(x[i]) < np.inf) & (abs(y[i]) < np.inf)) & (x[i] != y[i]) & (not both)
        ranks[i], shares[i] = (UNMATCHED, np.float32(np.inf)) if lone else (ranks[i], shares[i])
        unpaired, nans = unpaired + lone, nans + both
    for place, more in ((OUT, outside), (UNPAIRED, unpaired), (NANS, nans)):
        counts[place] += u64(more)
    counts[STEPS] = max(counts[STEPS], far)
    for place, bits in ((GAP, gap), (RELATIVE, relative), (NEEDED, needed), (SIZE, size)):
        maxima[place] = max(maxima[place], recast(bits))
    top = max(recast(rank), UNMATCHED if unpaired else 0.0)
    if top <= maxima[RANK]:
        return -1
    maxima[RANK], first = top, 0
    while ranks[first] != top:
        first += 1
    return first
