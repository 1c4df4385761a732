"""How far one result is from the truth, and whether rounding can account for that."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ._arrays import working_dtype
from ._backends import Outcome
from ._formats import Array, Format, coarsest, format_of, is_integer, round_to, widen
from ._ieee import ieee
from ._operators import Operator
from ._references import Reference, Truth
from ._result import Message, Result, count, figure
from ._ulp import nonfinite_mismatch

# A score is an error in units of what one rounding of the inputs and output does. docs/method.md
# gives the measurements behind these limits.
SOUND_SCORE = 16.0
MOST_SOUND_SCORE = 100.0
FAULT_FACTOR = 2.5
# A few probes settle a clear case; one near a limit gets the full number.
FEW_PROBES, FULL_PROBES = 3, 8


@dataclass(frozen=True, repr=False, eq=False)
class Accuracy(Result):
    """One side against the exact result. A figure that was not measured is NaN."""

    side: str
    status: str = "ok"
    # "sound", "faulty" or "unclear"; `reason` says why it is unclear.
    grade: str = "unclear"
    reason: str = ""
    dtype: str = ""
    max_ulp: float = math.nan
    scale_ulp: float = math.nan
    max_abs: float = math.nan
    max_rel: float = math.nan
    misrounded: float = math.nan
    bias: float = math.nan
    nonfinite_mismatches: int = 0
    worst: tuple[int, ...] | None = None
    score: float = math.nan
    sound_score: float = math.nan
    sound_ulp: float = math.nan
    amplification: float = math.nan
    notes: tuple[str, ...] = ()
    _ulps: Array | None = None
    # Set where the result is wrong in a way that already names the cause.
    _kind: str = ""
    # The format whose ULPs are counted; none for integers.
    _format: str = ""

    def _evidence(self, name_format: bool = False) -> str:
        if self._ulps is None:
            return self.reason or "not measured"
        parts = []
        if self.nonfinite_mismatches:
            parts.append(f"{self.nonfinite_mismatches:,} unmatched NaN or infinity")
        if math.isfinite(self.max_ulp) or not parts:
            unit = f"{f' {self._format}' * name_format} ULP" if self._format else ""
            parts.append(f"{figure(self.max_ulp)}{unit} from exact")
            if self.max_ulp > 8 * max(self.scale_ulp, 1):
                parts[-1] += f" ({figure(self.scale_ulp)} at the output's scale)"
        if self.grade != "sound" and self.worst:
            there = self._ulps[self.worst]
            lead = f"an unexplained {figure(there)}" if there < self.max_ulp else "worst"
            parts.append(f"{lead} at {list(self.worst)}")
        return ", ".join(parts) + (f"; {self.reason}" if self.reason else "")

    def _message(self) -> Message:
        return Message(f"{self.side} is {self.grade}: {self._evidence()}", remarks=self.notes)


def other_orders(op: Operator, inputs: tuple[Array, ...], dtype: np.dtype | None = None) -> list[Array]:
    """The operator's sound NumPy implementations. Narrow formats accumulate in float32, as kernels do."""
    dtype = op.result_dtype([x.dtype for x in inputs]) if dtype is None else dtype
    if is_integer(dtype):
        return []
    inner = dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    with ieee():
        try:
            results = [
                np.asarray(order(*(x.astype(inner) for x in inputs), **op.params)) for order in op.orders
            ]
        except np.linalg.LinAlgError:
            return []
        return [result if result.dtype == dtype else round_to(result, dtype) for result in results]


def signed_ulps(value: Array, reference: Reference) -> Array:
    """(value - exact) in ULPs of the exact value; 0 where both are the same NaN or infinity."""
    y, rounded, unit = widen(value), widen(reference.value), reference._unit

    def scaled(x: Array, y: Array) -> Array:
        error = np.where(np.isfinite(x - y), (x - y) / unit, x / unit - y / unit)
        return np.where(np.isfinite(x) & np.isfinite(y), error, 0.0)

    if y.dtype.kind == "c" or rounded.dtype.kind == "c":
        error = np.asarray(scaled(y.real, rounded.real), complex)
        error.imag = scaled(y.imag, rounded.imag)
        return error - reference._offset
    return scaled(y, rounded) - reference._offset


