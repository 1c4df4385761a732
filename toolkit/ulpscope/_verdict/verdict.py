"""Which side is wrong, and why."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ulpscope._arrays.convert import working_dtype
from ulpscope._arrays.formats import DTYPES, coarsest, format_of, is_integer
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import Message, Result, count, figure
from ulpscope._operators.operator import Operator
from ulpscope._references.truth import Truth
from ulpscope._sides.side import Inputs, Outcome, Side

from .accuracy import MEANINGFUL_ULP, Accuracy
from .causes import fault_cause
from .symptoms import ADVICE, CAUSES, symptom_of

ROLES = ("actual", "expected")
_ADVICE = {
    "rounding": "Rounding explains both errors on this input. Set the tolerance that calibrate() measures.",
    "ill_conditioned": "This input amplifies any rounding. Change the input, or test a residual.",
    "different_formula": "Align the definitions, and check that op= and its parameters say what is meant.",
    "unaligned": "This is no rounding, so no tolerance should cover it. If expected is the definition, "
    "actual has a bug: pass that function as op= to say so.",
    "range": "The answer fits the format, but a step gives infinity, NaN or zero. Widen it, or rescale.",
    "type_semantics": "Align the dtypes and the rules for integers; no tolerance settles this.",
    "empty_input": "The sides treat 0-size inputs differently. Align the behaviour.",
    "non_unique": "Either side of an exact tie is valid. Keep ties out of the test, or agree on one rule.",
}
MISSHAPEN = "The values are sound, but a shape is not the operator's. Align it; no tolerance does that."
NO_RESULT = {
    "raised": "Make that side run on these inputs, a tuple. If it needs tensors, on('torch', fn) makes them.",
    "crashed": "A crash is a bug whatever the input. Report it, and judge the other side against 'exact'.",
    "timed_out": "Try a smaller input, or add the environment again with a longer --timeout.",
    "unsupported": "Choose a dtype and device that both sides support, or judge the other against 'exact'.",
    "unrecorded": "Record this input there, with record(..., inputs=[...]).",
}


@dataclass(frozen=True, repr=False, eq=False)
class Verdict(Result):
    """The result of `diagnose`. `actual` and `expected` hold each side's measured error."""

    culprit: str
    cause: str
    advice: str
    op: str | None
    actual: Accuracy
    expected: Accuracy
    reference: str
    notes: tuple[str, ...]
    # A finer cause, such as "narrow accumulator".
    detail: str = ""
    # Where there are several outputs, the verdict on each by its path. This one is then the worst of them.
    outputs: Mapping[str, "Verdict"] = field(default_factory=dict)
    # How many results were judged, if only a sample was.
    sampled: int = 0

    def _headline(self) -> str:
        cause = "the cause is undecided" if self.cause == "undecided" else self.cause.replace("_", " ")
        detail = f" ({self.detail})" * bool(self.detail)
        if self.culprit == "undecided" and self.cause == "different_formula":
            return f"the sides compute different formulas{detail}; which one is meant is undecided"
        if self.culprit == "undecided" and self.cause != "undecided":
            return f"undecided which side is at fault: {cause}"
        cause += detail
        if self.culprit in ROLES:
            return f"{self.culprit} ({getattr(self, self.culprit).side}) is at fault: {cause}"
        if self.culprit == "undecided":
            return "undecided: the evidence neither blames a side nor clears both"
        return f"{'both sides are' if self.culprit == 'both' else 'neither side is'} at fault: {cause}"

    def _message(self) -> Message:
        sides = (self.actual, self.expected)
        mixed = len({side._format for side in sides} - {""}) > 1
        rows = [(role, side.side, side._evidence(mixed)) for role, side in zip(ROLES, sides, strict=True)]
        remarks = []
        if scored := [side for side in sides if side.score > 0]:
            worse = max(scored, key=lambda side: side.score)
            if worse.sound_ulp < MEANINGFUL_ULP:
                unit = f"{worse._format} ULP" if mixed else "ULP"
                where = f"at {list(worse.worst)}" if worse.worst else "on this input"
                remarks.append(
                    f"a sound algorithm stays within about {figure(worse.sound_ulp)} {unit} {where}"
                )
        remarks += [f"note: {note}" for note in self.notes]
        label = f" (on a sample of {count(self.sampled, 'result')})" * bool(self.sampled)
        return Message(
            self._headline() + label, rows, [*remarks, f"reference: {self.reference}"], self.advice
        )


