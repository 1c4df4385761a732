"""Whether two sides disagree on one case, in which way, and a script that shows it."""

import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import widen
from ulpscope._common.errors import UlpscopeError, UlpscopeWarning
from ulpscope._compare.compare import compare
from ulpscope._experiments.cases import Prepared, by_definition, is_misshapen
from ulpscope._experiments.export.case_test import SideCase, demands, meets, operator_results, reproducer
from ulpscope._experiments.export.codegen import comment
from ulpscope._verdict.expectation import Expectation, usual_cut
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
class Disagreement:
    """A case whose outcome, `kind`, is one of `KINDS`."""

    prepared: Prepared
    trial: Trial
    kind: str
    # An operator's parameters, or a function's keyword inputs that are not arrays.
    params: Mapping[str, Any]

    @functools.cached_property
    def rank(self) -> tuple[int, ...]:
        """The least is reported: the most serious, then one that shows in the values, then the simplest."""
        arrays, accuracy = self.trial.inputs.arrays, self.trial.accuracies[self._suspect()]
        is_subtle = accuracy._symptom is not None or accuracy._wide is not None
        size, digits = sum(x.size + x.ndim for x in arrays), sum(len(str(x.tolist())) for x in arrays)
        return list(KINDS).index(self.kind), is_subtle, size, digits

    def _suspect(self) -> int:
        """The side to run: one that fails or is blamed, or else the one further from exact."""

        def rank(i: int) -> tuple[bool, ...]:
            outcome, accuracy = self.trial.outcomes[i], self.trial.accuracies[i]
            crashed = outcome.status in ("crashed", "timed_out")
            flaws = (crashed, accuracy.grade == "faulty", is_misshapen(self.trial, i), outcome.value is None)
            return (not self.trial.sides[i].is_exact, *flaws, bool(accuracy._cause), i == 0)

        return max((0, 1), key=rank)

    def script(self, tolerance: tuple[float, float] | None) -> str:
        trial, i = self.trial, self._suspect()
        case, value = SideCase("", self.prepared, i, trial), trial.outcomes[i].value
        found = demands(case, usual_cut(operator_results([case])), None if value is None else value.dtype)
        source, against = "the exact result", trial.sides[1 - i].label
        is_flaw = self.kind in ("crash", "fault", "shape", "exception")
        if not is_flaw or not any(each.expected for each in found):
            source = f"what {against} gave"
            for n, other in enumerate(list(trial.outcomes[1 - i].by_path().values())[: len(found)]):
                with ieee():
                    size = np.nan_to_num(np.abs(widen(other)))
                limit = None if tolerance is None else tolerance[1] + tolerance[0] * size
                found[n] = found[n]._replace(expected=Expectation(other, limit))
        failing = [each for each in found if value is None or (each.expected and not each.is_met)]
        if not failing:
            raise UlpscopeError(
                "Each element is within the limit for rounding, so no script can show this fault by checking "
                "values. Run assert_accurate() on .inputs, which also looks at the errors' direction."
            )
        name = f"{trial.spec.name} {failing[0].name}".rstrip()
        header = f"ulpscope: {name} on {trial.sides[i].label} against {against}; {KINDS[self.kind]}"
        return comment(header) + reproducer(failing[0], trial.inputs.arrays, source)


def strains_definition(trial: Trial) -> bool:
    """Whether the function that says what is meant breaks down too, as when a square overflows."""
    own = by_definition(trial)
    has_nan = any(np.isnan(widen(x)).any() for x in own.outcomes[0].by_path().values())
    return has_nan or own.accuracies[0].grade != "sound"


def classify(trial: Trial, tolerance: tuple[float, float] | None) -> str:
    """One of `KINDS`, or "agreed", "undecided", "both raise", "unsupported" or "unrecorded"."""
    statuses = [run.status for run in trial.runs if run]
    if {"crashed", "timed_out"} & {*statuses}:
        return "crash"
    for status in ("unrecorded", "unsupported"):
        if status in statuses:
            return status
    grades = {accuracy.grade for accuracy in trial.accuracies}
    first, second = (list(outcome.by_path().values()) for outcome in trial.outcomes)
    is_comparable = first and [x.shape for x in first] == [x.shape for x in second]
    pairs = list(zip(first, second, strict=True)) if is_comparable else []
    if tolerance and pairs and all(_within(a, e, tolerance) for a, e in pairs):
        return "agreed"
    if "faulty" in grades:
        return "fault"
    if is_misshapen(trial, 0) or is_misshapen(trial, 1):
        return "shape"
    if not pairs:
        if "raised" not in statuses:
            return "undecided"
        return "exception" if first or second else "both raise"
    if all(meets(a, Expectation(e)) for a, e in pairs):
        return "agreed"
    if grades == {"sound"} and (kinds := {each._cause for each in trial.accuracies if each._cause}):
        return _SOUND_KINDS[max(kinds)]
    if tolerance:
        return "tolerance"
    return "agreed" if grades == {"sound"} else "undecided"


def _within(a: Any, e: Any, tolerance: tuple[float, float]) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UlpscopeWarning)
        return compare(a, e, rtol=tolerance[0], atol=tolerance[1]).ok