def _peak(x: Array, axes: int) -> Array:
    """Each element replaced by the largest over the last `axes` axes."""
    over = tuple(range(max(x.ndim - axes, 0), x.ndim))
    return np.broadcast_to(np.max(x, axis=over, keepdims=True, initial=0), x.shape)


def _base_limit(form: Format) -> float:
    """Narrow formats get less room: 16 roundings of a bfloat16 would already be a 6% error."""
    return min(SOUND_SCORE, 2 ** (form.precision / 4))


class _Scale:
    """What rounding alone does to each element of one reference."""

    def __init__(self, truth: Truth, reference: Reference, probes: int) -> None:
        self.reference, self.form = reference, format_of(reference.value.dtype)
        size = np.abs(widen(reference.value))
        self.truth = truth
        # A result narrower than the inputs, or from integers, may have begun by rounding them to its format.
        given = format_of(coarsest(*(x.dtype for x in truth.inputs)) or np.dtype(float))
        self.sensitivity = truth.sensitivity(probes) * (self.form.eps / given.eps)
        # In ULPs, so that nothing underflows beside the subnormals.
        self.own = self.sensitivity / reference._unit + np.maximum(
            size / reference._unit * self.form.eps / 2, 0.5
        )
        self.noise, axes = self.own, truth.op.normwise_axes
        if axes:
            largest = _peak(np.where(np.isfinite(size), self.own * reference._unit, np.inf), axes)
            self.noise = np.maximum(self.own, largest / reference._unit)
        self.judged = reference._decided & np.isfinite(size) & ~np.isnan(self.noise)
        if axes:
            self.judged = self.judged & np.isfinite(largest)

    @functools.cached_property
    def others(self) -> list[Array]:
        return other_orders(self.truth.op, tuple(self.truth.inputs), self.reference.value.dtype)

    def scores(self, value: Array, noise: Array | None = None) -> Array:
        errors = np.abs(signed_ulps(value, self.reference))
        y, rounded = widen(value), widen(self.reference.value)
        # An overflow is only as wrong as the way from the exact value to the end of the range.
        to_the_end = (self.form.largest - np.abs(rounded)) / self.reference._unit + 1
        overflow = np.isinf(y) & (np.sign(y.real) == np.sign(rounded.real)) & (y.dtype.kind != "c")
        errors = np.where(np.isfinite(y), errors, np.where(overflow, to_the_end, np.inf))
        scores = np.nan_to_num(errors / (self.noise if noise is None else noise), nan=np.inf, posinf=np.inf)
        return np.where(self.judged & (errors != 0), scores, 0.0)


def _limit(scale: _Scale, score: float) -> float:
    """The highest sound score: more than the base where other sound orders need more on this input."""
    base = _base_limit(scale.form)
    if score <= base:
        return base
    others = (scale.scores(other).max(initial=0) for other in scale.others)
    return float(np.clip(3 * max(filter(math.isfinite, others), default=0), base, MOST_SOUND_SCORE))


def _stands_out(value: Array, scale: _Scale, noise: Array, factor: float) -> bool:
    """Whether, measured against `noise`, this result is far worse than every other sound order."""
    if (own := scale.scores(value, noise).max(initial=0)) <= factor:
        return False
    others = [scale.scores(other, noise).max() for other in scale.others]
    return bool(others) and own > factor * max(others)


