"""The verdict on two functions whose references differ."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import format_of, is_integer
from ulpscope._common.result import count
from ulpscope._references.agreement import Split
from ulpscope._references.inferred import Inferred, Promoted
from ulpscope._references.invariants import DECOMPOSES, UNORDERED, is_reordered

from .accuracy import measure
from .measuring import Sides
from .nonunique import seen
from .symptoms import constant_scale, misplaces, tail
from .verdict import ROLES, Verdict, advice_for


def apart(pair: Sides, split: Split, truths: Sequence[Inferred]) -> Verdict | None:
    """The references differ. None if that is only the trace of a fault, which is then the news."""
    (a, e), where, verdict = split.values, split.where, pair.judge(truths)
    sides = (verdict.actual, verdict.expected)
    if split.kind == "tie" and split.nearby is not None:
        for own, other, truth in ((a, e, truths[1]), (e, a, truths[0])):
            if np.isnan(own[where]).all() and np.allclose(other[where], split.nearby[where], 1e-6, 1e-6):
                pair.notes.append(
                    "the NaN comes from a step such as 0/0 or 0·∞, where the function has a limit"
                )
                return pair.judge([truth] * 2)
    for side, truth in zip(sides, truths, strict=True):
        if isinstance(truth, Promoted) and side.grade == "faulty" and side.max_abs > split.largest:
            return None

    def by_convention(cause: str, note: str, advice: str) -> Verdict:
        pair.notes.append(note)
        culprit = "neither" if verdict.culprit == "neither" else "undecided"
        return dataclasses.replace(verdict, culprit=culprit, cause=cause, advice=advice)

    kinds = [is_integer(x.dtype) for x in pair.values]
    truth_values = [x.dtype == bool for x in pair.values]
    counted = truth_values[0] != truth_values[1] and np.array_equal(a != 0, e != 0)
    if counted or (kinds[0] != kinds[1] and split.largest < 1):
        index = (truth_values if counted else kinds).index(True)
        note = f"{ROLES[index]} cuts the result to {pair.values[index].dtype}"
        return by_convention("type_semantics", note, advice_for("type_semantics"))
    names = seen(pair.meanings)[0]
    if any(map(UNORDERED.search, names)) and not any(kinds) and is_reordered(a, e):
        note = "they hold the same values, in an order that the operation leaves open"
        return by_convention("non_unique", note, "Sort both results before comparing them.")
    if all(any(map(DECOMPOSES.search, meaning.watch.names)) for meaning in pair.meanings):
        with ieee():
            flipped = a.size > 1 and np.allclose(np.abs(a), np.abs(e), 0, 1e-6 * np.abs(e).max())
        if flipped:
            note = "they differ only by signs, which a decomposition leaves open"
            return by_convention("non_unique", note, "Fix the signs on both sides, or compare an invariant.")
        return pair.withdrawn(
            verdict,
            "they differ in high precision, but may only use different bases",
            "Diagnose the decomposition on its own.",
        )
    return _different(pair, verdict, split)


def _different(pair: Sides, verdict: Verdict, split: Split) -> Verdict:
    (a, e), where = split.values, split.where
    with ieee():
        share = split.largest / (float(np.abs(e).max(initial=0, where=np.isfinite(e))) or 1)
    differing = f"{int(where.sum()):,} of {count(where.size, 'element')}"
    amount = (
        f"up to {split.largest:.2g} ({share:.2g} of the largest result)"
        if np.isfinite(share)
        else "a NaN or infinity"
    )
    note = f"in high precision {differing} still differ, by {amount}"
    if split.kind == "tie":
        note += "; they agree at nearby inputs, so they differ in the rule for exactly these values"
    elif pair.dtype and share < 2 * format_of(pair.dtype).eps:
        note += f"; that is within {pair.dtype}'s rounding, so a tolerance may well hide it"
    pair.notes.append("each side's error is measured against its own formula")
    detail, evidence = tail(where) or constant_scale(a, e) or ("", "")
    evidence = evidence.replace("its results", "actual's results").replace("the reference's", "expected's")
    verdict = pair.withdrawn(verdict, note, advice_for("unaligned"), "different_formula")
    verdict = dataclasses.replace(verdict, detail=detail, notes=(*verdict.notes, *[evidence] * bool(detail)))
    if detail.startswith("last"):
        with ieee():
            noise = float(np.nan_to_num(np.median(np.abs(a - e)[where]), nan=1)) / 4
        moves = [
            misplaces(side, x, pair.inputs, where, noise)
            for side, x in zip(pair.sides, pair.values, strict=True)
        ]
        if set(moves) == {True, False} and (truth := pair.meanings[moves.index(False)]):
            reference = truth.promoted or truth.certified
            if reference and measure("", pair.outcomes[moves.index(True)], reference).grade == "faulty":
                pair.notes.pop(-2)
                return pair.judge([reference] * 2)
    return verdict
