"""The verdict on functions that disagree about a 0-size input."""

from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.formats import Array, is_integer, widen
from ulpscope._references.inferred import Meaning
from ulpscope._sides.side import Inputs, Outcome, Side

from .accuracy import Accuracy
from .nonunique import seen
from .verdict import ROLES, Verdict, advice_for

_DEFINED = {"sum", "prod", "mm", "matmul", "dot", "bmm"}
_OPEN = {"mean", "div", "divide", "true_divide", "var", "std", "max", "min"}


def _is_conventional(x: Array) -> bool:
    """Made of NaN and the neutral elements of sums, products, maxima and minima."""
    ends = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.dtype.kind in "iu" else ()
    return bool((np.isin(x, ends) | np.isin(widen(x), (0, 1, -1)) | ~np.isfinite(widen(x))).all())


def _said(outcome: Outcome) -> str:
    if (x := outcome.value) is None:
        return f"{outcome.status}: {outcome.reason}"
    values = ", ".join(map(str, np.unique(x if is_integer(x.dtype) else widen(x))[:3].tolist()))
    return f"gives {values or 'no elements'} ({x.dtype}, shape {x.shape})"


def on_empty(sides: Sequence[Side], outcomes: Sequence[Outcome], inputs: Inputs) -> Verdict | None:
    """None if the 0-size input is not what they disagree about."""
    if all(x.size for x in inputs.arrays) or any(side.is_exact for side in sides):
        return None
    a, e = (outcome.value for outcome in outcomes)
    given = [x for x in (a, e) if x is not None]
    same = a is not None and e is not None and np.array_equal(widen(a), widen(e), equal_nan=True)
    if not given or (len(given) == 2 and not any(map(_is_conventional, given))):
        return None
    filled = inputs.replaced(
        [np.ones([n or 2 for n in x.shape], x.dtype) if not x.size else x for x in inputs.arrays]
    )
    refusing = (side for side, outcome in zip(sides, outcomes, strict=True) if outcome.value is None)
    if any(side.run(filled).value is None for side in refusing):
        return None
    culprit, grades, notes = "neither", ["sound", "sound"], []
    for index, (own, other) in enumerate(((a, e), (e, a))):
        if own is not None and own.size and not same:
            from_nan = (
                other is not None and other.size and np.isnan(widen(other)).all() and is_integer(own.dtype)
            )
            if from_nan and (np.abs(widen(own)) > 1).all():
                culprit, grades[index] = ROLES[index], "faulty"
                notes.append(
                    f"{ROLES[index]} gives an ordinary number where there is no answer, as a NaN cast to "
                    "an integer does"
                )
            elif not _is_conventional(own):
                culprit, grades[index] = "undecided", "unclear"
        if own is None and outcomes[index].status != "raised":
            culprit, grades[index] = "undecided", "unclear"
    if not same and a is not None and e is not None and a.shape == e.shape and culprit == "neither":
        # Sums and products of nothing are defined, so that another value for them is no convention.
        names = seen([Meaning(side, inputs, x) for side, x in zip(sides, (a, e), strict=True)])[0]
        if names & _DEFINED and not names & _OPEN:
            culprit, grades = "undecided", ["unclear", "unclear"]
            notes.append("an empty sum is 0 and an empty product is 1; op= would say which side is wrong")
    accuracies = [
        Accuracy(side.label, outcome.status, grade, _said(outcome))
        for side, outcome, grade in zip(sides, outcomes, grades, strict=True)
    ]
    cause, advice = (
        ("rounding", "Both sides agree, so test for equality.")
        if same
        else ("empty_input", advice_for("empty_input"))
    )
    reference = "none; a 0-size input has conventions, not an exact result"
    return Verdict(culprit, cause, advice, None, accuracies[0], accuracies[1], reference, tuple(notes))
