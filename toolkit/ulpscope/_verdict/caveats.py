"""Reasons to soften a verdict that rests on what functions were found to compute."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, is_integer
from ulpscope._references.inferred import Inferred, Promoted

from .measuring import SUPPLY, Sides
from .symptoms import ROTATED
from .verdict import ROLES, Verdict, advice_for


def guarded(pair: Sides, verdict: Verdict, truths: Sequence[Inferred]) -> Verdict:
    for role, side, truth in zip(ROLES, pair.sides, truths, strict=True):
        own = truth.meaning.side is side
        if own and verdict.culprit == role and verdict.cause == "different_formula" and not verdict.detail:
            note = f"{role} differs from its own replay by more than rounding, so the replay may misread it"
            return pair.withdrawn(verdict, note, SUPPLY)
        if not own and verdict.culprit == "both" and isinstance(truth, Promoted) and not pair.definition:
            # A formula that loses its digits in a narrow format loses many in float64 too.
            lender = ROLES[1 - ROLES.index(role)]
            pair.notes.append(f"{role} is not judged, since the reference shares the fault of {lender}")
            changes: dict[str, Any] = {role: dataclasses.replace(getattr(verdict, role), grade="unclear")}
            verdict = dataclasses.replace(verdict, culprit=lender, advice=f"Fix {lender} first.", **changes)
        if (
            verdict.culprit in (role, "both")
            and isinstance(truth, Promoted)
            and truth.meaning.watch.follows_dtype
        ):
            note = "a threshold follows the dtype, so that float64 may compute something else"
            return pair.withdrawn(verdict, note, SUPPLY)
    return verdict


def agreed(pair: Sides, verdict: Verdict) -> Verdict:
    """Sides that agree on something else than the reference may both mean that."""
    same = np.array_equal(pair.values[0], pair.values[1])
    discrete = same and (verdict.cause == "type_semantics" or is_integer(pair.values[0].dtype))
    names = {name for meaning in pair.meanings for name in meaning.watch.names}
    if verdict.cause == "precision_loss" and any(name.startswith("upsample") for name in names):
        return pair.withdrawn(verdict, "interpolation rounds its positions, which no probe moves", SUPPLY)
    if verdict.cause == "precision_loss" and "autocast" in names:
        pair.notes.append("autocast narrows on purpose; return its format to have the result judged in that")
    if verdict.culprit == "both" and (verdict.cause == "different_formula" or discrete):
        note = "both sides differ alike from unbounded arithmetic, which may be what they are meant to do"
        return pair.withdrawn(verdict, note, SUPPLY)
    return verdict


def borrowed(pair: Sides, verdict: Verdict, borrowers: Sequence[bool]) -> Verdict:
    """A side without a reference of its own may simply compute something else."""
    for index in (i for i in range(2) if borrowers[i] and not pair.sides[i].is_exact):
        role, other = ROLES[index], ROLES[1 - index]
        own, partner = getattr(verdict, role), getattr(verdict, other)
        why = next(reversed(pair.meanings[index].lacks.values()), "its own is incomplete")
        pair.notes.append(f"{role} is measured against the formula of {other}, since {why}")
        lost = own._format and own.scale_ulp > max(0.25 / FLOATS[own._format].eps, 32 * partner.scale_ulp)
        if verdict.culprit == "neither" and lost:
            note = f"the input amplifies rounding enough to excuse {role}, but {other} loses far less"
            return pair.withdrawn(verdict, note, "Try an input that amplifies rounding less.")
        if verdict.culprit != role or verdict.cause not in ("different_formula", "undecided"):
            continue
        if any(ROTATED in note for note in verdict.notes):
            continue
        if pair.sides[index].reruns or role == "expected":
            cause = "different_formula" if verdict.detail else verdict.cause
            note = f"{role} does not compute what {other} does"
            return pair.withdrawn(verdict, note, advice_for("unaligned"), cause)
    return verdict


def typed(pair: Sides, verdict: Verdict) -> Verdict:
    """Whether the sides differ because their frameworks promote mixed inputs differently."""
    arrays, (a, e) = pair.inputs.arrays, pair.values
    if len({x.dtype for x in arrays}) == 1 or pair.dtype is None or not all(s.reruns for s in pair.sides):
        return verdict
    whole = is_integer(a.dtype) and is_integer(e.dtype)
    sound = verdict.culprit == "neither" and verdict.cause in ("rounding", "ill_conditioned")
    if (np.array_equal(a, e) if whole else a.dtype == e.dtype) or not (
        sound or verdict.cause == "type_semantics"
    ):
        return verdict
    with ieee():
        alike = pair.inputs.replaced([x.astype(pair.dtype) for x in arrays])
    first, second = (side.run(alike).value for side in pair.sides)
    if (
        first is None
        or second is None
        or (not np.array_equal(first, second) if whole else first.dtype != second.dtype)
    ):
        return verdict
    pair.notes.append(f"one side first casts the inputs to {pair.dtype}, by its rules of promotion")
    return dataclasses.replace(
        verdict, culprit="neither", cause="type_semantics", advice=advice_for("type_semantics")
    )
