"""Faults too small for any limit on errors: they drift one way, or outlast high precision."""

import dataclasses
import math

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, Format, format_of, widen
from ulpscope._common.result import figure, percent
from ulpscope._references.agreement import Divergence, split_of
from ulpscope._references.inferred import Candidates, Inferred
from ulpscope._references.truth import Truth

from . import thresholds
from .accuracy import Accuracy
from .peers import Peers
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
    # Only a result that is not the nearest value is evidence: sin(x) is x for small x, by any rounding.
    not_rounded_up = errors < -0.5
    cut = (errors <= thresholds.CUT_SLACK) & (errors > -1 - thresholds.CUT_SLACK)
    mantissas = 2 * np.frexp(exact)[0]
    mostly_cut = not_rounded_up.sum() >= thresholds.LEAST_ROUNDING_UP and cut.mean() >= thresholds.CUT_SHARE
    if mostly_cut and not abs(np.corrcoef(errors, mantissas)[0, 1]) > thresholds.MANTISSA_CORRELATION:
        return f"{percent(float(cut.mean()))} of its results are the exact value cut towards zero"
    least, most = thresholds.TRUNCATION_MEANS
    if errors.size < thresholds.LEAST_DRIFTING or not least < -errors.mean() < most:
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


def _some_rows(x: Array) -> Array:
    """Whole rows, since the elements of one may share a rounding."""
    return np.asarray(x[:: x.size // thresholds.MOST_DRIFTING | 1] if x.ndim else x)


def _by_own_formula(accuracy: Accuracy, own: Truth, truth: Truth, form: Format) -> Accuracy:
    """A gap that outlasts high precision is never rounding, however small it is."""
    if not (split := split_of(own, truth, form.dtype)) or split.kind is not Divergence.FORMULA:
        return accuracy
    return dataclasses.replace(
        accuracy,
        grade="faulty",
        reason="",
        _finding=f"in float64 it is still {split.largest:.2g} from exact, which no rounding explains",
        _cause=Cause.DIFFERENT_FORMULA,
        _decisive=split.where,
        _wide=split.values[0],
    )


def _as_black_box(accuracy: Accuracy, drift: float, truth: Truth, peers: Peers) -> Accuracy:
    """Only its results can clear it."""
    best = max(peers.native._norms.over_best if peers.native else 0, 1)
    if (loss := accuracy._norms.over_best / best) > thresholds.HIDDEN_LOSS and not truth.cancels:
        finding = (
            f"its 2-norm error is {figure(loss)} times the least, which rounding the inputs could explain"
        )
    elif drift:
        finding = f"its results drift by {drift:+.2g} ULP"
    else:
        return accuracy
    return dataclasses.replace(
        accuracy, grade="unclear", _finding=finding, reason="it cannot be run in float64 to see why"
    )


def checked_beyond_size(accuracy: Accuracy, own: Candidates, truth: Truth, peers: Peers) -> Accuracy:
    """For a side that the size of its errors does not prove faulty."""
    form, formula = FLOATS.get(accuracy._format), own.formula
    if not form or accuracy.grade == "faulty" or truth.is_unrounded:
        return accuracy
    is_narrow = form.precision <= thresholds.NARROW_BITS and "c" not in (
        formula.value.dtype.kind,
        truth.dtype.kind,
    )
    if is_narrow and format_of(formula.value.dtype) is form:
        with ieee():
            cut = truncation(widen(_some_rows(formula.value)), _some_rows(truth.values()), form)
        if cut:
            step = "Round to nearest when storing; dropping the low bits biases every element."
            symptom = Symptom("truncating store", cut, step, Cause.PRECISION_LOSS)
            return dataclasses.replace(
                accuracy, grade="faulty", reason="", _finding=cut, _cause=symptom.cause, _symptom=symptom
            )
    is_own = isinstance(truth, Inferred) and truth.formula is formula
    if formula.side.source or (is_own and (formula.is_transparent or not peers.formula)):
        return accuracy
    if formula.is_transparent and own.promoted:
        return _by_own_formula(accuracy, own.promoted, truth, form)
    if not is_narrow or accuracy.grade != "sound":
        return accuracy
    with ieee():
        drift = _drift(widen(_some_rows(formula.value)), _some_rows(truth.values()), form)
    return _as_black_box(accuracy, drift, truth, peers)
