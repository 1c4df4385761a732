"""From two grades to a culprit, a cause and a next step, before any rule has amended them."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.blocks import LARGE
from ulpscope._arrays.convert import working_dtype
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import DTYPES, coarsest, format_of, is_integer, widen
from ulpscope._common.errors import NoReference
from ulpscope._common.result import figure
from ulpscope._references.inferred import Inferred
from ulpscope._sides.gradients import BackwardSide

from . import advice, thresholds
from .accuracy import Accuracy
from .causes import cause_of
from .decision import Advice, Culprit, Decision
from .fault import Fault
from .grade import is_surprising
from .output import Output
from .symptoms import accumulator_symptom, symptom_of
from .terms import ROLES, Cause


def from_grades(output: Output, accuracies: Sequence[Accuracy]) -> Decision:
    faulty = [role for role, each in zip(ROLES, accuracies, strict=True) if each.grade == "faulty"]
    if all(each.grade == "sound" for each in accuracies):
        culprit, cause = Culprit.NEITHER, _why_sound_sides_differ(output, accuracies)
        step = _advice_for_sound(output, accuracies, cause)
    elif faulty and all(each._ulps is not None for each in accuracies):
        culprit, cause, step = Culprit.among(faulty), Cause.UNDECIDED, Advice("")
    else:
        culprit, cause, step = Culprit.UNDECIDED, Cause.UNDECIDED, _advice_for_undecided(output, accuracies)
    methods = " and ".join(dict.fromkeys(truth.method for truth in output.references.truths))
    notes = _notes(output, accuracies, culprit)
    return Decision(culprit, cause, accuracies, step, methods, notes, split=output.references.split)


def with_cause(output: Output, decision: Decision) -> Decision:
    """Reruns each blamed side. If both are, the one with the higher score names the cause."""
    found, notes = [], list(decision.notes)
    for role in decision.culprit.roles:
        index = ROLES.index(role)
        truth, accuracy = output.references.truths[index], decision.accuracies[index]
        value = output.outcomes[index].value
        assert value is not None
        is_sample = output.sampling is not None
        # Each rerun of a large case costs as much as the search for an edit, which works on a part of it.
        is_costly = value.size > LARGE and not accuracy._summary
        edit = output.edit(index) if is_costly and not output.candidate(index).promoted else None
        if edit and edit.is_accumulator and not accuracy._symptom:
            named = accumulator_symptom(f"it gives the result of the reference if {edit.condition}")
            accuracy = dataclasses.replace(accuracy, _cause=named.cause, _symptom=named)
        fault = Fault(
            output.sides[index],
            value.reshape(truth.shape),
            accuracy,
            output.inputs,
            truth,
            is_sample,
            output.candidate(index),
            is_shared=decision.culprit is Culprit.BOTH,
            is_explained=edit is not None and not edit.is_narrowing,
        )
        cause = cause_of(fault)
        if symptom := symptom_of(fault, cause):
            cause = symptom.cause or cause
            notes.append(f"{role}: {symptom.evidence}")
        found.append((-accuracy.score, cause, role, symptom, fault))
    if not found:
        return decision
    _, cause, _, symptom, fault = min(found)
    notes += [f"for {role} the cause is {own.words}" for _, own, role, *_ in found if own is not cause]
    step = Advice(symptom.advice) if symptom else _advice_for_fault(output, decision.culprit, cause, fault)
    if cause is not Cause.DIFFERENT_FORMULA and not output.precision and _has_steps_to_trace(fault):
        step = Advice(f"{step.python} trace() on that function names the step.", step.shell or step.python)
    return dataclasses.replace(decision, cause=cause, symptom=symptom, advice=step, notes=tuple(notes))


def _has_steps_to_trace(fault: Fault) -> bool:
    formula = fault.own.formula
    is_torch = fault.side.framework == "torch" and not isinstance(fault.side, BackwardSide)
    return is_torch and formula.is_transparent and formula.observed.steps >= thresholds.LEAST_TRACED_STEPS


def _advice_for_range(fault: Fault) -> Advice:
    """A NaN that float64 gives too has nothing to do with the format's range."""
    with ieee():
        is_nan = np.isnan(widen(fault.value[fault.where]))
    if not is_nan.any():
        return advice.FOR_CAUSE[Cause.RANGE]
    if not fault.own.formula.is_transparent:
        return advice.FOR_ANY_NAN
    try:
        stays = np.isnan(fault.own.formula.base[fault.where][is_nan]).all()
    except NoReference:
        return advice.FOR_ANY_NAN
    if not stays:
        return advice.FOR_CAUSE[Cause.RANGE]
    return advice.FOR_ANY_NAN if np.isinf(fault.own.formula.sizes).any() else advice.FOR_UNDEFINED_STEP


def _takes_indices(output: Output) -> bool:
    """Whether all inputs are integers that a function only uses as indices, such as token ids."""
    truth, working = output.references.truths[-1], working_dtype(output.inputs.arrays)
    return isinstance(truth, Inferred) and is_integer(working) and not truth.formula.all_integers


