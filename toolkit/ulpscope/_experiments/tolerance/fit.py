"""From the gaps seen on many draws to rtol and atol."""

import decimal
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulpscope._arrays.blocks import blockwise, pieces
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, widen
from ulpscope._compare.difference import gap
from ulpscope._compare.ulp import nonfinite_mismatch

from .planted_bugs import CAUGHT

_SIZE_SAMPLE = 64
# About this many elements of a draw are sorted at most.
_SORTED = 2048
# A float64 without this many of its last bits names an eighth of a binade.
_BIN_SHIFT = 49
# Float64 evaluates the tolerance with a rounding or two, here and in whatever runs the pasted test.
_SLACK = 1 + 2.0**-40
# The tail's slope is estimated from at least this many of the largest needs, if there are so many.
_TAIL = 8
# Fewer than these give no slope, and the largest need is doubled instead.
_LEAST_TAIL = 3
# Few draws show the body of the distribution and not its tail: their slope is 0 if the gaps tie at one ULP,
# and several times too steep by chance. So it is blended with a usual one, which has no weight from here on.
_ENOUGH = 60
_USUAL_SLOPE = 0.25
# In log width: a later shape of tolerance must win by more than sampling noise.
_CLEAR_WIN = 0.05


def _optest_divisor(sizes: Array, dtype: np.dtype) -> Array:
    """OpTest divides by |expected|, but enlarges small values first."""
    if dtype != np.float64:
        return np.where(sizes < 1e-3, 1.0, sizes)
    steps = [sizes < 1e-10, sizes == 1e-10, sizes <= 1e-8, sizes <= 1e-6]
    return np.select(steps, [1e-3, sizes, sizes * 1e4, sizes * 1e2], sizes)


def _largest_before(values: Array) -> Array:
    return np.concatenate([[0.0], np.maximum.accumulate(values)[:-1]])[: values.size]


def _may_be_records(values: Array, bins: Array) -> Array:
    """The positions of the values that exceed all those in lower bins, which takes no sorting to see."""
    bins = bins - bins.min()
    np.maximum.at(largest := np.zeros(bins.max() + 1), bins, values)
    return np.flatnonzero(values > _largest_before(largest).take(bins))


def _deciding(gaps: Array, sizes: Array) -> tuple[Array, Array]:
    """By rising size, those whose gap beats every smaller element's, and relative gap every larger one's."""
    if sizes.size > _SORTED:
        kept = _may_be_records(gaps, sizes.view(np.int64) >> _BIN_SHIFT)
        gaps, sizes = gaps[kept], sizes[kept]
    if sizes.size > _SORTED:
        kept = _may_be_records(gaps / sizes, -(sizes.view(np.int64) >> _BIN_SHIFT))
        gaps, sizes = gaps[kept], sizes[kept]
    order = np.argsort(sizes, kind="stable")
    order = order[gaps[order] > _largest_before(gaps[order])]
    relative = (gaps / sizes)[order[::-1]]
    order = order[(relative >= _largest_before(relative))[::-1]]
    return gaps[order], sizes[order]


