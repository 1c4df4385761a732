"""Which side is wrong, and why: the one place where decisions become a Verdict, and that becomes text."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ulpscope._common.result import Message, Result, count, figure
from ulpscope._sides.gradients import wants_gradients

from . import thresholds
from .accuracy import Accuracy
from .decision import Culprit, Decision
from .explanation import explained
from .gap import gap_between
from .output import Output
from .terms import ROLES, Cause

_LISTED_OUTPUTS = 8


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
    # The one edit of the reference that reproduces the odd side, such as "eps is 1e-05, not 1e-06".
    edit: str = ""
    # The values are sound, but not in the shape that is meant.
    _shape_mismatch: bool = False
    _has_reference: bool = True
    _shell_advice: str = ""
    # How far the sides are from each other, in words.
    _gap: str = ""
    # Which side matches what with the edit.
    _matches: str = ""
    # The inputs and parameters whose gradients are at fault.
    _faulty_gradients: tuple[str, ...] = ()
    # A side may quantise on purpose, and no precision was declared.
    _may_quantise: bool = False

    def _headline(self) -> str:
        cause = "the cause is undecided" if self.cause == Cause.UNDECIDED else Cause(self.cause).words
        detail = f" ({self.detail})" if self.detail else ""
        if names := self._faulty_gradients:
            detail += f", in the gradient{'s' if len(names) > 1 else ''} for {', '.join(names)}"
        if self.culprit in ROLES:
            return f"{self.culprit} ({getattr(self, self.culprit).side}) is at fault: {cause}{detail}"
        if self.culprit == Culprit.BOTH:
            return f"both sides are at fault: {cause}{detail}"
        if self.culprit == Culprit.NEITHER:
            return f"neither side is at fault: {cause}{detail}"
        if self.cause == Cause.DIFFERENT_FORMULA:
            return f"the sides compute different formulas{detail}; which one is meant is undecided"
        if self.cause == Cause.UNDECIDED:
            return "undecided: the evidence neither blames a side nor clears both"
        return f"undecided which side is at fault: {cause}"

    def _message(self) -> Message:
        sides = (self.actual, self.expected)
        mixed = len({side._format for side in sides} - {""}) > 1
        remarks, limits = [self._gap] if self._gap else [], [math.inf, math.inf]
        if decider := _decided_by_size(sides):
            where = f"at {list(decider.worst)}" if decider.worst else "on this input"
            amount = f"{figure(decider.sound_ulp)} {decider._unit(mixed)}"
            remarks.append(f"a sound algorithm stays within about {amount} {where}")
            # A side in another format shows its own limit.
            limits = [decider.sound_ulp if side._format == decider._format else 1 for side in sides]
        rows = [
            (role, side.side, side._evidence(mixed, limit))
            for role, side, limit in zip(ROLES, sides, limits, strict=True)
        ]
        remarks += [*(f"note: {note}" for note in self.notes), f"reference: {self.reference}"]
        label = f" (on a sample of {count(self.sampled, 'result')})" if self.sampled else ""
        if self.edit:
            label += f"; {self._matches} if {self.edit}"
        return Message(self._headline() + label, rows, remarks, self.advice, shell_advice=self._shell_advice)


def _decided_by_size(sides: Sequence[Accuracy]) -> Accuracy | None:
    """The side whose largest error decided the verdict, if it has a limit in ULPs to show."""
    measured = [side for side in sides if side.score > 0]
    if all(side.grade == "sound" for side in sides):
        side = max(measured, key=lambda each: each.max_ulp, default=None)
        side = side if side and side.max_ulp <= side.sound_ulp else None
    else:
        side = max(
            (each for each in measured if each.grade != "sound"), key=lambda each: each.score, default=None
        )
    return side if side and not side._finding and side.sound_ulp < thresholds.MEANINGFUL_ULP else None


def _on_output(op: str | None, output: Output, decision: Decision, gap: str) -> Verdict:
    actual, expected = (
        output.sampling.placed(each) if output.sampling else each for each in decision.accuracies
    )
    differs = decision.culprit.roles or decision.cause is Cause.DIFFERENT_FORMULA
    notes = [*decision.notes, *output.references.notes]
    if decision.edit and decision.edit.place and op is None:
        notes.insert(0, f"the edit is at {decision.edit.place}")
    if not output.gradient_for and wants_gradients(output.inputs):
        notes.append("the inputs require gradients, but only the forward pass was judged; add grad=True")
    return Verdict(
        culprit=str(decision.culprit),
        cause=str(decision.cause),
        advice=decision.advice.python,
        op=op,
        actual=actual,
        expected=expected,
        reference=decision.reference or "none",
        notes=tuple(dict.fromkeys(notes)),
        detail=decision.symptom.name if decision.symptom else "",
        sampled=output.sampling.part.size if output.sampling else 0,
        edit=decision.edit.condition if decision.edit else "",
        _matches=decision.matches,
        _shape_mismatch=decision.shape_mismatch,
        _has_reference=bool(decision.reference),
        _shell_advice=decision.advice.shell,
        _gap=gap,
        _may_quantise=decision.may_quantise,
        _faulty_gradients=(output.gradient_for,) if output.gradient_for and differs else (),
    )


def _gravity(verdict: Verdict) -> tuple[int, bool, bool, bool, float]:
    return (
        list(Culprit).index(Culprit(verdict.culprit)),
        verdict._shape_mismatch,
        verdict.cause != Cause.UNDECIDED,
        verdict.cause != Cause.ROUNDING,
        np.nan_to_num([verdict.actual.score, verdict.expected.score]).max(),
    )


def verdict_of(op: str | None, outputs: Mapping[str, Output], decisions: Mapping[str, Decision]) -> Verdict:
    """Of several outputs, the gravest one speaks for all."""
    gaps = {path: gap_between(output, decisions[path].accuracies) for path, output in outputs.items()}
    verdicts = {path: _on_output(op, output, decisions[path], gaps[path]) for path, output in outputs.items()}
    first, *others = sorted(verdicts, key=lambda path: _gravity(verdicts[path]), reverse=True)
    # The search for an edit is costly, so only the gravest output gets one.
    decisions = {**decisions, first: explained(outputs[first], decisions[first])}
    verdicts[first] = _on_output(op, outputs[first], decisions[first], gaps[first])
    if not others:
        return verdicts[first]

    def title(path: str) -> str:
        return f"the gradient for {path}" if outputs[path].gradient_for else f"output {path}"

    def answer(path: str) -> str:
        return dataclasses.replace(verdicts[path], _faulty_gradients=())._headline()

    worst = verdicts[first]
    notes = [f"the figures are for {title(first)}", *worst.notes]
    notes += [f"{title(path)}: {answer(path)}" for path in others[:_LISTED_OUTPUTS]]
    if unlisted := others[_LISTED_OUTPUTS:]:
        notes.append(f"{len(unlisted)} more, none of them worse, are in .outputs")
    blamed = [role for role in ROLES if any(role in each.culprit.roles for each in decisions.values())]
    alike = [each for each in verdicts.values() if each.culprit in (worst.culprit, *blamed)]
    faulty_gradients = tuple(name for each in alike for name in each._faulty_gradients)
    is_named = len(faulty_gradients) == 1 and faulty_gradients == worst._faulty_gradients
    return dataclasses.replace(
        worst,
        culprit=str(Culprit.among(blamed)) if blamed else worst.culprit,
        notes=tuple(notes),
        outputs=verdicts,
        _matches=worst._matches if is_named else f"in {title(first)}, {worst._matches}",
        _gap=worst._gap
        if len({each._gap for each in verdicts.values()}) == 1
        else f"in {title(first)}, {worst._gap}",
        _faulty_gradients=faulty_gradients,
    )
