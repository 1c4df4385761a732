"""The yardstick of a verdict: what rounding alone does to each element of a result."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.blocks import blockwise, pieces
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, format_of, join_parts, widen
from ulpscope._arrays.on_device import as_array
from ulpscope._common.result import count
from ulpscope._compare.ulp import nonfinite_mismatch

from . import thresholds
from .reference import Reference
from .truth import Truth


def plain_sum(terms: float, precision: int) -> float:
    """About what a left-to-right sum scores."""
    return math.sqrt(terms) / 3 if precision >= thresholds.ACCUMULATOR_BITS else 0.0


def limit_for(precision: int, terms: int = 0, plain: float = 0.0) -> float:
    """The highest sound score, for a sum of `terms` or where a plain evaluation order scores `plain`."""
    # Narrow formats get less room: 16 roundings of a bfloat16 would already be a 6% error.
    base = min(thresholds.SOUND_SCORE, 2 ** (precision / 4))
    room = thresholds.PLAIN_ORDER_MARGIN * max(plain, plain_sum(terms, precision))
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


def signed_error(value: Array, reference: Reference) -> Array:
    """value - exact, or 0 where either is not finite."""
    parts = reference.value, reference._offset, reference._unit
    return as_array(blockwise(_error_of_block, value, *parts))


def largest_finite(sizes: Array) -> float:
    largest = float(sizes.max(initial=0))
    return largest if math.isfinite(largest) else float(sizes.max(initial=0, where=np.isfinite(sizes)))


def _lifted(x: Array, unit: Array) -> Array:
    """As `widen`, but only to float32 where a reference keeps its ULPs in that."""
    return x.astype(np.float32, copy=False) if unit.dtype == np.float32 and x.itemsize <= 4 else widen(x)


def _error_of_block(value: Array, rounded: Array, offset: Array, unit: Array) -> Array:
    y, rounded = _lifted(value, unit), _lifted(rounded, unit)
    if "c" in (y.dtype.kind, rounded.dtype.kind):
        real, imag = (
            _error_of_block(part(y), part(rounded), part(offset), unit) for part in (np.real, np.imag)
        )
        return join_parts(real, imag, np.dtype(complex))
    errors = (y - rounded) - offset * unit
    return (
        errors if np.isfinite(errors).all() else np.where(np.isfinite(y) & np.isfinite(rounded), errors, 0.0)
    )


def _pooled(sensitivity: Array) -> Array:
    """So few probes leave some elements almost unmoved by chance. Those borrow from their row."""
    some = sensitivity[..., :: sensitivity.shape[-1] // thresholds.POOLED_ELEMENTS | 1]
    usual = np.broadcast_to(np.quantile(some, 0.25, axis=-1, keepdims=True), sensitivity.shape)
    return as_array(
        blockwise(lambda own, row: np.clip(row, own, own * thresholds.MOST_POOLED), sensitivity, usual)
    )


class NoiseBlock:
    """Some elements of a reference, with their noise. A large result is graded block by block."""

    def __init__(self, noise: "Noise", *parts: Array) -> None:
        rounded, self._offset, self.unit, self._known, self.spread, *normwise = map(as_array, parts)
        self._noise, self.rounded = noise, _lifted(rounded, self.unit)
        self.size, least = np.abs(self.rounded), np.finfo(self.unit.dtype).smallest_subnormal
        # The most that one rounding moves these results.
        self.rounding = np.maximum(self.size * (noise.form.eps / 2), (self.unit / 2).clip(least, np.inf))
        self.own = np.ones(rounded.shape) if noise.unrounded else as_array(self.spread + self.rounding)
        self.level = normwise[0] if normwise else self.own
        self.judged = self._known & np.isfinite(self.level)

    def errors(self, value: Array) -> tuple[Array, Array]:
        """value - exact, and where both are finite and known. Elsewhere the error is 0."""
        y = _lifted(value, self.unit)
        signed = _error_of_block(y, self.rounded, self._offset, self.unit)
        finite = np.isfinite(y) & np.isfinite(self.rounded) & self._known
        return signed if finite.all() else np.where(finite, signed, 0), finite

    def scores(self, value: Array, errors: Array, level: Array) -> Array:
        """For the absolute `errors` of `value`."""
        y, rounded = _lifted(value, self.unit), self.rounded
        if self._noise.unrounded:
            differs = (y != rounded) & ~np.isnan(y) | nonfinite_mismatch(widen(y), widen(rounded))
            return np.where(self.judged & differs, np.inf, 0.0)
        if not np.isfinite(y).all():
            # An overflow is only as wrong as the way from the exact value to the end of the range.
            to_the_end = self._noise.form.largest - self.size + self.unit
            overflow = np.isinf(y) & (np.sign(y.real) == np.sign(rounded.real)) & (y.dtype.kind != "c")
            errors = np.where(np.isfinite(y), errors, np.where(overflow, to_the_end, np.inf))
        scores = errors / level
        if self.judged.all() and not np.isnan(scores).any():
            return as_array(scores)
        return np.where(self.judged, np.where(np.isnan(scores), np.inf, scores), 0.0)


class Noise:
    """Per element, the absolute effect of one rounding of the inputs and one of the output."""

    def __init__(self, truth: Truth, reference: Reference, probes: int) -> None:
        self.truth, self.reference, self.form = truth, reference, format_of(reference.value.dtype)
        self.base_limit = limit_for(self.form.precision)
        self.unrounded = truth.is_unrounded
        self.sensitivity = np.broadcast_to(reference._unit.dtype.type(0), truth.shape)
        if probes and not self.unrounded:
            probed = truth.probed_in(self.form)
            self.sensitivity = probed.sensitivity(probes)
            if probes < thresholds.ENOUGH_PROBES and self.sensitivity.ndim:
                self.sensitivity = _pooled(self.sensitivity)
            if self.form.eps > probed.form.eps:
                # A result narrower than the inputs, or from integers, may have begun by rounding them.
                self.sensitivity = self.sensitivity * (self.form.eps / probed.form.eps)
        inner = 0.0 if self.unrounded else truth.inner_noise(self.form)
        # All that is not the rounding of the result.
        spread = self.sensitivity + inner if np.any(inner) else self.sensitivity
        # What each `NoiseBlock` is cut from.
        self.parts = [reference.value, reference._offset, reference._unit, reference._decided, spread]
        if (axes := truth.normwise_axes) is not None:
            self.parts.append(np.broadcast_to(self.own.max(axes, keepdims=True, initial=0), truth.shape))

    def blockwise(self, function: Callable[..., Any], *arrays: Array) -> Any:
        """`function` of each `NoiseBlock` and the same elements of `arrays`, put together."""
        n = len(self.parts)
        return blockwise(lambda *x: function(NoiseBlock(self, *x[:n]), *x[n:]), *self.parts, *arrays)

    def at(self, index: Any) -> NoiseBlock:
        return NoiseBlock(self, *(x[index] for x in self.parts))

    @functools.cached_property
    def own(self) -> Array:
        """Each element's own noise, even where an algorithm is accurate only in norm."""
        return as_array(self.blockwise(lambda block: block.own))

    @property
    def level(self) -> Array:
        return self.own if self.truth.normwise_axes is None else self.parts[-1]

    def allowed(self, limit: float) -> Array:
        """Each element's largest sound error."""
        return as_array(
            self.blockwise(lambda x: np.where(x.judged, limit * x.level, np.inf).astype(x.unit.dtype))
        )

    @property
    def size(self) -> Array:
        return np.abs(widen(self.reference.value))

    @functools.cached_property
    def largest_ulp(self) -> float:
        """The ULP of the largest finite result."""
        sizes = (np.abs(_lifted(x, unit)) for x, unit in pieces(self.reference.value, self.reference._unit))
        return float(self.form.ulp(np.array(max(map(largest_finite, sizes)))))

    @functools.cached_property
    def others(self) -> list[Array]:
        return self.truth.other_orders(self.reference.value.dtype)

    def scores(self, value: Array, level: Array | float | None = None) -> Array:
        def of_block(block: NoiseBlock, y: Array, *given: Array) -> Array:
            return block.scores(y, np.abs(block.errors(y)[0]), given[0] if given else block.level)

        given = [] if level is None else [np.broadcast_to(level, value.shape)]
        return as_array(self.blockwise(of_block, value, *given))

    @functools.cached_property
    def plain_score(self) -> float:
        """The highest finite score among the other evaluation orders."""
        if not self.others and self.form.precision < thresholds.ACCUMULATOR_BITS:
            return 0.0
        scores = (float(self.scores(other).max(initial=0)) for other in self.others)
        modelled, least = (
            plain_sum(terms, self.form.precision) for terms in (self.truth.terms, self.truth.least_terms)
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
        return bool(own > factor * max(self.scores(other, level).max() for other in self.others))

    def doubt(self, value: Array, unmatched: Array, judged: Array, limit: float) -> str:
        """Why a low score still does not clear a side, or "" if it does."""
        if self.reference.undecided:
            return f"the exact result is not known for {count(self.reference.undecided, 'element')}"
        if self.unrounded:
            return ""
        if not judged.all():
            ordinary = all(x.size and np.isfinite(widen(x)).all() for x in self.truth.inputs)
            if (ordinary and not judged.any()) or (~judged & (unmatched | np.isfinite(self.size))).any():
                return "the exact result is itself NaN or out of range, so the error cannot be judged"
        if not self.others:
            return ""
        margin = thresholds.AMPLIFIED_MARGIN * self.base_limit
        if not self.truth.cancels and self._stands_out(value, self.largest_ulp, margin):
            return (
                "the input amplifies rounding enough to excuse its error, but other algorithms lose far less"
            )
        part = self.size.max(initial=0, where=judged) / thresholds.COARSE_PARTS
        if self.truth.declares_jumps and self._stands_out(value, part, thresholds.COARSE_MARGIN):
            return (
                "its error is a large part of the result, and in so coarse a format rounding may cause that"
            )
        if self.truth.normwise_axes is not None:
            allowed = np.maximum(self.size * thresholds.SMALL_ELEMENT_ERROR, self.own * limit)
            if self._stands_out(value, np.where(self.size > 0, allowed, np.inf), 1):
                return "it is accurate in norm, but gets small elements wrong that other algorithms get right"
        return ""
