"""The facts behind a verdict, as the rules read and change them."""

import dataclasses
import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ulpscope._references.agreement import Split

from .accuracy import Accuracy
from .terms import ROLES, Cause, Edit, Symptom


class Culprit(enum.StrEnum):
    """From the mildest answer to the gravest."""

    NEITHER = "neither"
    UNDECIDED = "undecided"
    EXPECTED = "expected"
    ACTUAL = "actual"
    BOTH = "both"

    @classmethod
    def among(cls, roles: Sequence[str]) -> "Culprit":
        """For one blamed role, or for both."""
        return cls.BOTH if len(roles) > 1 else cls(roles[0])

    @property
    def roles(self) -> tuple[str, ...]:
        """The roles that are blamed."""
        return tuple(role for role in ROLES if self in (role, Culprit.BOTH))


class Advice(NamedTuple):
    """A next step. `shell` is its wording for the command line, if `python` names Python calls."""

    python: str
    shell: str = ""


@dataclass(frozen=True)
class Decision:
    """On one output."""

    culprit: Culprit
    cause: Cause
    accuracies: Sequence[Accuracy]
    advice: Advice
    # How the reference was had; "" if there is none.
    reference: str = ""
    notes: tuple[str, ...] = ()
    symptom: Symptom | None = None
    # Where the sides' own formulas differ, until a rule has explained that.
    split: Split | None = None
    # The positions of the sides whose results vary even in float64.
    random: Sequence[int] = ()
    # The values are sound, but not in the shape that is meant.
    shape_mismatch: bool = False
    # The edit that reproduces one side, and which side matches what with it.
    edit: Edit | None = None
    matches: str = ""
    # A side may quantise on purpose, and no precision was declared.
    may_quantise: bool = False

    def but(self, note: str = "", **changes: Any) -> "Decision":
        notes = (note, *self.notes) if note else self.notes
        return dataclasses.replace(self, notes=notes, **changes)

    def withdrawn(self, note: str, advice: Advice, cause: Cause = Cause.UNDECIDED) -> "Decision":
        """With no side blamed and none cleared."""
        return self.but(
            note,
            culprit=Culprit.UNDECIDED,
            cause=cause,
            advice=advice,
            accuracies=[doubted(each) for each in self.accuracies],
            symptom=None if cause is Cause.UNDECIDED else self.symptom,
        )

    def final_accuracies(self) -> list[Accuracy]:
        """Each side's figures, with the grade that this decision gives it."""

        def graded(role: str, accuracy: Accuracy) -> Accuracy:
            if role in self.culprit.roles:
                return dataclasses.replace(accuracy, grade="faulty")
            if self.culprit is Culprit.NEITHER:
                return dataclasses.replace(accuracy, grade="sound")
            if self.culprit is Culprit.UNDECIDED and all(each.grade == "sound" for each in self.accuracies):
                return dataclasses.replace(accuracy, grade="unclear", reason=next(iter(self.notes), ""))
            return doubted(accuracy)

        return list(map(graded, ROLES, self.accuracies))


def doubted(accuracy: Accuracy) -> Accuracy:
    return dataclasses.replace(accuracy, grade="unclear") if accuracy.grade == "faulty" else accuracy
