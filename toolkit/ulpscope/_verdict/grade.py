"""Grades one result against a truth: sound, unclear or faulty."""

import dataclasses
import math
from collections import Counter
from typing import Any

import numpy as np

from ulpscope._arrays.blocks import LARGE, blockwise
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, format_of, is_integer, keep_bits, widen
from ulpscope._arrays.on_device import beside
from ulpscope._common import progress
from ulpscope._common.result import count
from ulpscope._compare.ulp import nonfinite_mismatch
from ulpscope._interpreters.watch import is_quantised
from ulpscope._references.noise import Noise, NoiseBlock
from ulpscope._references.norms import Norms, norms_of
from ulpscope._references.thresholds import PLAIN_ORDER_MARGIN
from ulpscope._references.truth import Truth
from ulpscope._sides.side import Outcome

from . import thresholds
from .accuracy import Accuracy
from .integers import measure_integers
from .terms import Cause

_EXCUSES = {
    Cause.NON_UNIQUE: "it breaks an exact tie the other way, which is as valid",
    Cause.ILL_CONDITIONED: "the result jumps within rounding of this input, and it lands on the other side",
}


class _Errors:
    """One result's figures. They are gathered block by block, and only the ULPs are kept whole."""

    def __init__(self, value: Array, noise: Noise) -> None:
        self._maxima, self._outwards, self._signed, self.misrounded = np.zeros(4), 0.0, 0, 0
        self._is_ordinary = True
        self.ulps = noise.blockwise(self._of_block, value)
        self.finite = self.judged = np.broadcast_to(True, value.shape)
        if not self._is_ordinary:
            self.finite, self.judged = noise.blockwise(
                lambda block, y: (block.errors(y)[1], block.judged), value
            )
        self.max_abs, self.max_rel, self.score, self.max_noise = map(float, self._maxima)
        self.bias = self._outwards / max(self._signed, 1)
        self.unmatched, reference = np.zeros(value.shape, bool), noise.reference
        if self._is_ordinary or self.finite.all():
            self.max_ulp = float(self.ulps.max(initial=0))
            return
        differs = blockwise(lambda y, x: nonfinite_mismatch(widen(y), widen(x)), value, reference.value)
        self.unmatched = differs & reference._decided
        has_figure = self.finite.any() or not self.unmatched.any()
        self.max_ulp = float(self.ulps.max(initial=0, where=self.finite)) if has_figure else math.inf
        self.ulps = np.where(self.unmatched, np.inf, self.ulps)
        self.misrounded += int(np.count_nonzero(self.unmatched))

    def _of_block(self, block: NoiseBlock, y: Array) -> Array:
        signed, finite = block.errors(y)
        errors, size = np.abs(signed), block.size if finite.all() else np.where(finite, block.size, 0)
        maxima = [
            errors.max(initial=0),
            np.fmax.reduce(errors / size, None, initial=0),
            block.scores(y, errors, block.level).max(initial=0),
            (block.level if block.judged.all() else block.level[block.judged]).max(initial=0),
        ]
        self._maxima = np.maximum(self._maxima, maxima)
        outwards, counted = (signed / block.unit * (block.rounded.conj() / size)).real, size != 0
        self._signed += int(np.count_nonzero(counted))
        self._outwards += float((outwards if counted.all() else np.where(counted, outwards, 0)).sum())
        ulps = errors / block.unit
        self.misrounded += int(np.count_nonzero(ulps > 0.5))
        self._is_ordinary &= bool(finite.all() and block.judged.all())
        return ulps


def _by_score(value: Array, noise: Noise, errors: _Errors, limit: float) -> tuple[str, str, list[str]]:
    """The grade, the reason if that is "unclear", and notes."""
    notes, score = [], errors.score
    if not noise.unrounded and noise.base_limit < score < PLAIN_ORDER_MARGIN * noise.plain_score:
        notes.append("a plain evaluation order, such as a left-to-right sum, loses about as much here")
    if score > limit * thresholds.FAULT_FACTOR:
        return "faulty", "", notes
    if score > limit:
        reason = "its error is more than sound algorithms show, but too small to prove a fault"
        return "unclear", reason, notes
    if reason := noise.doubt(value, errors.unmatched, errors.judged, limit):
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


def _is_settled(errors: _Errors, norms: Norms, noise: Noise, probes: int) -> bool:
    """Whether more probes could not change the grade."""
    is_narrow, limit = noise.form.precision <= thresholds.NARROW_BITS, noise.base_limit
    score = errors.score
    is_small = norms.excess <= (thresholds.SOUND_NORM if is_narrow else thresholds.WIDE_SOUND_NORM)
    if noise.truth.probes[0]:
        # Probes are cheap here. A few may overstate the noise, so a side near its limit gets more.
        return score <= limit / 2 and is_small
    if not probes:
        return score <= limit and is_small
    # More probes hardly change a norm, and an unclear score counts only at the scale of the whole result.
    is_excused = score <= limit * thresholds.FAULT_FACTOR and errors.max_abs <= limit * noise.level.max()
    return is_excused or norms.excess > thresholds.GROSS_NORM[is_narrow]


