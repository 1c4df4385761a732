"""One output of two functions, measured against whichever references are chosen for it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ulpscope._arrays.formats import FLOATS, coarsest
from ulpscope._references.inferred import Inferred, Meaning, Promoted
from ulpscope._sides.side import Inputs, Outcome, Side

from .accuracy import Accuracy
from .bias import examine
from .nonunique import seen
from .verdict import Verdict, judge, run

# The share of the elements that counts as many.
_MANY = 0.15
SUPPLY = (
    "Say what is computed: op= takes a catalogue name, a function that can be replayed, or us.define(...)."
)


@dataclass
class Sides:
    """`definition` is a third function that says what both sides are meant to compute."""

    sides: Sequence[Side]
    outcomes: Sequence[Outcome]
    inputs: Inputs
    definition: Meaning | None = None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        given = [outcome.value for outcome in self.outcomes if outcome.value is not None]
        self.values = [given[0] if outcome.value is None else outcome.value for outcome in self.outcomes]
        self.meanings = [
            Meaning(side, self.inputs, x) for side, x in zip(self.sides, self.values, strict=True)
        ]
        self.dtype = coarsest(*(x.dtype for x in (*self.values, *self.inputs.arrays)))

    def measure(self, truths: Sequence[Inferred]) -> tuple[list[Outcome], list[Accuracy]]:
        outcomes = [
            run(side, self.inputs, truth) if side.is_exact else outcome
            for side, outcome, truth in zip(self.sides, self.outcomes, truths, strict=True)
        ]

        def measured(truths: Sequence[Inferred]) -> list[Accuracy]:
            cases = zip(self.sides, outcomes, truths, strict=True)
            return [
                examine(side, got, self.inputs, truth, own=not self.definition) for side, got, truth in cases
            ]

        found = measured(truths)
        if any(
            side.grade != "sound" and side._format and not side._symptom and side._wide is None
            for side in found
        ):
            found = self._tempered(found, measured([truth.loosened() for truth in truths]), truths)
        return outcomes, found

    def clears(self, truths: Sequence[Inferred]) -> bool:
        return all(side.grade == "sound" for side in self.measure(truths)[1])

    def judge(self, truths: Sequence[Inferred]) -> Verdict:
        outcomes, accuracies = self.measure(truths)
        return judge(self.sides, outcomes, accuracies, self.inputs, *truths)

    def _tempered(
        self, strict: Sequence[Accuracy], loose: Sequence[Accuracy], truths: Sequence[Inferred]
    ) -> list[Accuracy]:
        """Errors that are rounding at the output's scale are a fault only if they spoil many elements."""
        seen(self.meanings)
        by_design, found = any(meaning.watch.normwise for meaning in self.meanings), []
        for index, (own, wide, truth) in enumerate(zip(strict, loose, truths, strict=True)):
            avoidable = strict[1 - index].grade == "sound"
            sizes = np.nan_to_num(np.abs(truth.values()), posinf=0)
            if own.grade != "sound" and wide.grade == "sound" and own._suspect is not None:
                share = np.mean(
                    own._suspect & (sizes > (2.0**-44 * sizes.max() if isinstance(truth, Promoted) else 0))
                )
                halved = own.score > 2 ** (FLOATS[own._format].precision / 2)
                note = "its small elements are accurate only relative to the largest"
                if not by_design and share >= _MANY and own.grade == "faulty" and (avoidable or halved):
                    own = dataclasses.replace(own, notes=(*own.notes, f"{note}, which an atol would hide"))
                elif halved and share and not by_design and truth.meaning.side is not self.sides[index]:
                    own = dataclasses.replace(own, grade="unclear", reason=note)
                else:
                    own = dataclasses.replace(
                        wide, notes=(*own.notes, *[note] * bool(own.grade == "faulty" and sizes.any()))
                    )
            elif (
                own.grade == "faulty"
                and not (sizes.any() or own._kind)
                and (self.sides[1 - index].is_exact or not avoidable)
            ):
                own = dataclasses.replace(
                    own, grade="unclear", reason="the exact result is 0, which gives no scale"
                )
            found.append(own if sizes.any() else dataclasses.replace(own, amplification=0.0))
        return found

    def withdrawn(self, verdict: Verdict, note: str, advice: str, cause: str = "undecided") -> Verdict:
        self.notes += [note] * bool(note)
        unclear = [
            dataclasses.replace(side, grade="unclear") if side.grade == "faulty" else side
            for side in (verdict.actual, verdict.expected)
        ]
        return dataclasses.replace(
            verdict,
            culprit="undecided",
            cause=cause,
            advice=advice,
            actual=unclear[0],
            expected=unclear[1],
            detail=verdict.detail * (cause != "undecided"),
        )
