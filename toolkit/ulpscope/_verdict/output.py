"""One output of a trial: what each side gave for it, and the references that it is judged by."""

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ulpscope._arrays.blocks import LARGE, same_bits
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, Format, coarsest, format_of
from ulpscope._arrays.quantisation.precisions import Precision
from ulpscope._common import progress
from ulpscope._common.errors import NoReference, UlpscopeError
from ulpscope._common.result import count
from ulpscope._interpreters.opacity import why_opaque
from ulpscope._interpreters.recording import record
from ulpscope._interpreters.traits import Trait, traits_of
from ulpscope._interpreters.unwritten import unwritten
from ulpscope._references.agreement import Split
from ulpscope._references.derivative import derivative_error
from ulpscope._references.exact import OperatorTruth
from ulpscope._references.formula import Formula
from ulpscope._references.inferred import Candidates, Inferred, traits_of_all
from ulpscope._references.sample import Part
from ulpscope._references.truth import Truth, judged_dtype
from ulpscope._sides.gradients import BackwardSide
from ulpscope._sides.resolve import resolve
from ulpscope._sides.side import Inputs, Local, Outcome, Side

from .accuracy import Accuracy
from .decision import Decision
from .drift import checked_beyond_size
from .grade import measure
from .naming import find_edit
from .peers import Peers
from .precision.declared import Declared
from .precision.later import Earlier, Later
from .precision.recipes import RecipeSearch
from .small_elements import may_be_normwise, tempered
from .terms import Cause, Edit, Symptom

