"""Grades one result against a truth: sound, unclear or faulty."""

import dataclasses
import math
from collections import Counter

import numpy as np

from ulpscope._arrays.convert import working_dtype
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, coarsest, format_of, is_integer, keep_bits, widen
from ulpscope._common.result import count
from ulpscope._compare.ulp import nonfinite_mismatch
from ulpscope._references.noise import Noise, signed_error
from ulpscope._references.thresholds import PLAIN_ORDER_MARGIN
from ulpscope._references.truth import Truth
from ulpscope._sides.side import Inputs, Outcome, Side

from . import thresholds
from .accuracy import Accuracy
from .drift import checked_for_drift
from .integers import measure_integers
from .terms import Cause

_EXCUSES = {
    Cause.NON_UNIQUE: "it breaks an exact tie the other way, which is as valid",
    Cause.ILL_CONDITIONED: "the result jumps within rounding of this input, and it lands on the other side",
}


def _by_score(
    value: Array, noise: Noise, score: float, limit: float, unmatched: Array
) -> tuple[str, str, list[str]]:
    """The grade, the reason if that is "unclear", and notes."""
    notes = []
    if not noise.unrounded and noise.base_limit < score < PLAIN_ORDER_MARGIN * noise.plain_score:
        notes.append("a plain evaluation order, such as a left-to-right sum, loses about as much here")
    if score > limit * thresholds.FAULT_FACTOR:
        return "faulty", "", notes
    if score > limit:
        reason = "its error is more than sound algorithms show, but too small to prove a fault"
        return "unclear", reason, notes
    if reason := noise.doubt(value, unmatched, limit):
        return "unclear", reason, notes
    normwise = noise.truth.normwise_axes is not None
    if normwise and noise.scores(value, noise.own).max(initial=0) > thresholds.SMALL_ELEMENT_NOTE * limit:
        notes.append("its small elements are accurate only relative to the largest of their matrix")
    return "sound", "", notes


def _held_by(values: Array, exact: Array) -> str:
    """A narrow format whose digits suffice for many different `values`, but not for the exact ones."""
    for name in ("bfloat16", "float16"):
        held = [keep_bits(x, FLOATS[name].precision) == x for x in (values, exact)]
        if held[0].all() and values.size >= thresholds.LEAST_SHORT_VALUES and held[1].mean() < 0.5:
            # Whole numbers and a few repeated values are short for other reasons.
            varied = np.unique(values).size >= thresholds.LEAST_DISTINCT_VALUES and (values.real % 1).any()
            return name if varied else ""
    return ""


def _measure_floats(name: str, value: Array, truth: Truth, notes: list[str]) -> Accuracy:
    dtype = coarsest(value.dtype, working_dtype(tuple(truth.inputs)))
    assert dtype is not None
    reference = truth.rounded(dtype if truth.dtype.kind == "c" else format_of(dtype).dtype)
    for probes in truth.probes:
        noise = Noise(truth, reference, probes)
        scores = noise.scores(value)
        if (score := float(scores.max(initial=0))) <= noise.base_limit / 2:
            break
    limit = noise.limit(score)

    y, rounded = widen(value), widen(reference.value)
    unmatched = nonfinite_mismatch(y, rounded) & reference._decided
    finite = np.isfinite(y) & np.isfinite(rounded) & reference._decided
    signed = signed_error(value, reference, reference._unit)
    ulps = np.where(finite, np.abs(signed), np.where(unmatched, np.inf, 0.0))
    errors = np.where(finite, np.abs(signed_error(value, reference)), 0.0)
    outwards = np.asarray(signed * (np.conj(rounded) / noise.size)).real[finite & (rounded != 0)]
    # The elements that the grade rests on, and the largest error among them.
    decisive = scores > max(bar for bar in (-1, limit, limit * thresholds.FAULT_FACTOR) if score > bar)
    worst = np.unravel_index(np.where(decisive, ulps, -1).argmax(), value.shape) if value.size else None
    grade, reason, remarks = _by_score(value, noise, score, limit, unmatched)
    flushed = (y == 0) & (noise.size < 2.0 ** (noise.form.emin + 1))
    out_of_range = grade == "faulty" and ((unmatched | flushed)[decisive].all() or unmatched[worst])
    if out_of_range and (others := int((decisive & finite & ~flushed).sum())):
        remarks.append(
            f"besides, it is faulty at {count(others, 'finite element')}, which may have another cause"
        )
    elif (
        grade == "faulty"
        and noise.form.precision > thresholds.NARROW_BITS
        and (short := _held_by(y[finite], rounded[finite]))
    ):
        remarks.append(f"all its values fit {short}, so they were probably held in such a format")
    return Accuracy(
        name,
        grade=grade,
        reason=reason,
        dtype=value.dtype.name,
        max_ulp=float(ulps.max(initial=0, where=finite)) if finite.any() or not unmatched.any() else math.inf,
        scale_ulp=float(
            np.abs(signed_error(value, reference, noise.largest_ulp)).max(initial=0, where=finite)
        ),
        max_abs=float(errors.max(initial=0)),
        max_rel=float(np.where(errors == 0, 0.0, errors / noise.size).max(initial=0)),
        misrounded=float(np.mean(ulps > 0.5)) if value.size else 0.0,
        bias=float(outwards.mean()) if outwards.size else 0.0,
        nonfinite_mismatches=int(unmatched.sum()),
        worst=None if worst is None else tuple(map(int, worst)),
        score=score,
        sound_score=limit,
        sound_ulp=math.nan
        if worst is None or noise.unrounded
        else float(limit * noise.level[worst] / reference._unit[worst]),
        amplification=float(noise.sensitivity.max(initial=0, where=noise.judged) / noise.largest_ulp),
        notes=(*notes, *remarks),
        _ulps=ulps,
        _decisive=decisive,
        _suspect=scores > limit,
        _allowed=np.zeros(value.shape)
        if noise.unrounded
        else np.where(noise.judged, limit * noise.level, np.inf),
        _cause=Cause.RANGE if out_of_range else None,
        _format=noise.form.name,
    )


