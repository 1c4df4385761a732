"""Faults too small for any limit on the largest error: in a narrow format they show as a drift."""

import dataclasses
import math

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, Format, format_of, widen
from ulpscope._common.result import percent
from ulpscope._references.agreement import Divergence, split_of
from ulpscope._references.inferred import Candidates
from ulpscope._references.truth import Truth
from ulpscope._sides.side import Inputs, Side

from . import thresholds
from .accuracy import Accuracy
from .terms import Cause, Symptom


def _outwards(value: Array, exact: Array, form: Format) -> tuple[Array, Array]:
    """The errors in ULPs away from zero, and which are usable."""
    errors = np.asarray((value - exact) * np.sign(exact) / form.ulp(np.nan_to_num(exact)))
    is_normal = (np.abs(exact) >= 2.0**form.emin) & (np.abs(exact) < form.largest)
    return errors, np.asarray(is_normal & (np.abs(errors) < thresholds.UNCANCELLED_ULP))


def truncation(value: Array, exact: Array, form: Format) -> str:
    """The evidence that `value` was cut towards zero instead of rounded, if there is any."""
    errors, usable = _outwards(value, exact, form)
    exact, distinct = np.unique(np.abs(exact)[usable], return_index=True)
    errors = errors[usable][distinct]
    rounds_up = exact / form.ulp(exact) % 1 > 0.5
    cut = (errors <= thresholds.CUT_SLACK) & (errors > -1 - thresholds.CUT_SLACK)
    mantissas = 2 * np.frexp(exact)[0]
    mostly_cut = rounds_up.sum() >= thresholds.LEAST_ROUNDING_UP and cut.mean() >= thresholds.CUT_SHARE
    if mostly_cut and not abs(np.corrcoef(errors, mantissas)[0, 1]) > thresholds.MANTISSA_CORRELATION:
        return f"{percent(float(cut.mean()))} of its results are the exact value cut towards zero"
    if errors.size < thresholds.LEAST_DRIFTING or -errors.mean() < thresholds.TRUNCATION_MEAN:
        return ""
    design = np.stack([np.ones(errors.size), mantissas], axis=1)
    if mantissas.std() < thresholds.MANTISSA_SPREAD:
        return ""
    (level, _), spread = np.linalg.lstsq(design, errors)[0], errors.std()
    doubt = spread * math.sqrt(np.linalg.inv(design.T @ design)[0, 0])
    low, high = thresholds.TRUNCATION_LEVELS
    if low < -level < high and -level > thresholds.SIGMAS * doubt:
        return f"its results lie {-errors.mean():.2f} ULP towards zero on average, whatever their digits"
    return ""


def _drift(value: Array, exact: Array, form: Format) -> float:
    """The mean error if it is significant, counting that elements along an axis may share a rounding."""
    errors, usable = _outwards(value, exact, form)
    if np.unique(np.abs(exact)[usable]).size < thresholds.LEAST_DRIFTING:
        return 0.0
    n, mean = int(usable.sum()), float(errors[usable].mean())
    rest, doubts = np.where(usable, errors - mean, 0), []
    for axes in [(), *range(errors.ndim), tuple(range(1, errors.ndim))]:
        if (groups := rest.sum(axes)).size >= thresholds.LEAST_GROUPS:
            doubts.append(math.sqrt((groups**2).sum() * groups.size / (groups.size - 1)) / n)
    return mean if abs(mean) > max(thresholds.SIGMAS * max(doubts), thresholds.LEAST_DRIFT) else 0.0


def checked_for_drift(
    accuracy: Accuracy, value: Array, truth: Truth, side: Side | None, inputs: Inputs
) -> Accuracy:
    """`side` is given if it may compute another formula than `truth`, and is then run in float64."""
    form = FLOATS.get(accuracy._format)
    if not form or form.precision > thresholds.NARROW_BITS or accuracy.grade == "faulty":
        return accuracy
    if truth.is_unrounded or "c" in (value.dtype.kind, truth.dtype.kind):
        return accuracy
    value = value.reshape(truth.shape)
    with ieee():
        cut = truncation(widen(value), truth.values(), form)
    if cut and format_of(value.dtype).precision <= thresholds.NARROW_BITS:
        step = "Round to nearest when storing; dropping the low bits biases every element."
        symptom = Symptom("truncating store", cut, step, Cause.PRECISION_LOSS)
        return dataclasses.replace(
            accuracy, grade="faulty", reason="", _cause=symptom.cause, _symptom=symptom
        )
    if side is None or side.source:
        return accuracy
    if (promoted := Candidates(side, inputs, value).promoted if side.wrt is None else None) is None:
        with ieee():
            drift = _drift(widen(value), truth.values(), form)
        if drift and accuracy.grade == "sound":
            reason = f"its results drift by {drift:+.2g} ULP, and it cannot be run in float64 to see why"
            return dataclasses.replace(accuracy, grade="unclear", reason=reason)
    elif (split := split_of(promoted, truth, form.dtype)) and split.kind is Divergence.FORMULA:
        note = f"in float64 it is still {split.largest:.2g} from exact, which {form.name}'s rounding hides"
        return dataclasses.replace(
            accuracy,
            grade="faulty",
            reason="",
            notes=(*accuracy.notes, note),
            _cause=Cause.DIFFERENT_FORMULA,
            _decisive=split.where,
            _wide=split.values[0],
        )
    return accuracy