def _doubt(value: Array, scale: _Scale, unmatched: Array, ulps: Array, limit: float) -> str:
    """Why a low score still does not clear a side, or "" if it does."""
    reference = scale.reference
    size = np.abs(widen(reference.value))
    if not reference.certified:
        return f"the exact result is not known for {count(reference.undecided, 'element')}"
    overflowed = (
        size.size
        and not scale.judged.any()
        and all(np.isfinite(widen(x)).all() and x.size for x in scale.truth.inputs)
    )
    if overflowed or (~scale.judged & (unmatched | np.isfinite(size) | (ulps > limit))).any():
        return "the exact result is itself NaN or out of range, so the error cannot be judged"
    largest = scale.form.ulp(size.max(initial=0, where=scale.judged))
    if _stands_out(value, scale, largest / reference._unit, 2 * _base_limit(scale.form)):
        return "the input amplifies rounding enough to excuse its error, but other algorithms lose far less"
    if scale.truth.op.normwise_axes:
        hundredth = np.where(size > 0, np.maximum(size / reference._unit / 100, scale.own * limit), np.inf)
        if _stands_out(value, scale, hundredth, 1):
            return "it is accurate in norm, but gets small elements wrong that other algorithms get right"
    return ""


def _measure_floats(name: str, value: Array, truth: Truth, notes: list[str]) -> Accuracy:
    dtype = coarsest(value.dtype, working_dtype(tuple(truth.inputs)))
    assert dtype is not None
    reference = truth.rounded(dtype if truth.dtype.kind == "c" else format_of(dtype).dtype)
    for probes in (FEW_PROBES, FULL_PROBES):
        scale = _Scale(truth, reference, probes)
        scores = scale.scores(value)
        score, base = float(scores.max(initial=0)), _base_limit(scale.form)
        if score <= base / 2:
            break
    limit = _limit(scale, score)

    y, rounded, unit = widen(value), widen(reference.value), reference._unit
    unmatched = nonfinite_mismatch(y, rounded) & reference._decided
    finite = np.isfinite(y) & np.isfinite(rounded) & reference._decided
    signed = signed_ulps(value, reference)
    ulps = np.where(finite, np.abs(signed), np.where(unmatched, np.inf, 0.0))
    errors, size = np.where(finite, ulps * unit, 0.0), np.where(np.isfinite(rounded), np.abs(rounded), 0.0)
    largest_unit = float(scale.form.ulp(size.max(initial=0)))
    # The largest error among the elements that the grade rests on.
    bar = max(each for each in (-1, limit, limit * FAULT_FACTOR) if score > each)
    worst = np.unravel_index(np.where(scores > bar, ulps, -1).argmax(), value.shape) if value.size else None

    grade, reason, kind = "sound", "", ""
    if score > limit * FAULT_FACTOR:
        grade = "faulty"
        flushed = (y == 0) & (size < 2.0**scale.form.emin / scale.form.eps)
        kind = (
            "range" if (unmatched | flushed)[scores > limit * FAULT_FACTOR].all() or unmatched[worst] else ""
        )
    elif score > limit:
        grade, reason = (
            "unclear",
            "its error is more than sound algorithms show, but too small to prove a fault",
        )
    elif reason := _doubt(value, scale, unmatched, ulps, limit):
        grade = "unclear"
    elif truth.op.normwise_axes and scale.scores(value, scale.own).max(initial=0) > 10 * limit:
        notes.append("its small elements are accurate only relative to the largest of their matrix")
    elif score > base:
        notes.append("its error is large, but a plain evaluation order loses about as much here")
    return Accuracy(
        name,
        grade=grade,
        reason=reason,
        dtype=value.dtype.name,
        max_ulp=float(ulps.max(initial=0, where=finite)) if finite.any() or not unmatched.any() else math.inf,
        scale_ulp=float((np.where(finite, ulps, 0) * (unit / largest_unit)).max(initial=0)),
        max_abs=float(errors.max(initial=0)),
        max_rel=float(np.where(errors == 0, 0.0, errors / size).max(initial=0)),
        misrounded=float(np.mean(ulps > 0.5)) if value.size else 0.0,
        bias=float(np.mean((signed * np.conj(np.sign(rounded))).real[finite])) if finite.any() else 0.0,
        nonfinite_mismatches=int(unmatched.sum()),
        worst=None if worst is None else tuple(map(int, worst)),
        score=score,
        sound_score=limit,
        sound_ulp=math.nan if worst is None else float(limit * scale.noise[worst]),
        amplification=float(scale.sensitivity.max(initial=0, where=scale.judged) / largest_unit),
        notes=tuple(notes),
        _ulps=ulps,
        _kind=kind,
        _format=scale.form.name,
    )


