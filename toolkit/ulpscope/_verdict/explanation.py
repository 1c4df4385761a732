"""Leads a decision with the edit that reproduces the odd side's result."""

import contextlib
import dataclasses

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.quantisation.precisions import Precision
from ulpscope._common.errors import NoReference
from ulpscope._interpreters.traits import Trait

from . import advice
from .accuracy import Accuracy
from .decision import Advice, Culprit, Decision
from .output import Output
from .precision.matching import precision_used, recipe_words
from .terms import ROLES, Cause, Symptom

# An edit can explain these. The others are about types, shapes or range.
_OPEN = (Cause.DIFFERENT_FORMULA, Cause.PRECISION_LOSS, Cause.UNDECIDED)
# Without a product, an undeclared precision is too unlikely to be looked for among more results than this.
_MOST_ELEMENTWISE = 2**17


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


def explained(output: Output, decision: Decision) -> Decision:
    for index, accuracy in enumerate(decision.accuracies):
        if accuracy._edit:
            other = ROLES[1 - index] if decision.accuracies[1 - index].grade == "sound" else "the definition"
            return decision.but(edit=accuracy._edit, matches=f"{ROLES[index]} matches {other}, quantised,")
    if any(each._summary for each in decision.accuracies):
        return decision
    decision = _with_edit(output, decision)
    # Without its rounding to integers, a quantiser changes nothing.
    edit = decision.edit
    may_quantise = not edit or edit.is_narrowing or edit.is_of_jump
    return _with_precision(output, decision) if may_quantise else decision


def _with_precision(output: Output, decision: Decision) -> Decision:
    """Names the precision that would explain a side, if none was declared."""
    if decision.culprit is Culprit.NEITHER or not decision.reference:
        return decision
    roles = [
        role for role in decision.culprit.roles or ROLES if _is_open(output, decision, ROLES.index(role))
    ]
    for role in roles:
        index = ROLES.index(role)
        with ieee(), contextlib.suppress(NoReference):
            if found := precision_used(search := output.recipe_search(index, _MOST_ELEMENTWISE)):
                return _in_precision(decision, role, found[0], recipe_words(search, found[1]))
    role = next((role for role in roles if _may_quantise(output, decision, ROLES.index(role))), "")
    if not role or output.precision:
        return decision
    hint = f"If {role} quantises its operands, {{}} judges it by that format, and names a wrong scale."
    return _advised(decision, Advice(hint.format("precision="), hint.format("--precision"))).but(
        may_quantise=True
    )


def _is_open(output: Output, decision: Decision, index: int) -> bool:
    """Whether a precision could explain this side. Small values leave the range of any float8."""
    if output.sides[index].is_exact or not decision.accuracies[index]._format:
        return False
    # Of two formulas that both round, neither is the plain one.
    if decision.split and Trait.JUMPS in output.candidate(1 - index).formula.observed.traits:
        return False
    return decision.cause in _OPEN or (decision.cause is Cause.RANGE and _casts_to_8_bits(output, index))


def _casts_to_8_bits(output: Output, index: int) -> bool:
    """On the way to a wider result, and unlike the definition."""
    own, meant = output.candidate(index), output.definition
    return own.casts_to_8_bits and not (meant and meant.casts_to_8_bits)


def _may_quantise(output: Output, decision: Decision, index: int) -> bool:
    """A black box hides its casts, so an error in a product that nothing explains has to do."""
    if output.candidate(index).formula.is_transparent:
        return _casts_to_8_bits(output, index)
    return decision.cause is Cause.UNDECIDED and output.sides[index].reruns and output.multiplies_matrices()


def _advised(decision: Decision, more: Advice) -> Decision:
    old = decision.advice
    return decision.but(
        advice=Advice(f"{old.python} {more.python}", f"{old.shell or old.python} {more.shell}")
    )


def _in_precision(decision: Decision, role: str, precision: Precision, recipe: str) -> Decision:
    name = precision.name
    allow = Advice(
        f"If {role} may use {name}, pass precision={name!r}.",
        f"If {role} may use {name}, add --precision {name}.",
    )
    if not precision.is_scaled:  # the decision names that already
        return _advised(decision, allow)
    accuracies, index = list(decision.accuracies), ROLES.index(role)
    if decision.split:
        accuracies[index] = Accuracy(
            accuracies[index].side, reason=f"it computes the other's formula in {name}"
        )
    accuracies[index] = dataclasses.replace(accuracies[index], grade="faulty")
    return decision.but(
        culprit=decision.culprit if decision.culprit.roles else Culprit(role),
        cause=Cause.PRECISION_LOSS,
        accuracies=accuracies,
        symptom=Symptom(name, "", ""),
        advice=Advice(*(f"{text} Otherwise keep its operands wider." for text in allow)),
        edit=None,
        may_quantise=True,
    ).but(f"{name} explains {role}: it quantises {recipe}")


def _with_edit(output: Output, decision: Decision) -> Decision:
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
