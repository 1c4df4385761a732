"""Faults too small for any limit on the largest error: in a narrow format they show as a drift."""

import dataclasses
import math

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, Format, format_of, widen
from ulpscope._common.result import percent
from ulpscope._references.agreement import split_of
from ulpscope._references.inferred import Meaning
from ulpscope._references.truth import Truth
from ulpscope._sides.side import Inputs, Outcome, Side

from .accuracy import Accuracy, measure

# In float32 and wider, sound kernels drift too: polynomials and tensor cores do not round to nearest.
_MOST_BITS = 11
_SIGMAS = 6


def _outwards(value: Array, exact: Array, form: Format) -> tuple[Array, Array]:
    """The errors in ULPs away from zero, and which are usable. Cancelled results would drown the others."""
    errors, size = (
        np.asarray((value - exact) * np.sign(exact) / form.ulp(np.nan_to_num(exact))),
        np.abs(exact),
    )
    return errors, np.asarray((size >= 2.0**form.emin) & (size < form.largest) & (np.abs(errors) < 4))


def truncation(value: Array, exact: Array, form: Format) -> str:
    """The evidence that `value` was cut towards zero instead of rounded, if there is any."""
    errors, usable = _outwards(value, exact, form)
    exact, distinct = np.unique(np.abs(exact)[usable], return_index=True)
    errors = errors[usable][distinct]
    rounds_up = exact / form.ulp(exact) % 1 > 0.5
    cut = (errors <= 0.01) & (errors > -1.01)
    # Truncation costs half a ULP anywhere in a binade, while a wrong factor costs more towards its top.
    mantissas = 2 * np.frexp(exact)[0]
    if rounds_up.sum() >= 24 and cut.mean() >= 0.99 and not abs(np.corrcoef(errors, mantissas)[0, 1]) > 0.6:
        return f"{percent(float(cut.mean()))} of its results are the exact value cut towards zero"
    if errors.size < 256 or errors.mean() > -0.35:
        return ""
    design = np.stack([np.ones(errors.size), mantissas], axis=1)
    if mantissas.std() < 0.1:
        return ""
    (level, _), spread = np.linalg.lstsq(design, errors)[0], errors.std()
    doubt = spread * math.sqrt(np.linalg.inv(design.T @ design)[0, 0])
    if -0.7 < level < -0.3 and -level > _SIGMAS * doubt:
        return f"its results lie {-errors.mean():.2f} ULP towards zero on average, whatever their digits"
    return ""


def _drift(errors: Array, usable: Array) -> float:
    """The mean error if it is significant, counting that elements along an axis may share a rounding."""
    if (n := int(usable.sum())) < 256:
        return 0.0
    mean = float(errors[usable].mean())
    rest, doubts = np.where(usable, errors - mean, 0), []
    for axes in [(), *range(errors.ndim), tuple(range(1, errors.ndim))]:
        if (groups := rest.sum(axes)).size >= 4:
            doubts.append(math.sqrt((groups**2).sum() * groups.size / (groups.size - 1)) / n)
    return mean if abs(mean) > max(_SIGMAS * max(doubts), 0.02) else 0.0


def examine(side: Side, outcome: Outcome, inputs: Inputs, truth: Truth, own: bool = False) -> Accuracy:
    """As `measure`, and then for a drift. `own` says that `truth` is this side's own formula."""
    accuracy = measure(side.label, outcome, truth)
    form = FLOATS.get(accuracy._format)
    if not form or form.precision > _MOST_BITS or accuracy.grade == "faulty" or truth.op.is_unrounded:
        return accuracy
    assert outcome.value is not None
    if side.is_exact or outcome.value.dtype.kind == "c" or truth.dtype.kind == "c":
        return accuracy
    with ieee():
        exact, value = truth.values(), widen(outcome.value).reshape(truth.shape)
        (errors, usable), cut = _outwards(value, exact, form), truncation(value, exact, form)
        drift = _drift(errors, usable) if np.unique(np.abs(exact)[usable]).size >= 256 else 0.0
    if cut and format_of(outcome.value.dtype).precision <= _MOST_BITS:
        symptom = ("truncating store", cut)
        return dataclasses.replace(
            accuracy, grade="faulty", reason="", _kind="precision_loss", _symptom=symptom
        )
    if own or side.source:
        return accuracy
    promoted = (
        Meaning(side, inputs, outcome.value.reshape(truth.shape)).promoted if side.wrt is None else None
    )
    if promoted is None:
        if drift and accuracy.grade == "sound":
            reason = f"its results drift by {drift:+.2g} ULP, and it cannot be run in float64 to see why"
            return dataclasses.replace(accuracy, grade="unclear", reason=reason)
        return accuracy
    if (split := split_of(promoted, truth, form.dtype)) and split.kind == "formula":
        note = f"in float64 it is still {split.largest:.2g} from exact, which {form.name}'s rounding hides"
        return dataclasses.replace(
            accuracy,
            grade="faulty",
            reason="",
            notes=(*accuracy.notes, note),
            _kind="different_formula",
            _decisive=split.where,
            _wide=split.values[0],
        )
    return accuracy