def _measure_integers(name: str, value: Array, truth: Truth, notes: list[str]) -> Accuracy:
    """An integer result has no rounding to blame: it is exact, follows a convention, or is wrong."""
    results, modulus = [int(n) for n in value.ravel().tolist()], 2 ** (8 * value.itemsize)
    reference = truth.rounded(np.dtype(np.complex128 if truth.dtype.kind == "c" else np.float64))
    nearest, offsets = (
        reference.value.ravel().tolist(),
        (reference._offset * reference._unit).ravel().tolist(),
    )
    wholes = [None] * value.size if truth.dtype.kind == "c" else truth.integers()
    gaps: list[float] = []
    conventions = set()
    cuts = truth.op.truncates and all(is_integer(x.dtype) for x in truth.inputs)
    for got, whole, near, offset in zip(results, wholes, nearest, offsets, strict=True):
        if whole is not None:
            gaps.append(abs(got - whole))
            wraps = bool(whole) == got if value.dtype == bool else (got - whole) % modulus == 0
            conventions.add("" if got == whole else f"it wraps around in {value.dtype}" if wraps else "wrong")
        elif isinstance(near, float) and math.isfinite(near):
            gaps.append(abs(got - int(near) - (near - int(near)) - offset))
            below = got - int(near) - (near - int(near)) < offset
            cut = gaps[-1] <= 0.5 or (gaps[-1] < 1 and (below or near < 0))
            conventions.add("it cuts the result to an integer" if cut and cuts else "wrong")
        else:
            gaps.append(math.inf)
            conventions.add("unknown")
    ulps, size = np.array(gaps, float).reshape(value.shape), np.abs(reference.value)
    grade = "faulty" if "wrong" in conventions else "unclear" if "unknown" in conventions else "sound"
    return Accuracy(
        name,
        grade=grade,
        reason="the exact result is no real, finite number" if grade == "unclear" else "",
        dtype=value.dtype.name,
        max_ulp=float(ulps.max(initial=0)),
        scale_ulp=float(ulps.max(initial=0)),
        max_abs=float(ulps.max(initial=0)),
        max_rel=float(np.where(ulps == 0, 0.0, ulps / size).max(initial=0)),
        misrounded=float(np.mean(ulps > 0.5)) if value.size else 0.0,
        worst=tuple(map(int, np.unravel_index(ulps.argmax(), value.shape))) if value.size else None,
        notes=(*notes, *sorted(conventions - {"", "wrong", "unknown"})),
        _ulps=ulps,
        _kind="type_semantics" if conventions - {""} else "",
    )


def measure(name: str, outcome: Outcome, truth: Truth) -> Accuracy:
    """Judge one side's outcome on the inputs of `truth`."""
    value, notes = outcome.value, []
    if value is None:
        return Accuracy(name, outcome.status, reason=f"{outcome.status}: {outcome.reason}")
    if value.shape != truth.shape:
        shapes = f"its result has shape {value.shape}, but {truth.op.name} gives {truth.shape}"
        if value.squeeze().shape != tuple(n for n in truth.shape if n != 1):
            return Accuracy(name, reason=f"{shapes}; check op= and its parameters", dtype=value.dtype.name)
        value, notes = value.reshape(truth.shape), [shapes]
    with ieee():
        return (_measure_integers if is_integer(value.dtype) else _measure_floats)(name, value, truth, notes)
