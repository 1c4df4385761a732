"""The decision on functions that disagree about a 0-size input."""

from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.formats import Array, is_integer, widen
from ulpscope._interpreters.opacity import refers_to_kernel
from ulpscope._interpreters.traits import Trait
from ulpscope._references.inferred import Candidates, traits_of_all
from ulpscope._sides.side import Inputs, Outcome, Side

from . import advice
from .accuracy import Accuracy
from .decision import Advice, Culprit, Decision
from .terms import ROLES, Cause


def _is_conventional(x: Array) -> bool:
    """Made of NaN and the neutral elements of sums, products, maxima and minima."""
    ends = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.dtype.kind in "iu" else ()
    return bool((np.isin(x, ends) | np.isin(widen(x), (0, 1, -1)) | ~np.isfinite(widen(x))).all())


def _said(outcome: Outcome) -> str:
    if (x := outcome.value) is None:
        return f"{outcome.status}: {outcome.reason}"
    values = ", ".join(map(str, np.unique(x if is_integer(x.dtype) else widen(x))[:3].tolist()))
    return f"gives {values or 'no elements'} ({x.dtype}, shape {x.shape})"


def on_empty(sides: Sequence[Side], outcomes: Sequence[Outcome], inputs: Inputs) -> Decision | None:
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
    if any(refers_to_kernel(side, inputs) or side.run(filled).value is None for side in refusing):
        return None
    culprit, grades, notes = Culprit.NEITHER, ["sound", "sound"], []
    for index, (own, other) in enumerate(((a, e), (e, a))):
        if own is not None and own.size and not same:
            from_nan = (
                other is not None and other.size and np.isnan(widen(other)).all() and is_integer(own.dtype)
            )
            if from_nan and (np.abs(widen(own)) > 1).all():
                culprit, grades[index] = Culprit(ROLES[index]), "faulty"
                notes.append(
                    f"{ROLES[index]} gives an ordinary number where there is no answer, as a NaN cast to "
                    "an integer does"
                )
            elif not _is_conventional(own):
                culprit, grades[index] = Culprit.UNDECIDED, "unclear"
        if own is None and outcomes[index].status != "raised":
            culprit, grades[index] = Culprit.UNDECIDED, "unclear"
    if not same and a is not None and e is not None and a.shape == e.shape and culprit is Culprit.NEITHER:
        # Sums and products of nothing are defined, so that another value for them is no convention.
        traits = traits_of_all([Candidates(side, inputs, x) for side, x in zip(sides, (a, e), strict=True)])
        if Trait.DEFINED_IF_EMPTY in traits and Trait.OPEN_IF_EMPTY not in traits:
            culprit, grades = Culprit.UNDECIDED, ["unclear", "unclear"]
            notes.append("an empty sum is 0 and an empty product is 1; op= would say which side is wrong")
    accuracies = [
        Accuracy(side.label, outcome.status, grade, _said(outcome))
        for side, outcome, grade in zip(sides, outcomes, grades, strict=True)
    ]
    cause = Cause.ROUNDING if same else Cause.EMPTY_INPUT
    step = Advice("Both sides agree, so test for equality.") if same else advice.FOR_CAUSE[cause]
    reference = "none; a 0-size input has conventions, not an exact result"
    return Decision(culprit, cause, accuracies, step, reference, tuple(notes))
