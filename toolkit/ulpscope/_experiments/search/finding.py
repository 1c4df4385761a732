"""Whether two sides disagree on one case, in which way, and a script that shows it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import widen
from ulpscope._common.errors import UlpscopeWarning
from ulpscope._compare.compare import compare
from ulpscope._experiments.export import codegen as code
from ulpscope._experiments.export.case_test import meets
from ulpscope._sides.side import Side
from ulpscope._verdict.expectation import Expectation, expectation, usual_cut
from ulpscope._verdict.operator_spec import truth_of
from ulpscope._verdict.trial import Trial

# The kinds of disagreement, most serious first.
KINDS = {
    "crash": "a side crashes or hangs",
    "fault": "a side is wrong",
    "shape": "a result has the wrong shape",
    "exception": "one side raises",
    "tie": "they break an exact tie differently",
    "jump": "rounding puts them on either side of a jump",
    "convention": "they follow different integer conventions",
    "tolerance": "they differ by more than the tolerance",
}
_SOUND_KINDS = {"non_unique": "tie", "ill_conditioned": "jump", "type_semantics": "convention"}


@dataclass(frozen=True)
class Finding:
    """`outcome` is one of `KINDS`, or "agreed", "undecided", "both raise", "unsupported" or "unrecorded"."""

    sides: Sequence[Side]
    trial: Trial
    outcome: str

    @classmethod
    def of(cls, sides: Sequence[Side], trial: Trial, tolerance: tuple[float, float] | None) -> "Finding":
        return cls(sides, trial, _classify(sides, trial, tolerance))

    @property
    def bulk(self) -> tuple[int, int]:
        """For choosing the simplest of several."""
        arrays = self.trial.inputs.arrays
        return sum(x.size + x.ndim for x in arrays), sum(len(str(x.tolist())) for x in arrays)

    def _suspect(self) -> int:
        """The side to run: one that fails or is blamed, or else the one further from exact."""

        def rank(i: int) -> tuple[bool, ...]:
            outcome, accuracy = self.trial.outcomes[i], self.trial.accuracies[i]
            misshapen = outcome.value is not None and outcome.value.shape != truth_of(self.trial).shape
            flaws = (outcome.status in ("crashed", "timed_out"), accuracy.grade == "faulty", misshapen)
            return (not self.sides[i].is_exact, *flaws, outcome.value is None, bool(accuracy._cause), i == 0)

        return max((0, 1), key=rank)

    def script(self, tolerance: tuple[float, float] | None) -> str:
        i, truth = self._suspect(), truth_of(self.trial)
        side, value, other = self.sides[i], self.trial.outcomes[i].value, self.trial.outcomes[1 - i].value
        rule = usual_cut([] if value is None else [(truth, value)])
        expected, source = (
            expectation(truth, None if value is None else value.dtype, rule),
            "the exact result",
        )
        if other is not None and (
            expected is None or self.outcome not in ("crash", "fault", "shape", "exception")
        ):
            with ieee():
                limit = (
                    None
                    if tolerance is None
                    else tolerance[1] + tolerance[0] * np.nan_to_num(np.abs(widen(other)))
                )
            expected, source = Expectation(other, limit), f"what {self.sides[1 - i].label} gave"
        script = code.new_script()
        script.add("run", side)
        steps = [
            f"inputs = {code.arguments(map(code.literal, truth.inputs), '[]')}",
            "actual = call(run, inputs)",
        ]
        arrays = list(truth.inputs)
        if expected:
            names = zip(("expected", "limit"), code.expected_arguments(expected), strict=True)
            steps += [code.comment(source).rstrip(), *(f"{name} = {text}" for name, text in names)]
            steps.append("check(actual, expected, limit)")
            arrays.append(expected.value)
        steps.append('print("It does not reproduce here:", actual.tolist())')
        against = self.sides[1 - i].label
        header = f"ulpscope: {truth.op.name} on {side.label} against {against}; {KINDS[self.outcome]}"
        return code.comment(header) + code.module(script, side, arrays, ["\n".join(steps)], pytest=False)


def _classify(sides: Sequence[Side], trial: Trial, tolerance: tuple[float, float] | None) -> str:
    statuses = [
        outcome.status for side, outcome in zip(sides, trial.outcomes, strict=True) if not side.is_exact
    ]
    if {"crashed", "timed_out"} & {*statuses}:
        return "crash"
    for status in ("unrecorded", "unsupported"):
        if status in statuses:
            return status
    a, e = (outcome.value for outcome in trial.outcomes)
    grades = {accuracy.grade for accuracy in trial.accuracies}
    comparable = a is not None and e is not None and a.shape == e.shape
    if tolerance and comparable and _within(a, e, tolerance):
        return "agreed"
    if "faulty" in grades:
        return "fault"
    if any(value is not None and value.shape != truth_of(trial).shape for value in (a, e)):
        return "shape"
    if a is None or e is None:
        if "raised" not in statuses:
            return "undecided"
        return "both raise" if a is None and e is None else "exception"
    if meets(a, Expectation(e)):
        return "agreed"
    if grades == {"sound"} and (kinds := {each._cause for each in trial.accuracies if each._cause}):
        return _SOUND_KINDS[max(kinds)]
    return "tolerance" if tolerance else "agreed" if grades == {"sound"} else "undecided"


def _within(a: Any, e: Any, tolerance: tuple[float, float]) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UlpscopeWarning)
        return compare(a, e, rtol=tolerance[0], atol=tolerance[1]).ok
