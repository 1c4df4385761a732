"""The decision on two results for which there is no reference."""

from ulpscope._references.inferred import Candidates

from . import advice
from .accuracy import Accuracy
from .decision import Culprit, Decision
from .output import Output, References
from .terms import Cause


def without_reference(output: Output, tried: dict[str, Candidates]) -> References:
    notes = [
        f"{role}: {why}"
        for role, each in tried.items()
        if not each.formula.side.is_exact
        for why in each.lacks.values()
    ]
    unmeasured = [Accuracy(side.label) for side in output.sides]
    decision = Decision(Culprit.UNDECIDED, Cause.UNDECIDED, unmeasured, advice.SAY_WHAT_IS_MEANT)
    return References(decided=decision, notes=tuple(notes))