def _sound_cause(sides: Sequence[Accuracy], inputs: Inputs) -> str:
    dtypes = [DTYPES[side.dtype] for side in sides]
    if kinds := {side._kind for side in sides} - {""}:
        return max(kinds)
    if dtypes[0] != dtypes[1] and is_integer(working_dtype(inputs.arrays)):
        return "type_semantics"
    if (dtype := coarsest(*dtypes)) is None:
        return "rounding"
    much = min(1000, 2 ** (format_of(dtype).precision / 2))
    amplified = any(side.amplification > much and side.scale_ulp > much / 10 for side in sides)
    return "ill_conditioned" if amplified else "rounding"


def _advice(culprit: str, cause: str, sides: Sequence[Accuracy], reruns: Sequence[bool], truth: Truth) -> str:
    if culprit == "undecided":
        statuses = {side.status for side in sides}
        if "raised" in statuses and not all(x.size for x in truth.inputs):
            return "A side refuses this 0-size input. behaviour() shows which ones each side takes."
        if advice := next((text for status, text in NO_RESULT.items() if status in statuses), ""):
            return advice
        if any(side._ulps is None for side in sides):
            return "Both sides have to give a result of the operator's shape on this input."
        if any(side.score > side.sound_score for side in sides):
            return "sweep() over more inputs shows whether the error grows into a fault."
        return "Try an input that is finite, of moderate size, and amplifies rounding less."
    if cause == "undecided":
        if truth.op.is_unrounded:
            return "No rounding explains this, and no tolerance should pass it. Start from the worst element."
        if any(side.grade == "faulty" and not live for side, live in zip(sides, reruns, strict=True)):
            return (
                "Check that the operator, its parameters and the order of the inputs are those that made the "
                "result. Then give that side as a function, so that it can be rerun to find the cause."
            )
        return "Reruns did not tell lost digits from another formula. Look at where the errors sit."
    if cause == "rounding" and (truth.op.is_unrounded or not any(side._format for side in sides)):
        return "Both sides are exact, so test for equality."
    if cause == "ill_conditioned" and any(side._kind for side in sides):
        return "The result jumps within rounding of this input, so no tolerance helps. Move the input away."
    if cause != "precision_loss":
        return _ADVICE[cause]
    if culprit == "expected":
        return "Compare against the exact values instead of loosening the tolerance."
    who = "both sides" if culprit == "both" else "actual"
    return f"Fix {who}; a wider tolerance would only hide the lost digits."


def run(side: Side, inputs: Inputs, truth: Truth | None) -> Outcome:
    """Run any side, "exact" included."""
    if not side.is_exact:
        return side.run(inputs)
    assert truth is not None
    try:
        reference = truth.rounded()
    except UlpscopeError as error:  # an integer past 64 bits
        return Outcome(None, "unsupported", str(error).rstrip("."))
    if reference.undecided:
        return Outcome(None, "raised", f"the exact result is not known: {truth.method}")
    return Outcome(reference.value)


def culprit_of(accuracies: Sequence[Accuracy]) -> str:
    faulty = [role for role, side in zip(ROLES, accuracies, strict=True) if side.grade == "faulty"]
    if any(side._ulps is None for side in accuracies):
        return "undecided"
    if faulty:
        return "both" if len(faulty) == 2 else faulty[0]
    return "neither" if all(side.grade == "sound" for side in accuracies) else "undecided"