@dataclass(frozen=True)
class Gaps:
    """One draw, cut down to the elements that can decide a tolerance."""

    gaps: Array
    sizes: Array
    # Evenly spaced order statistics of all |expected|, for judging how tight a tolerance is.
    sample: Array
    # A NaN or an infinity is unmatched, which no tolerance passes.
    hopeless: bool
    # For a gradient, the largest relative error as Paddle's OpTest defines it.
    relative: float
    # The largest gap, relative to its element or a typical one. It ranks draws before any fit.
    severity: float
    # The largest |expected|.
    peak: float

    @classmethod
    def between(cls, actual: Array, expected: Array, optest: bool = False) -> "Gaps":
        with ieee():
            a, e = actual.ravel(), expected.ravel()
            gaps, sizes = blockwise(lambda x, y: (gap(x, y), np.abs(widen(y))), a, e)
            # Only a gap that is not finite can come from an unmatched NaN or infinity.
            hopeless = not np.isfinite(gaps).all() and bool(nonfinite_mismatch(widen(a), widen(e)).any())
            return cls.of(gaps, sizes, hopeless, e.dtype if optest else None)

    @classmethod
    def of(cls, gaps: Array, sizes: Array, hopeless: bool, optest: np.dtype | None) -> "Gaps":
        """Call it within `ieee()`. `optest` is a gradient's dtype, if its relative error is wanted."""
        if not (finite := np.isfinite(gaps) & np.isfinite(sizes)).all():
            hopeless = hopeless or bool((np.isinf(gaps) & np.isfinite(sizes)).any())
            gaps, sizes = gaps[finite], sizes[finite]
        relative = 0.0 if optest is None else float((gaps / _optest_divisor(sizes, optest)).max(initial=0))
        some = np.sort(sizes[:: sizes.size // _SORTED | 1])
        step = math.ceil(some.size / _SIZE_SAMPLE) or 1
        sample, peak = some[step // 2 :: step].copy(), float(sizes.max(initial=0))
        kept = [_deciding(*each) for each in pieces(gaps, sizes)]
        gaps, sizes = kept[0] if len(kept) == 1 else _deciding(*map(np.concatenate, zip(*kept, strict=True)))
        if hopeless:
            return cls(gaps, sizes, sample, hopeless, math.inf, math.inf, peak)
        severity = float((gaps / (sizes + sample[sample.size // 2])).max()) if gaps.size else 0.0
        return cls(gaps, sizes, sample, hopeless, relative, severity, peak)


class GapTable:
    """Many draws, laid out so that any tolerance is tried on all of them at once."""

    def __init__(self, draws: Sequence[Gaps]) -> None:
        self.count = len(draws)
        self.hopeless = np.array([draw.hopeless for draw in draws], bool)
        self.peaks = np.array([draw.peak for draw in draws if draw.peak])
        self.owner = np.repeat(np.arange(self.count), [draw.gaps.size for draw in draws])
        self.gaps, self.sizes, self.sample = (
            np.concatenate([np.zeros(0), *(getattr(draw, name) for draw in draws)])
            for name in ("gaps", "sizes", "sample")
        )

    def needed(self, rtol: float, atol: float) -> Array:
        """Per draw, the factor on this tolerance that just passes it."""
        needs = np.zeros(self.count)
        with ieee():
            np.maximum.at(needs, self.owner, self.gaps / (atol + rtol * self.sizes))
        return np.where(self.hopeless, np.inf, needs)

    def failures(self, rtol: float, atol: float) -> int:
        return int((self.needed(rtol, atol) > 1).sum())

    def passes_zeros(self, rtol: float, atol: float) -> bool:
        """Whether a result of all zeros passes too often to count as caught."""
        return bool((self.peaks > atol + rtol * self.peaks).sum() < CAUGHT * self.peaks.size)


def round_up(x: float) -> float:
    """Up to two significant digits."""
    return float(decimal.Context(2, decimal.ROUND_CEILING).create_decimal(repr(float(x))))


def _extrapolate(needs: Array, rate: float) -> float:
    """The value exceeded at `rate`, taking the tail of log(need) to be exponential."""
    positive = np.sort(np.log(needs[needs > 0]))[::-1]
    if not positive.size:
        return 0.0
    tail = min(max(_TAIL, round(math.sqrt(needs.size)), math.ceil(2 * rate * needs.size)), positive.size - 1)
    if tail < _LEAST_TAIL:
        return 2 * math.exp(positive[0])
    # The slope comes from few points, so take it one standard error high.
    slope = float(np.mean(positive[:tail] - positive[tail])) * (1 + 1 / math.sqrt(tail))
    slope += (_USUAL_SLOPE - slope) * max(1 - needs.size / _ENOUGH, 0)
    fitted = positive[tail] + slope * max(math.log(tail / (needs.size * rate)), 0)
    # Never below the draws themselves, beyond the share that the rate lets fail.
    seen = positive[min(int(rate * needs.size / 2), positive.size - 1)]
    return math.exp(min(max(fitted, seen), math.log(np.finfo(float).max) - 1))


def fit(table: GapTable, rate: float) -> tuple[float, float]:
    """The tightest rtol and atol, of the shape k * (c + |y|), that about `rate` of draws will exceed.

    One that is within a factor of two of passing all zeros is chosen only if every shape is.
    """
    if not table.gaps.size:
        return 0.0, 0.0
    with ieee():
        sample = table.sample[table.sample > 0]
        sample = sample if sample.size else np.ones(1)
        typical = float(np.median(sample))
        floors = {typical * 4.0**n for n in range(-6, 3)} | set(np.quantile(sample, [0, 0.02, 0.1, 0.9, 1]))
        shapes = [(1.0, float(c)) for c in sorted(floors)] + [(0.0, typical)]
        # A purely relative tolerance is only safe if results stay away from zero.
        if table.sample.min() > 0 and table.sizes.min() > 0:
            shapes.insert(0, (1.0, 0.0))
        best, result = (True, math.inf), (math.inf, math.inf)
        for rtol, atol in shapes:
            needs = table.needed(rtol, atol)[~table.hopeless]
            if not np.isfinite(needs).all():
                continue
            if (k := _extrapolate(needs, rate) * _SLACK) == 0:
                return 0.0, 0.0
            # The geometric mean of the limit.
            width = math.log(k) + float(np.mean(np.log(atol + rtol * sample)))
            limits = round_up(k * rtol), round_up(k * atol)
            # Without the margin, an rtol just under 1 would win by catching zeros and little else.
            blind = table.passes_zeros(2 * limits[0], 2 * limits[1])
            if (blind, width + _CLEAR_WIN) < best:
                best, result = (blind, width), limits
        return result


def fit_relative(draws: Sequence[Gaps], rate: float) -> float:
    """The max_relative_error that about `rate` of draws will exceed."""
    needs = np.array([draw.relative for draw in draws])
    return round_up(_extrapolate(needs[np.isfinite(needs)], rate) * _SLACK)


def misses(failures: int, draws: int, rate: float | None) -> bool:
    """More failures than the rate gives, by over one standard deviation."""
    return rate is not None and failures > rate * draws + math.sqrt(rate * draws)


def rate_bound(failures: int, draws: int, confidence: float = 0.95) -> float:
    """The one-sided Clopper-Pearson upper bound on a rate."""
    from scipy.special import betaincinv

    return 1.0 if failures >= draws else float(betaincinv(failures + 1, draws - failures, confidence))