def _measured(name: str, value: Array, truth: Truth, notes: list[str]) -> Accuracy:
    return (measure_integers if is_integer(value.dtype) else _measure_floats)(name, value, truth, notes)


def _excused(accuracy: Accuracy, value: Array, truth: Truth) -> Accuracy:
    """Grade again without the elements at which the result jumps, and either side of the jump is sound."""
    assert accuracy._suspect is not None
    form = FLOATS[accuracy._format] if accuracy._format else truth.form
    settled, causes = value.copy(), Counter[Cause]()
    if (beyond := truth.jumps_to(value, accuracy._suspect)).any():
        causes[Cause.ILL_CONDITIONED] = int(beyond.sum())
        settled[beyond] = truth.rounded().value[beyond]
    for index in map(tuple, np.argwhere(accuracy._suspect).tolist() if truth.declares_jumps else ()):
        got = widen(np.asarray(value[index])).item()
        if cause := truth.excuse(index, got, form):
            causes[Cause(cause)] += 1
            settled[index] = truth.rounded().value[index]
    if not causes:
        return accuracy
    rest = _measured(accuracy.side, settled, truth, [])
    grade, reason, kind = rest.grade, rest.reason, rest._cause
    if grade == "sound" and Cause.UNDECIDED in causes:
        grade, reason = "unclear", "it differs only where the exact result jumps, which proves nothing"
    elif grade == "sound":
        kind = max(causes)
    notes = [f"{_EXCUSES[cause]} ({count(n, 'element')})" for cause, n in causes.items() if cause in _EXCUSES]
    return dataclasses.replace(
        accuracy,
        grade=grade,
        reason=reason,
        score=rest.score,
        worst=rest.worst if rest.grade != "sound" else accuracy.worst,
        notes=(*accuracy.notes, *notes),
        _decisive=rest._decisive,
        _cause=kind,
    )


def fits(value: Array, shape: tuple[int, ...]) -> bool:
    """Whether it has that shape, but for axes of length 1."""
    return value.squeeze().shape == tuple(n for n in shape if n != 1)


def measure(name: str, outcome: Outcome, truth: Truth) -> Accuracy:
    """Judge one side's outcome on the inputs of `truth`."""
    value, notes = outcome.value, []
    if value is None:
        reason = outcome.reason if outcome.status == "ok" else f"{outcome.status}: {outcome.reason}"
        return Accuracy(name, outcome.status, reason=reason)
    if value.shape != truth.shape:
        shapes = f"its result has shape {value.shape}, but {truth.name} gives {truth.shape}"
        if not fits(value, truth.shape):
            return Accuracy(name, reason=f"{shapes}; check op= and its parameters", dtype=value.dtype.name)
        value, notes = value.reshape(truth.shape), [shapes]
    with ieee():
        accuracy = _measured(name, value, truth, notes)
        jumps = truth.declares_jumps or truth.is_inferred
        return _excused(accuracy, value, truth) if jumps and accuracy.grade != "sound" else accuracy


def grade(
    side: Side, outcome: Outcome, inputs: Inputs, truth: Truth, is_meant: bool = True, drift: bool = True
) -> Accuracy:
    """As `measure`, and then by the errors' direction. `is_meant` is false for a side's own formula."""
    accuracy = measure(side.label, outcome, truth)
    if not drift or outcome.value is None or side.is_exact:
        return accuracy
    return checked_for_drift(accuracy, outcome.value, truth, side if is_meant else None, inputs)


def is_surprising(result: np.dtype, working: np.dtype, declared: str | None) -> bool:
    """Whether a result's dtype deserves a note. `declared` is `Operator.result`, or None for a function."""
    if declared:
        return result.name != declared
    if not (is_integer(result) or is_integer(working)):
        return format_of(result) is not format_of(working)
    # A function may well give indices or truth values.
    is_usual = declared is None and is_integer(result) and (result.kind == "b" or not is_integer(working))
    return result != working and not is_usual
