"""Whether two references, each for one side's own formula, are the same function here."""

import enum
import itertools
from dataclasses import dataclass

import numpy as np

from ulpscope._arrays.blocks import blockwise, pieces
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, Format, format_of, is_integer, widen
from ulpscope._common.result import count
from ulpscope._compare.ulp import nonfinite_mismatch

from . import thresholds
from .inferred import Inferred, Promoted, Replayed
from .noise import Noise, largest_finite, limit_for
from .truth import Truth


class Divergence(enum.Enum):
    """What lies behind a difference between two references."""

    FORMULA = enum.auto()
    # Any nearby input ends it.
    TIE = enum.auto()
    # It is rounding that a promoted run has kept.
    NOISE = enum.auto()


@dataclass(frozen=True)
class Split:
    """Where two references differ."""

    kind: Divergence
    where: Array
    values: tuple[Array, Array]
    # In a tie, the values at a nearby input.
    nearby: Array | None = None

    @property
    def largest(self) -> float:
        with ieee():
            gaps = np.abs(self.values[0] - self.values[1])[self.where]
        return float(np.where(np.isnan(gaps), np.inf, gaps).max())

    def describe(self, dtype: np.dtype | None) -> str:
        with ieee():
            sizes = np.abs(self.values[1])
            share = self.largest / (float(sizes.max(initial=0, where=np.isfinite(sizes))) or 1)
        amount = f"up to {self.largest:.2g} ({share:.2g} of the largest result)"
        text = (
            f"in high precision {int(self.where.sum()):,} of {count(self.where.size, 'element')} still "
            f"differ, by {amount if np.isfinite(share) else 'a NaN or infinity'}"
        )
        if self.kind is Divergence.TIE:
            return f"{text}; they agree at nearby inputs, so they differ in the rule for exactly these values"
        if dtype and share < 2 * format_of(dtype).eps:
            return f"{text}; that is within {dtype}'s rounding, so a tolerance may well hide it"
        return text


def has_no_rounding(truth: Truth) -> bool:
    """A promoted run may keep a cast that was not seen."""
    return not isinstance(truth, Promoted) or (truth.formula.watch.thorough and not truth.has_lost_digits)


def _weights(truth: Truth) -> set[tuple[float, float]]:
    return truth.formula.observed.weights if isinstance(truth, Inferred) else set()


def _bar(one: Truth, other: Truth, form: Format) -> float:
    """In roundings of `form`. Constants may be rounded to float32, and weights to their own format."""
    limit = limit_for(form.precision)
    weights = max((eps for eps, _ in _weights(one) ^ _weights(other)), default=0) / form.eps
    # A replay keeps constants as the function rounds them.
    replayed = any(isinstance(truth, Replayed) for truth in (one, other)) and not isinstance(one, Promoted)
    if replayed or form is FLOATS["float64"]:
        return limit * max(weights, 1)
    return max(limit * weights, thresholds.CONSTANT_ROUNDINGS * FLOATS["float32"].eps / form.eps)


def _shaken(truth: Truth, amount: float, zeros: bool, seed: int = 0) -> list[Array]:
    rng, whole = np.random.default_rng(seed), all(is_integer(x.dtype) for x in truth.inputs)
    steps = []
    for x in truth.inputs:
        wide = np.where(np.isfinite(widen(x)), widen(x), 0)
        sizes = np.where(wide == 0, float(np.abs(wide).max(initial=0)) or 1.0, wide) if zeros else wide
        step = np.asarray(sizes * amount * rng.uniform(-1, 1, x.shape))
        # Beside floats, integers may be indices.
        steps.append(np.zeros_like(step) if is_integer(x.dtype) and not whole else step)
    return steps


def _gaps(a: Array, b: Array) -> Array:
    return np.where(nonfinite_mismatch(a, b), np.inf, np.nan_to_num(np.abs(a - b), nan=0, posinf=np.inf))


def _are_close(a: Array, b: Array, share: float) -> bool:
    return bool((np.abs(a - b) <= np.abs(a) * share).all() and np.isfinite(a).all())


def _largest(x: Array) -> float:
    return max(largest_finite(np.abs(part)) for (part,) in pieces(x))