def _why_sound_sides_differ(output: Output, accuracies: Sequence[Accuracy]) -> Cause:
    if causes := [each._cause for each in accuracies if each._cause]:
        return max(causes)
    dtypes = [DTYPES[each.dtype] for each in accuracies]
    if (
        dtypes[0] != dtypes[1]
        and is_integer(working_dtype(output.inputs.arrays))
        and not _takes_indices(output)
    ):
        return Cause.TYPE_SEMANTICS
    if (dtype := coarsest(*dtypes)) is None:
        return Cause.ROUNDING
    much = min(thresholds.MUCH_AMPLIFICATION, 2 ** (format_of(dtype).precision / 2))
    amplified = (
        x.amplification > much and x.scale_ulp > much * thresholds.AMPLIFIED_SHARE for x in accuracies
    )
    return Cause.ILL_CONDITIONED if any(amplified) else Cause.ROUNDING


def _advice_for_sound(output: Output, accuracies: Sequence[Accuracy], cause: Cause) -> Advice:
    is_unrounded = output.references.truths[-1].is_unrounded or not any(each._format for each in accuracies)
    if cause is Cause.ROUNDING and is_unrounded:
        return Advice("Both sides are exact, so test for equality.")
    if cause is Cause.ILL_CONDITIONED and any(each._cause for each in accuracies):
        return Advice(
            "The result jumps within rounding of this input, so no tolerance helps. Move the input away."
        )
    return advice.FOR_CAUSE[cause]


def _advice_for_undecided(output: Output, accuracies: Sequence[Accuracy]) -> Advice:
    statuses = {each.status for each in accuracies}
    if "raised" in statuses and not all(x.size for x in output.inputs.arrays):
        return Advice("A side refuses this 0-size input. behaviour() shows which ones each side takes.")
    if any(
        side.is_exact and each.status == "raised" for side, each in zip(output.sides, accuracies, strict=True)
    ):
        return advice.NO_EXACT_RESULT
    for status, step in advice.FOR_STATUS.items():
        if status in statuses:
            return step
    if any(each._ulps is None for each in accuracies):
        return Advice("Both sides have to give a result of the operator's shape on this input.")
    if any(each.score > each.sound_score or each._finding for each in accuracies):
        return advice.SWEEP
    return Advice("Try an input that is finite, of moderate size, and amplifies rounding less.")


def _advice_for_fault(output: Output, culprit: Culprit, cause: Cause, fault: Fault) -> Advice:
    if cause is Cause.RANGE and fault.accuracy._format:
        return _advice_for_range(fault)
    if cause is Cause.PRECISION_LOSS and culprit is Culprit.EXPECTED:
        return Advice("Compare against the exact values instead of loosening the tolerance.")
    who = "both sides" if culprit is Culprit.BOTH else culprit
    if cause is Cause.DIFFERENT_FORMULA and output.definition:
        part = "backward pass" if output.gradient_for else "result"
        return Advice(f"Fix {who}: no rounding explains the gap to the {part} of the definition.")
    if cause is Cause.PRECISION_LOSS:
        return Advice(f"Fix {who}; a wider tolerance would only hide the lost digits.")
    if cause is not Cause.UNDECIDED:
        return advice.FOR_CAUSE[cause]
    if output.references.truths[-1].is_unrounded:
        return Advice(
            "No rounding explains this, and no tolerance should pass it. Start from the worst element."
        )
    if not all(output.sides[ROLES.index(role)].reruns for role in culprit.roles):
        return Advice(
            "Check that the operator, its parameters and the order of the inputs are those that made the "
            "result. Then give that side as a function, so that it can be rerun to find the cause."
        )
    return Advice("Reruns did not tell lost digits from another formula. Look at where the errors sit.")


def _notes(output: Output, accuracies: Sequence[Accuracy], culprit: Culprit) -> tuple[str, ...]:
    notes, working, truth = [], working_dtype(output.inputs.arrays), output.references.truths[-1]
    declared = None if truth.is_inferred else truth.fixed_dtype
    for role, accuracy in zip(ROLES, accuracies, strict=True):
        notes += [f"{role}: {note}" for note in accuracy.notes]
        if accuracy.grade == "faulty" and culprit is Culprit.UNDECIDED:
            notes.append(f"{role} is further from exact than rounding explains")
        if accuracy.grade == "unclear" and culprit.roles:
            notes.append(f"{role} is not cleared either")
        if (
            accuracy.dtype
            and not _takes_indices(output)
            and is_surprising(DTYPES[accuracy.dtype], working, declared)
        ):
            notes.append(f"{role} returns {accuracy.dtype} for {working} inputs")
    return tuple(notes)


def with_the_more_accurate(output: Output, decision: Decision) -> Decision:
    """A note on two sides that every rule has left sound. Errors under that of one rounding are luck."""
    accuracies, is_cleared = decision.accuracies, decision.culprit is Culprit.NEITHER
    if not is_cleared or output.references.decided or output.precision:
        return decision
    better, worse = sorted(range(2), key=lambda i: accuracies[i].max_abs)
    factor = accuracies[worse].max_abs / (accuracies[better].max_abs or math.ulp(0))
    is_much = min(factor, 2 * accuracies[worse].scale_ulp) >= thresholds.MUCH_MORE_ACCURATE
    if not is_much or not accuracies[worse]._format or any(side.is_exact for side in output.sides):
        return decision
    amount = f"{figure(factor)} times smaller" if accuracies[better].max_abs else "0"
    note = (
        f"both are sound, but {ROLES[better]} is much more accurate: its largest absolute error is {amount}"
    )
    return dataclasses.replace(decision, notes=(*decision.notes, note))