def _fault_notes(
    value: Array, noise: Noise, errors: _Errors, decisive: Array, worst: Any
) -> tuple[bool, list[str]]:
    """Whether a faulty result has left the range of its format, and notes on it."""
    tiny, rounded = 2.0 ** (noise.form.emin + 1), noise.reference.value
    flushed = blockwise(lambda y, x: (widen(y) == 0) & (np.abs(widen(x)) < tiny), value, rounded)
    if (errors.unmatched | flushed)[decisive].all() or errors.unmatched[worst]:
        others = count(n := int((decisive & errors.finite & ~flushed).sum()), "finite element")
        return True, [f"besides, it is faulty at {others}, which may have another cause"] if n else []
    if noise.form.precision > thresholds.NARROW_BITS:
        some = np.flatnonzero(errors.finite)[:: value.size // LARGE + 1]
        if short := _held_by(widen(value.ravel()[some]), widen(rounded.ravel()[some])):
            return False, [
                f"all its values fit {short}, so they were held in such a format, or are small differences"
            ]
    return False, []


def _measure_floats(name: str, value: Array, truth: Truth, notes: list[str]) -> Accuracy:
    reference = truth.rounded(truth.dtype_for(value.dtype))
    resident = beside(reference.value, value)
    for probes in truth.probes:
        progress.step("grading")
        noise = errors = None  # these are large, and the next ones replace them
        noise = Noise(truth, reference, probes)
        errors = _Errors(resident, noise)
        norms = norms_of(resident, noise, errors.max_noise) if errors.max_abs else Norms()
        if _is_settled(errors, norms, noise, probes):
            break
    assert noise is not None and errors is not None
    score, ulps = errors.score, np.asarray(errors.ulps)
    limit = noise.limit(score)
    # The elements that the grade rests on, and the largest error among them.
    decisive, suspect, counted = np.broadcast_to(True, value.shape), np.broadcast_to(False, value.shape), ulps
    if score > limit:
        scores, proof = np.asarray(noise.scores(value)), limit * thresholds.FAULT_FACTOR
        decisive, suspect = scores > (proof if score > proof else limit), scores > limit
        counted = np.where(decisive, ulps, -1)
    worst, sound_ulp = None, math.nan
    if value.size:
        worst = np.unravel_index(counted.argmax(), value.shape)
        if not noise.unrounded:
            sound_ulp = float(limit * noise.at(worst).level / reference._unit[worst])
    grade, reason, remarks = _by_score(value, noise, errors, limit)
    out_of_range, more = (
        _fault_notes(value, noise, errors, decisive, worst) if grade == "faulty" else (False, [])
    )
    allowed = None
    if grade != "sound":
        allowed = np.zeros(value.shape) if noise.unrounded else np.asarray(noise.allowed(limit))
    return Accuracy(
        name,
        grade=grade,
        reason=reason,
        dtype=value.dtype.name,
        max_ulp=errors.max_ulp,
        scale_ulp=errors.max_abs / noise.largest_ulp,
        max_abs=errors.max_abs,
        max_rel=errors.max_rel,
        misrounded=errors.misrounded / max(value.size, 1),
        bias=errors.bias,
        nonfinite_mismatches=int(np.count_nonzero(errors.unmatched)),
        worst=None if worst is None else tuple(map(int, worst)),
        score=score,
        sound_score=limit,
        sound_ulp=sound_ulp,
        amplification=float(noise.sensitivity.max(initial=0, where=errors.judged) / noise.largest_ulp)
        if probes
        else math.nan,
        notes=(*notes, *remarks, *more),
        _ulps=ulps,
        _decisive=decisive,
        _suspect=suspect,
        _allowed=allowed,
        _norms=norms,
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
        _norms=rest._norms,
        _jumps=np.asarray(np.abs(widen(value[beyond])) > np.abs(truth.values()[beyond])),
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


def is_surprising(result: np.dtype, working: np.dtype, declared: str | None) -> bool:
    """Whether a result's dtype deserves a note. `declared` is `Operator.result`, or None for a function."""
    if declared:
        return result.name != declared
    if not (is_integer(result) or is_integer(working)):
        return format_of(result) is not format_of(working) and not is_quantised(working)
    # A function may well give indices or truth values.
    is_usual = declared is None and is_integer(result) and (result.kind == "b" or not is_integer(working))
    return result != working and not is_usual