def advice_for(cause: str) -> str:
    return _ADVICE[cause]


def is_surprising(result: np.dtype, working: np.dtype, op: Operator | None) -> bool:
    """Whether a result's dtype deserves a note. A function may well give indices or truth values."""
    if op and op.result:
        return result.name != op.result
    if not (is_integer(result) or is_integer(working)):
        return format_of(result) is not format_of(working)
    expected = (
        (op is None or op.inferred) and is_integer(result) and (result.kind == "b" or not is_integer(working))
    )
    return result != working and not expected


def _notes(accuracies: Sequence[Accuracy], culprit: str, inputs: Inputs, op: Operator) -> list[str]:
    notes, working = [], working_dtype(inputs.arrays)
    for role, accuracy in zip(ROLES, accuracies, strict=True):
        notes += [f"{role}: {note}" for note in accuracy.notes]
        if accuracy.grade == "faulty" and culprit == "undecided":
            notes.append(f"{role} is further from exact than rounding explains")
        if accuracy.grade == "unclear" and culprit in ROLES:
            notes.append(f"{role} is not cleared either")
        if accuracy.dtype and is_surprising(DTYPES[accuracy.dtype], working, op):
            notes.append(f"{role} returns {accuracy.dtype} for {working} inputs")
    if (forward := op.forward) and op.wrt is not None:
        rest = [f"grad={name!r}" for name in forward.gradients if name != forward.inputs[op.wrt]]
        also = f"; {' and '.join(rest)} checks the other" * bool(rest)
        notes.append(f"this is the gradient for {forward.inputs[op.wrt]}{also}")
    return notes


def judge(
    sides: Sequence[Side],
    outcomes: Sequence[Outcome],
    accuracies: Sequence[Accuracy],
    inputs: Inputs,
    *truths: Truth,
) -> Verdict:
    """The verdict on two measured sides, with one truth for both or one for each."""
    culprit, truth = culprit_of(accuracies), truths[-1]
    notes, detail = _notes(accuracies, culprit, inputs, truth.op), ""
    cause = _sound_cause(accuracies, inputs) if culprit == "neither" else "undecided"
    if culprit in (*ROLES, "both"):
        found = []
        for index, (side, value, accuracy) in enumerate(
            zip(sides, (o.value for o in outcomes), accuracies, strict=True)
        ):
            if accuracy.grade == "faulty" and value is not None:
                case = (side, value, accuracy, inputs, truths[min(index, len(truths) - 1)])
                own = fault_cause(*case)
                name, evidence = symptom_of(*case, own) or ("", "")
                found.append((-accuracy.score, CAUSES.get(name, own), ROLES[index], name))
                notes += [f"{ROLES[index]}: {evidence}"] * bool(name)
        _, cause, _, detail = min(found)
        notes += [
            f"for {role} the cause is {own.replace('_', ' ')}" for _, own, role, _ in found if own != cause
        ]
    if (
        cause == "rounding"
        and not (truth.op.result or truth.op.inferred)
        and len({a.dtype for a in accuracies}) > 1
    ):
        narrowest = coarsest(*(DTYPES[accuracy.dtype] for accuracy in accuracies))
        working = working_dtype(inputs.arrays)
        same = narrowest and not is_integer(working) and format_of(narrowest) is format_of(working)
        cause = "rounding" if same else "type_semantics"
    actual, expected = accuracies
    advice = ADVICE.get(detail) or _advice(culprit, cause, accuracies, [side.reruns for side in sides], truth)
    if culprit == "neither" and any(np.shape(outcome.value) != truth.shape for outcome in outcomes):  # type: ignore[arg-type]
        advice = MISSHAPEN
    methods = dict.fromkeys(each.method for each in truths)
    op = None if truth.op.inferred else truth.op.name
    return Verdict(culprit, cause, advice, op, actual, expected, " and ".join(methods), tuple(notes), detail)
