"""The yardstick of a verdict: what rounding alone does to each element of a result."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, format_of, join_parts, widen
from ulpscope._common.result import count
from ulpscope._compare.ulp import nonfinite_mismatch

from . import thresholds
from .reference import Reference
from .truth import Truth


def _plain_sum(terms: float, precision: int) -> float:
    """About what a left-to-right sum scores."""
    return math.sqrt(terms) / 3 if precision >= thresholds.ACCUMULATOR_BITS else 0.0


def limit_for(precision: int, terms: int = 0, plain: float = 0.0) -> float:
    """The highest sound score, for a sum of `terms` or where a plain evaluation order scores `plain`."""
    # Narrow formats get less room: 16 roundings of a bfloat16 would already be a 6% error.
    base = min(thresholds.SOUND_SCORE, 2 ** (precision / 4))
    room = thresholds.PLAIN_ORDER_MARGIN * max(plain, _plain_sum(terms, precision))
    return min(max(room, base), thresholds.MOST_SOUND_SCORE)


def _some(shape: tuple[int, ...], count: int, rng: np.random.Generator) -> Array:
    mask = np.zeros(shape, bool)
    mask.flat[rng.choice(mask.size, count, replace=False) if count else []] = True
    return mask


def count_terms(inputs: Sequence[Array], change: Callable[[list[Array]], Array]) -> int:
    """About how many inputs meet in one result, from how few have to move for most results to; 0 under 64."""
    rng, most = np.random.default_rng(0), max(x.size for x in inputs)
    for terms in thresholds.TERM_COUNTS:
        if terms <= 2 * most:
            with ieee():
                steps = [
                    np.where(_some(x.shape, round(2 * x.size / terms), rng), widen(x) / 4, 0) for x in inputs
                ]
            if np.mean(np.abs(change(steps)) > 0) > 0.5:
                return terms
    return 0


def signed_error(value: Array, reference: Reference, unit: Array | float = 1.0) -> Array:
    """(value - exact) / unit, or 0 where either is not finite.

    Compute with the absolute error. In ULPs it overflows beside an exact zero, so use those only to report.
    """
    y, rounded, offset = widen(value), widen(reference.value), reference._offset

    def part(y: Array, rounded: Array, offset: Array) -> Array:
        error = np.where(np.isfinite(y - rounded), (y - rounded) / unit, y / unit - rounded / unit)
        return np.where(np.isfinite(y) & np.isfinite(rounded), error - offset * (reference._unit / unit), 0.0)

    real = part(y.real, rounded.real, offset.real)
    if "c" in (y.dtype.kind, rounded.dtype.kind):
        return join_parts(real, part(y.imag, rounded.imag, offset.imag), np.dtype(complex))
    return real


class Noise:
    """Per element, the absolute effect of one rounding of the inputs and one of the output."""

    def __init__(self, truth: Truth, reference: Reference, probes: int) -> None:
        self.truth, self.reference, self.form = truth, reference, format_of(reference.value.dtype)
        self.size = size = np.abs(widen(reference.value))
        self.base_limit = limit_for(self.form.precision)
        # A result narrower than the inputs, or from integers, may have begun by rounding them to its format.
        self.unrounded = truth.is_unrounded
        moves = np.zeros(size.shape) if self.unrounded else truth.sensitivity(probes)
        self.sensitivity = moves * max(self.form.eps / truth.form.eps, 1)
        rounding = np.maximum(size * (self.form.eps / 2), np.maximum(reference._unit / 2, math.ulp(0)))
        rounding = np.ones(size.shape) if self.unrounded else rounding + truth.inner_noise(self.form)
        self.own = self.level = self.sensitivity + rounding
        if (axes := truth.normwise_axes) is not None:
            self.level = np.broadcast_to(self.own.max(axes, keepdims=True, initial=0), size.shape)
        self.judged = reference._decided & np.isfinite(self.level)
        self.largest_ulp = float(self.form.ulp(size.max(initial=0, where=np.isfinite(size))))

    @functools.cached_property
    def others(self) -> list[Array]:
        return self.truth.other_orders(self.reference.value.dtype)

    def scores(self, value: Array, level: Array | float | None = None) -> Array:
        if self.unrounded:
            y, rounded = widen(value), widen(self.reference.value)
            return np.where(
                self.judged & ((y != rounded) & ~np.isnan(y) | nonfinite_mismatch(y, rounded)), np.inf, 0.0
            )
        y, errors = widen(value), np.abs(signed_error(value, self.reference))
        if not np.isfinite(y).all():
            # An overflow is only as wrong as the way from the exact value to the end of the range.
            to_the_end = self.form.largest - self.size + self.reference._unit
            same_sign = np.sign(y.real) == np.sign(widen(self.reference.value).real)
            overflow = np.isinf(y) & same_sign & (y.dtype.kind != "c")
            errors = np.where(np.isfinite(y), errors, np.where(overflow, to_the_end, np.inf))
        scores = errors / (self.level if level is None else level)
        return np.where(self.judged, np.where(np.isnan(scores), np.inf, scores), 0.0)

    @functools.cached_property
    def plain_score(self) -> float:
        """The highest finite score among the other evaluation orders."""
        scores = (float(self.scores(other).max(initial=0)) for other in self.others)
        modelled, least = (
            _plain_sum(terms, self.form.precision) for terms in (self.truth.terms, self.truth.least_terms)
        )
        return max(max(filter(math.isfinite, scores), default=modelled), least)

    def limit(self, score: float) -> float:
        """The highest sound score. It is raised where other orders need more, if `score` calls for that."""
        if score <= self.base_limit or self.unrounded:
            return self.base_limit
        return limit_for(self.form.precision, plain=self.plain_score)

    def _stands_out(self, value: Array, level: Array | float, factor: float) -> bool:
        if (own := self.scores(value, level).max(initial=0)) <= factor:
            return False
        others = [self.scores(other, level).max() for other in self.others]
        return bool(others) and own > factor * max(others)

    def doubt(self, value: Array, unmatched: Array, limit: float) -> str:
        """Why a low score still does not clear a side, or "" if it does."""
        if self.reference.undecided:
            return f"the exact result is not known for {count(self.reference.undecided, 'element')}"
        if self.unrounded:
            return ""
        if not self.judged.all():
            ordinary = all(x.size and np.isfinite(widen(x)).all() for x in self.truth.inputs)
            if (ordinary and not self.judged.any()) or (
                ~self.judged & (unmatched | np.isfinite(self.size))
            ).any():
                return "the exact result is itself NaN or out of range, so the error cannot be judged"
        margin = thresholds.AMPLIFIED_MARGIN * self.base_limit
        if not self.truth.cancels and self._stands_out(value, self.largest_ulp, margin):
            return (
                "the input amplifies rounding enough to excuse its error, but other algorithms lose far less"
            )
        part = self.size.max(initial=0, where=self.judged) / thresholds.COARSE_PARTS
        if self.truth.declares_jumps and self._stands_out(value, part, thresholds.COARSE_MARGIN):
            return (
                "its error is a large part of the result, and in so coarse a format rounding may cause that"
            )
        if self.truth.normwise_axes is not None:
            allowed = np.maximum(self.size * thresholds.SMALL_ELEMENT_ERROR, self.own * limit)
            if self._stands_out(value, np.where(self.size > 0, allowed, np.inf), 1):
                return "it is accurate in norm, but gets small elements wrong that other algorithms get right"
        return ""