UNWRITTEN = Symptom(
    "unwritten results",
    "those results hold whatever was in the empty tensor, which may be right by luck",
    "Look at the kernel's bounds, its grid and the mask of its store.",
    Cause.DIFFERENT_FORMULA,
    is_never_meant=True,
)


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
    # The coarsest arithmetic that a side may use for its operands.
    precision: Precision | None = None
    # The first side's grade by that precision on other inputs.
    earlier: Earlier | None = None
    # The definition is one of the sides, and nobody has said that it is what is meant.
    is_definition_assumed: bool = False
    _graded: dict[tuple[Truth, ...], list[Accuracy]] = field(default_factory=dict)
    _measured: list[tuple[Array, Truth, Accuracy]] = field(default_factory=list)
    _edits: dict[int, Edit | None] = field(default_factory=dict)
    _candidates: dict[int, Candidates] = field(default_factory=dict)

    @functools.cached_property
    def values(self) -> list[Array]:
        """Of the sides that gave a result."""
        return [each.value for each in self.outcomes if each.value is not None]

    @property
    def candidates(self) -> list[Candidates]:
        """Per side, the references that its own function offers."""
        return list(map(self.candidate, range(len(self.sides))))

    @property
    def dtype(self) -> np.dtype | None:
        """The coarsest format among the results, or for integers among the inputs."""
        if dtype := coarsest(*(x.dtype for x in self.values)):
            return judged_dtype(dtype, self.inputs.arrays)
        return coarsest(*(x.dtype for x in self.inputs.arrays))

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
            self._graded[key] = [
                self._by_precision(index, self._graded_side(index, truth))
                for index, truth in enumerate(truths)
            ]
        return self._graded[key]

    def measured(self, value: Array, truth: Truth) -> Accuracy:
        """Element by element. A side is often the definition too, and is measured only once."""
        for other, same_truth, accuracy in self._measured:
            if same_truth is truth and same_bits(value, other):
                return accuracy
        self._measured.append((value, truth, measure("", Outcome(value), truth)))
        return self._measured[-1][-1]

    def definition_accuracy(self, truth: Truth) -> Accuracy:
        """Of the definition's own result, in the dtype that it was given."""
        assert self.definition
        return self.measured(self.definition.formula.value, truth)

    def clears(self, truths: Sequence[Truth]) -> bool:
        return all(each.grade == "sound" for each in self.accuracies(truths))

    def _peers(self, index: int, truth: Truth) -> Peers:
        peer = self.definition
        if not peer and truth.is_inferred and not self.sides[1 - index].is_exact:
            peer = self.candidates[1 - index]
        return Peers(
            truth,
            peer.formula if peer else None,
            self.definition is not None,
            lambda value: self.measured(value, truth),
            self.sampling.part.of_result if self.sampling else list(map(range, truth.shape)),
        )

    def _graded_side(self, index: int, truth: Truth, seeks_edit: bool = True) -> Accuracy:
        """By its largest error, then by its errors in norm, then by what rounding cannot do."""
        side = self.sides[index]
        outcome = exact_outcome(truth) if side.is_exact else self.outcomes[index]
        if (value := outcome.value) is None:
            return measure(side.label, outcome, truth)
        if value.size > LARGE and truth.is_inferred and self.candidate(index).formula.is_transparent:
            _ = self.candidate(index).promoted  # needed below, and best run before the grades take memory
        accuracy = self.measured(value, truth)
        if (where := unwritten(side, self.inputs, value)) is not None and accuracy._ulps is not None:
            return _left_unwritten(dataclasses.replace(accuracy, side=side.label), where.reshape(truth.shape))
        if accuracy.grade != "sound" and accuracy._format and (form := self._autocast_format(index)):
            accuracy = self.measured(value, truth := truth.computing_in(form))
            note = f"autocast asks for {form.name}, so it is judged in that"
            accuracy = dataclasses.replace(accuracy, notes=(*accuracy.notes, note))
        peers = self._peers(index, truth)
        # Against a result of zeros, errors have no norm to be compared with.
        is_zero = isinstance(truth, Inferred) and not truth.values().any()
        is_open = accuracy.grade != "faulty" or may_be_normwise(accuracy)
        has_norm = not (side.is_exact or is_zero or self._is_normwise(truth))
        in_norm = peers.in_norm(accuracy) if is_open and has_norm else None
        is_settled = in_norm is not None and in_norm.grade == "faulty"
        if isinstance(truth, Inferred) and not is_settled and may_be_normwise(accuracy):
            loose, formula, traits = (
                self.measured(value, truth.loosened()),
                self.candidate(index).formula,
                traits_of_all(self.candidates),
            )
            accuracy = tempered(accuracy, loose, formula, truth, peers, traits)
        if is_zero:
            accuracy = dataclasses.replace(accuracy, amplification=0.0)
        if in_norm and accuracy.grade != "faulty":
            accuracy = in_norm
        accuracy = peers.by_jumps(accuracy)
        if self.checks_drift and not side.is_exact and accuracy._ulps is not None:
            accuracy = checked_beyond_size(accuracy, self.candidate(index), truth, peers)
        is_meant = self.definition is not None or not truth.is_inferred
        if (
            seeks_edit
            and accuracy.grade == "unclear"
            and (accuracy._finding or accuracy.score > accuracy.sound_score)
            and is_meant
            and not self.precision
        ):
            accuracy = self._by_edit(index, accuracy)
        return dataclasses.replace(accuracy, side=side.label)

    def _by_precision(self, index: int, accuracy: Accuracy) -> Accuracy:
        """What the format of its result does not explain, that of its operands may."""
        if not self.precision or accuracy._symptom or not accuracy._format or self.sides[index].is_exact:
            return accuracy
        is_sound = accuracy.grade == "sound"
        if is_sound and (FLOATS[accuracy._format].bits > 16 or self.candidate(index) is self.definition):
            return accuracy
        try:
            with ieee():
                given = (
                    self.recipe_search(index),
                    self.precision,
                    self.candidate(index).formula.side,
                    accuracy,
                )
                declared = Later(*given, self.earlier) if self.earlier and not index else Declared(*given)
                return declared.reviewed() if is_sound else declared.graded()
        except NoReference as error:
            reason = f"it cannot be judged in {self.precision.name}, since {error}"
            unjudged = dataclasses.replace(accuracy, grade="unclear", reason=reason, sound_ulp=math.nan)
            return accuracy if is_sound else unjudged

    def recipe_search(self, index: int, most_elementwise: float = math.inf) -> RecipeSearch:
        """For the way in which this side quantises the operands of what is meant."""
        reference, value = self._editable(index), self.candidate(index).formula.value
        if reference is None or why_opaque(reference.side, self.inputs):
            raise NoReference("the steps of the reference cannot be seen")
        if any(x.dtype.kind == "c" for x in (value, *self.inputs.arrays)) or not value.size:
            raise NoReference("only real, non-empty results have a quantised form")
        is_large = max(x.size for x in (value, *self.inputs.arrays)) > most_elementwise
        if is_large and not self.multiplies_matrices():
            raise NoReference("it is large, and has no product")
        tape = record(reference.side, self.inputs, format_of(value.dtype))
        return RecipeSearch(tape, self.inputs, value, either_axis=bool(self.gradient_for))

    def multiplies_matrices(self) -> bool:
        truths = self.references.truths
        names = (
            name
            for x in truths
            for name in (x.formula.observed.names if isinstance(x, Inferred) else [x.name])
        )
        return any(Trait.CONTRACTS in traits_of("", name) for name in names)

    def _autocast_format(self, index: int) -> Format | None:
        if self.sides[index].is_exact or self.sides[index].framework != "torch":
            return None
        names = self.candidate(index).formula.observed.autocast
        return max((FLOATS[name] for name in names), key=lambda form: form.eps, default=None)

    def _is_normwise(self, truth: Truth) -> bool:
        """Whether it rests on an algorithm whose errors need not follow each element's noise, as an FFT's."""
        return isinstance(truth, Inferred) and Trait.NORMWISE in truth.formula.observed.traits

    def _by_edit(self, index: int, accuracy: Accuracy) -> Accuracy:
        """An error too small to prove a fault by its size still proves one by its shape."""
        if (edit := self.edit(index)) is None or edit.is_narrowing:
            return accuracy
        finding = "rounding could excuse an error of that size, but another formula explains it"
        return dataclasses.replace(
            accuracy, grade="faulty", reason="", _finding=finding, _cause=Cause.DIFFERENT_FORMULA
        )

    def edit(self, index: int) -> Edit | None:
        """The edit of what is meant, or else of the other side, that gives this side's result."""
        if index not in self._edits:
            progress.step("looking for the edit")
            reference, own = self._editable(index), self.candidate(index).formula
            self._edits[index] = find_edit(reference, own.side, own.value) if reference else None
        return self._edits[index]

    def _editable(self, index: int) -> Formula | None:
        if self.sampling:
            return None
        truth = next(iter(self.references.truths), None)
        if isinstance(truth, OperatorTruth):
            # torch's spelling can be taken apart furthest, but is not worth an import.
            for backend in ("torch", "numpy") if "torch" in sys.modules else ("numpy",):
                with contextlib.suppress(UlpscopeError):
                    if isinstance(side := resolve(backend, truth.op), Local):
                        side = dataclasses.replace(side, framework=backend)
                        return Formula(side, self.inputs, self.candidate(index).formula.value)
            return None
        function = self.definition or self.candidate(1 - index)
        is_other = (
            function is not self.candidate(index) or self.precision
        ) and function.formula.is_transparent
        return function.formula if is_other and not function.formula.quantises else None

    def candidate(self, index: int) -> Candidates:
        """The references that one side's own function offers."""
        if index not in self._candidates:
            side, value, meant = self.sides[index], self.outcomes[index].value, self.definition
            assert value is not None
            if meant and is_same_code(side, meant.formula.side) and same_bits(value, meant.formula.value):
                return meant
            shape = truths[index].shape if (truths := self.references.truths) else value.shape
            self._candidates[index] = Candidates(side, self.inputs, value.reshape(shape))
        return self._candidates[index]

    def keep_quantisation(self) -> None:
        """From here on, casts to 8 bits are part of each function's formula."""
        self._candidates = {i: each.with_quantisation() for i, each in self._candidates.items()}
        self.definition = self.definition and self.definition.with_quantisation()


def _left_unwritten(accuracy: Accuracy, where: Array) -> Accuracy:
    first = [int(i) for i in np.unravel_index(where.argmax(), where.shape)]
    finding = (
        f"it never writes {np.count_nonzero(where):,} of {count(where.size, 'result')}, the first at {first}"
    )
    return dataclasses.replace(
        accuracy,
        grade="faulty",
        reason="",
        _finding=finding,
        _cause=UNWRITTEN.cause,
        _symptom=UNWRITTEN,
        _decisive=where,
    )


def is_same_code(one: Side, other: Side) -> bool:
    return (
        type(one) is type(other)
        and one.function is other.function
        and (one.backend, one.device) == (other.backend, other.device)
    )


def exact_outcome(truth: Truth) -> Outcome:
    """What the side "exact" gives."""
    try:
        reference = truth.rounded()
    except UlpscopeError as error:  # an integer past 64 bits
        return Outcome(None, "unsupported", str(error).rstrip("."))
    if reference.undecided:
        return Outcome(None, "raised", f"the exact result is not known: {truth.method}")
    return Outcome(np.asarray(reference.value))