def _at_a_jump(one: Truth, other: Truth, gaps: Array, where: Array) -> tuple[Divergence, Array] | None:
    """If tiny steps close every gap: whether that is a tie or noise, and the values after such a step.

    Rules for a tie agree at every nearby input. Where float64's own rounding decides a jump, only at some.
    """
    values, closings, openings = (one.values(), other.values()), [], []
    nearby = np.full(gaps.shape, np.nan)
    for seed in range(thresholds.TIE_TRIES):
        with ieee():
            steps = _shaken(one, thresholds.TIE_STEP, zeros=True, seed=seed)
        near = one.moved(steps), other.moved(steps)
        with ieee():
            limit = np.minimum(gaps[where], np.finfo(float).max) / thresholds.TIE_SHRINK
            is_open = _gaps(near[0][where], near[1][where]) >= limit
            # A step may leave the function's domain, and then says nothing.
            closings.append(~is_open & np.isfinite(near[0][where]))
            openings.append(is_open)
            nearby = np.where(np.isfinite(near[0]), near[0], nearby)
            moves = (_gaps(*pair).max() for pair in zip(near, values, strict=True))
            if not seed and not max(moves) > limit.min():
                return None
    if not np.any(closings, axis=0).all():
        return None
    if not np.any(openings):
        return Divergence.TIE, nearby
    return (Divergence.NOISE, nearby) if np.isfinite(gaps[where]).all() else None


def split_of(one: Truth, other: Truth, dtype: np.dtype | None) -> Split | None:
    """None if they agree wherever both are known. `dtype` is the format in which the sides compute."""
    with ieee():
        a, b = one.values(), other.values()
        whole = dtype is None or (is_integer(one.dtype) and is_integer(other.dtype))
        form = format_of(np.dtype(float) if dtype is None else dtype)
        bar = 0.0 if whole else _bar(one, other, form)
        if all(_are_close(x, y, bar * form.eps / 4) for x, y in pieces(a, b)):
            return None
        judged = one.known & other.known

        # Below this, a gap may be what float64 itself has lost by cancelling.
        is_promoted = any(isinstance(truth, Promoted) for truth in (one, other))
        floor = thresholds.PROMOTED_FLOOR * _largest(a) if is_promoted and not whole else 0.0

        def measured(a: Array, b: Array, judged: Array) -> tuple[Array, Array, Array]:
            """The gaps, the sizes, and one rounding of those."""
            size = np.nan_to_num(np.minimum(np.abs(a), np.abs(b)), posinf=0)
            gaps = _gaps(a, b)
            return (
                np.where(judged & (gaps > floor), gaps, 0),
                size,
                np.maximum(size * form.eps / 2, 2.0**form.least),
            )

        def is_apart(a: Array, b: Array, judged: Array) -> bool:
            gaps, _, rounding = measured(a, b, judged)
            return bool((gaps > bar * rounding).any())

        if not any(itertools.starmap(is_apart, pieces(a, b, judged))):
            return None
        # What follows explains a difference, and is kept with the verdict.
        a, b, judged = map(np.asarray, (a, b, judged))
        gaps, size, rounding = blockwise(measured, a, b, judged)
        where = np.asarray(gaps > bar * rounding)
        may_be_tie = (gaps[where] > max(float(size.max()), 1.0) * thresholds.LEAST_TIE_GAP).all()
    if may_be_tie and (jump := _at_a_jump(one, other, gaps, where)):
        kind, nearby = jump
        return Split(kind, where, (a, b), nearby if kind is Divergence.TIE else None)
    with ieee():
        gain = 1.0
        if not whole:
            reference = one.rounded(np.result_type(form.dtype, "c8") if one.dtype.kind == "c" else form.dtype)
            level = np.fmax(Noise(one, reference, next(filter(None, one.probes))).level, rounding)
            if not (where := np.asarray(where & ((gaps > bar * level) | np.isinf(gaps)))).any():
                return None
            gain = float(np.median((level / rounding)[where]))
        if not is_promoted or np.isinf(gaps).any():
            return Split(Divergence.FORMULA, where, (a, b))
        # Rounding that a promoted run has kept changes with the inputs' low bits; a formula's gap does not.
        relative = float(np.median((gaps / np.maximum(size, gaps))[where]))
        amount = float(np.clip(thresholds.SHAKE_GAIN * relative / gain, *thresholds.SHAKE_RANGE))
        steps = _shaken(one, amount, zeros=False)
    again = one.moved(steps) - other.moved(steps)
    with ieee():
        stays = np.median((np.abs(again - (a - b)) / gaps)[where]) < thresholds.STABLE_ERROR
    return Split(Divergence.FORMULA if stays else Divergence.NOISE, where, (a, b))
