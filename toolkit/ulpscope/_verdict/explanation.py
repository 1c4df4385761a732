"""Leads a decision with the edit that reproduces the odd side's result."""

import dataclasses

from . import advice
from .decision import Advice, Culprit, Decision
from .output import Output
from .terms import ROLES, Cause

# An edit can explain these. The others are about types, shapes or range.
_OPEN = (Cause.DIFFERENT_FORMULA, Cause.PRECISION_LOSS, Cause.UNDECIDED)


def _suspects(output: Output, decision: Decision) -> list[int]:
    is_paired = output.references.truths or len({x.shape for x in output.values}) == 1
    if decision.cause not in _OPEN or not decision.reference or not is_paired:
        return []
    if decision.culprit is Culprit.NEITHER:
        return []
    if decision.culprit.roles:
        found = [ROLES.index(role) for role in decision.culprit.roles]
    elif output.by_own_formulas and output.references.borrowers:
        found = [i for i in output.references.borrowers if decision.accuracies[i].grade != "sound"]
    else:
        found = [0, 1] if decision.cause is Cause.DIFFERENT_FORMULA and not output.definition else []
    found = [i for i in found if not output.sides[i].is_exact]
    if decision.cause is Cause.PRECISION_LOSS:
        # That is certain where float64 brought the digits back, or where a finer cause is known.
        found = [i for i in found if not (decision.symptom or output.candidate(i).formula.is_transparent)]
    return found


def with_edit(output: Output, decision: Decision) -> Decision:
    for index in _suspects(output, decision):
        if not (edit := output.edit(index)):
            continue
        role, other = ROLES[index], ROLES[1 - index]
        cause = Cause.PRECISION_LOSS if edit.is_narrowing else Cause.DIFFERENT_FORMULA
        if decision.symptom and decision.symptom.cause not in (None, cause):
            notes = tuple(note for note in decision.notes if decision.symptom.evidence not in note)
            decision = dataclasses.replace(decision, symptom=None, notes=notes)
        is_meant = output.definition is not None or not (output.by_own_formulas or output.references.decided)
        if is_meant and decision.accuracies[1 - index].grade != "sound":
            other = "the definition"
        decision = dataclasses.replace(decision, edit=edit, matches=f"{role} matches {other}")
        if edit.is_narrowing:
            step = Advice(
                f"Keep that value in a wider format in {role}; a wider tolerance would only hide it."
            )
            return decision.but(cause=cause, advice=step) if decision.culprit.roles else decision
        if is_meant or (decision.culprit is not Culprit.UNDECIDED and decision.cause is cause):
            step = Advice(f"Remove that difference from {role}; no tolerance should cover it.")
            return decision.but(cause=cause, advice=step)
        if decision.culprit == "actual" and not output.sides[index].reruns:
            return decision.but(cause=cause, advice=advice.UNALIGNED)  # a stored actual is held to expected
        return decision.withdrawn("", advice.UNALIGNED, cause)
    return decision
