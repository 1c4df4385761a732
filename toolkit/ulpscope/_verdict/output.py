"""One output of a trial: what each side gave for it, and the references that it is judged by."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ulpscope._arrays.formats import FLOATS, Array, coarsest
from ulpscope._common.errors import UlpscopeError
from ulpscope._interpreters.traits import Trait
from ulpscope._references.agreement import Split
from ulpscope._references.derivative import derivative_error
from ulpscope._references.inferred import Candidates, Inferred, Promoted, traits_of_all
from ulpscope._references.sample import Part
from ulpscope._references.truth import Truth
from ulpscope._sides.gradients import BackwardSide
from ulpscope._sides.side import Inputs, Outcome, Side

from . import thresholds
from .accuracy import Accuracy
from .decision import Decision
from .grade import grade, measure


@dataclass(frozen=True)
class References:
    """A truth for each side, or else a decision that needs none."""

    truths: Sequence[Truth] = ()
    # Set where there is no one exact value: an input is empty, the result is not unique, or there is none.
    decided: Decision | None = None
    # The positions of the sides that have no reference of their own, and use the other side's.
    borrowers: Sequence[int] = ()
    # Where the sides' own formulas differ.
    split: Split | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sampling:
    """The part of a larger result that an output holds."""

    part: Part
    shape: tuple[int, ...]

    def placed(self, accuracy: Accuracy) -> Accuracy:
        """With its worst index in terms of the whole result."""
        kept = tuple(self.part.of_result)
        worst = accuracy.worst and tuple(int(own[i]) for own, i in zip(kept, accuracy.worst, strict=True))
        return dataclasses.replace(accuracy, worst=worst, _places=kept)


@dataclass(eq=False)
class Output:
    sides: Sequence[Side]
    # In the place of "exact" may stand any result of the right kind.
    outcomes: Sequence[Outcome]
    inputs: Inputs
    references: References = References()
    # The function that says what both sides are meant to compute.
    definition: Candidates | None = None
    # The name of the input or parameter whose gradient this is.
    gradient_for: str = ""
    # The positions of the sides that are not deterministic.
    varying: Sequence[int] = ()
    # Set if a side's result was reshaped, by axes of length 1, to the shape that is meant.
    reshaped: bool = False
    sampling: Sampling | None = None
    checks_drift: bool = True
    _graded: dict[tuple[Truth, ...], list[Accuracy]] = field(default_factory=dict)

    @functools.cached_property
    def values(self) -> list[Array]:
        """Of the sides that gave a result."""
        return [each.value for each in self.outcomes if each.value is not None]

    @functools.cached_property
    def candidates(self) -> list[Candidates]:
        """Per side, the references that its own function offers."""
        return [Candidates(side, self.inputs, x) for side, x in zip(self.sides, self.values, strict=True)]

    @property
    def dtype(self) -> np.dtype | None:
        """The coarsest format among the results and inputs."""
        return coarsest(*(x.dtype for x in (*self.values, *self.inputs.arrays)))

    @property
    def by_own_formulas(self) -> bool:
        """Whether the references come from the sides themselves, since nothing says what is meant."""
        return self.definition is None and any(truth.is_inferred for truth in self.references.truths)

    @functools.cached_property
    def derivative_errors(self) -> list[float | None]:
        """For a gradient, how far each side's own formula is from the derivative of its forward pass."""
        return [
            derivative_error(side, self.inputs, self.gradient_for, truth.values())
            if isinstance(side, BackwardSide)
            else 0.0
            for side, truth in zip(self.sides, self.references.truths, strict=True)
        ]

    def note(self, *notes: str) -> None:
        self.references = dataclasses.replace(self.references, notes=(*self.references.notes, *notes))

    def accuracies(self, truths: Sequence[Truth]) -> list[Accuracy]:
        if (key := tuple(truths)) not in self._graded:
            found = self._measured(truths)
            inferred = [truth for truth in truths if isinstance(truth, Inferred)]
            if inferred and any(map(_may_be_normwise, found)):
                loose = self._measured([truth.loosened() for truth in inferred])
                found = [self._tempered(i, found, loose[i], inferred[i]) for i in range(len(found))]
            self._graded[key] = found
        return self._graded[key]

    def definition_accuracy(self, truth: Truth) -> Accuracy:
        """Of the definition's own result, in the dtype that it was given."""
        assert self.definition
        return measure("", Outcome(self.definition.formula.value), truth)

    def clears(self, truths: Sequence[Truth]) -> bool:
        return all(each.grade == "sound" for each in self.accuracies(truths))

    def _measured(self, truths: Sequence[Truth]) -> list[Accuracy]:
        found = []
        for side, outcome, truth in zip(self.sides, self.outcomes, truths, strict=True):
            outcome = exact_outcome(truth) if side.is_exact else outcome
            is_meant = self.definition is not None or not truth.is_inferred
            found.append(grade(side, outcome, self.inputs, truth, is_meant, self.checks_drift))
        return found

    def _tempered(self, index: int, strict: Sequence[Accuracy], loose: Accuracy, truth: Inferred) -> Accuracy:
        """Errors that are rounding at the output's scale are a fault only if they spoil many elements."""
        own, avoidable = strict[index], strict[1 - index].grade == "sound"
        if self.definition and self.sides[1 - index].is_exact:
            # The exact result does not show what an algorithm can do in this dtype. The definition does.
            avoidable = self.definition_accuracy(truth).grade == "sound"
        other_does_better = avoidable and not self.sides[1 - index].is_exact
        sizes = np.nan_to_num(np.abs(truth.values()), posinf=0)
        if own.grade != "sound" and loose.grade == "sound" and own._suspect is not None:
            floor = thresholds.PROMOTED_FLOOR * sizes.max() if isinstance(truth, Promoted) else 0
            by_design = Trait.NORMWISE in traits_of_all(self.candidates)
            spoiled = 0.0 if by_design else np.mean(own._suspect & (sizes > floor))
            lost_half = own.score > 2 ** (FLOATS[own._format].precision / 2)
            note = "its small elements are accurate only relative to the largest"
            if spoiled >= thresholds.MANY_ELEMENTS and own.grade == "faulty" and (avoidable or lost_half):
                own = dataclasses.replace(own, notes=(*own.notes, f"{note}, which an atol would hide"))
            elif spoiled and lost_half and truth.formula.side is not self.sides[index]:
                own = dataclasses.replace(own, grade="unclear", reason=note)
            else:
                notes = (*own.notes, note) if own.grade == "faulty" and sizes.any() else own.notes
                own = dataclasses.replace(loose, notes=notes)
        elif own.grade == "faulty" and not (sizes.any() or own._cause or other_does_better):
            reason = "the exact result is 0, which gives no scale"
            own = dataclasses.replace(own, grade="unclear", reason=reason)
        return own if sizes.any() else dataclasses.replace(own, amplification=0.0)


def _may_be_normwise(accuracy: Accuracy) -> bool:
    """Whether it fails on the size of its errors, which an algorithm may bound only in norm."""
    by_size = bool(accuracy._format) and not accuracy._symptom and accuracy._wide is None
    return accuracy.grade != "sound" and by_size


def exact_outcome(truth: Truth) -> Outcome:
    """What the side "exact" gives."""
    try:
        reference = truth.rounded()
    except UlpscopeError as error:  # an integer past 64 bits
        return Outcome(None, "unsupported", str(error).rstrip("."))
    if reference.undecided:
        return Outcome(None, "raised", f"the exact result is not known: {truth.method}")
    return Outcome(reference.value)
