"""The decision on results that have more than one right answer, by the property that defines them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, is_integer, widen
from ulpscope._common.result import percent
from ulpscope._interpreters.traits import Trait
from ulpscope._references.inferred import Candidates, traits_of_all
from ulpscope._references.invariants import (
    Reading,
    as_decomposition,
    as_selection,
    looks_decomposed,
    same_set,
    sound_residual,
)

from . import advice, thresholds
from .accuracy import Accuracy
from .decision import Advice, Culprit, Decision
from .terms import ROLES, Cause

# For each of two sides, its outputs.
Parts = Sequence[Sequence[Candidates]]
_INVARIANT = Advice(
    "Compare an invariant, such as the residual or |V₁ᴴV₂|, instead of the factors themselves."
)
_TIES = Advice(
    "Compare the selected values, not their indices; or keep ties out of the test, or sort stably."
)


def held_to(
    judge: Callable[[Parts], Decision | None], parts: Parts, definition: Sequence[Candidates]
) -> Decision | None:
    """A result with a valid property is still at fault if the definition's has another one."""
    decision = judge(parts)
    if not decision or not definition:
        return decision
    if decision.culprit is not Culprit.NEITHER and decision.cause is not Cause.DIFFERENT_FORMULA:
        return decision
    checks = [judge([own, definition]) for own in parts]
    wrong = [
        role for role, check in zip(ROLES, checks, strict=True) if not check or check.culprit != "neither"
    ]
    if not wrong:
        return decision
    if decision.culprit is Culprit.NEITHER and None in checks:
        return None
    cause = Cause.DIFFERENT_FORMULA
    return decision.but(culprit=Culprit.among(wrong), cause=cause, advice=advice.FOR_CAUSE[cause])


@dataclass(frozen=True)
class _Property:
    """Each way to read two results as a decomposition of one matrix, or as indices into one array."""

    sides: Sequence[Candidates]
    # Maps a side's outputs to its readings, by name.
    read: Callable[[Sequence[Array]], dict[str, Reading]]
    readings: Sequence[dict[str, Reading]]
    # The largest sound residual. It is 0 for indices.
    limit: float

    @property
    def valid(self) -> list[list[str]]:
        return [[name for name, each in own.items() if each.residual <= self.limit] for own in self.readings]

    @property
    def shared(self) -> list[Reading]:
        """Each side's figures for the first reading that is valid for both."""
        first, second = self.valid
        return next(([own[name] for own in self.readings] for name in first if name in second), [])

    def _words(self, residual: float) -> str:
        if self.limit:
            return f"residual {residual:.2g}"
        return f"{percent(residual)} of its indices are wrong" if residual else "its indices are valid"

    def decision(
        self, figures: Sequence[Reading], culprit: Culprit, cause: Cause, step: Advice, note: str = ""
    ) -> Decision:
        name = figures[1].name
        accuracies = [
            Accuracy(
                side.formula.side.label,
                grade="sound" if own.residual <= self.limit else "faulty" if culprit == role else "unclear",
                reason=self._words(own.residual) + ("" if own.name == name else f" as {own.name}"),
                dtype=side.formula.value.dtype.name,
                max_rel=own.residual,
            )
            for role, side, own in zip(ROLES, self.sides, figures, strict=True)
        ]
        bound = f"; a sound residual is under {self.limit:.1g}" if self.limit else ""
        return Decision(culprit, cause, accuracies, step, f"the defining property of {name}{bound}").but(note)

    def unaligned(self, figures: Sequence[Reading], note: str = "") -> Decision:
        return self.decision(figures, Culprit.UNDECIDED, Cause.DIFFERENT_FORMULA, advice.UNALIGNED, note)

    def _holds_in_float64(self, index: int, name: str) -> bool:
        if not self.sides[index].promoted:
            return False
        with ieee():
            reading = self.read([self.sides[index].formula.base]).get(name)
        return reading is not None and reading.residual <= self.limit

    def without_shared_reading(self) -> Decision | None:
        if all(valid := self.valid):
            return self.unaligned([own[names[0]] for own, names in zip(self.readings, valid, strict=True)])
        bad = valid.index([])
        if not (names := [name for name in valid[1 - bad] if name in self.readings[bad]]):
            return None
        name = min(names, key=lambda each: self.readings[bad][each].residual)
        figures, residual = [own[name] for own in self.readings], self.readings[bad][name].residual
        holds = self._holds_in_float64(bad, name)
        is_foreign = not self.limit or residual > thresholds.FOREIGN_RESIDUAL
        # Indices that rounding has moved are left to a reference. A result far from the property may be
        # meant as something else, unless the expected side has it.
        if (holds and not self.limit) or (is_foreign and ROLES[bad] == "expected"):
            return None
        if residual <= thresholds.FAULT_FACTOR * self.limit:
            step = Advice("Try more inputs: this residual is high, but proves no fault.")
            return self.decision(figures, Culprit.UNDECIDED, Cause.UNDECIDED, step)
        if holds or (self.limit and residual < thresholds.LOST_RESIDUAL):
            cause = Cause.PRECISION_LOSS
        else:
            cause = Cause.DIFFERENT_FORMULA if is_foreign else Cause.UNDECIDED
        step = Advice(f"Fix {ROLES[bad]}: its result is not {name}, and no tolerance should pass it.")
        return self.decision(figures, Culprit(ROLES[bad]), cause, step)


def _operands(sides: Sequence[Candidates]) -> list[Array]:
    """What may have been decomposed or ranked: the inputs, and then what the sides were seen to use."""
    return [*sides[0].formula.inputs.arrays, *(key for each in sides for key in each.formula.observed.keys)]


def _mirrored(x: Array) -> list[Array]:
    """A solver for Hermitian matrices reads one triangle, and takes the other to be its mirror image."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2] or is_integer(x.dtype):
        return []
    lower, mirror = np.tri(x.shape[-1], dtype=bool), x.conj().swapaxes(-1, -2)
    return [np.where(lower, x, mirror), np.where(lower, mirror, x)]


def _is_generic(matrix: Array) -> bool:
    """A matrix with structure, such as an orthogonal one, makes results valid by accident."""
    values = np.linalg.svd(widen(matrix), compute_uv=False)
    return bool(
        widen(matrix).all() and (values[..., -1] < values[..., 0] / thresholds.GENERIC_CONDITION).all()
    )


def _why_apart(outputs: Sequence[Sequence[Array]], spectrum: Array, limit: float) -> tuple[Cause, str]:
    """The cause, and a note, for two valid decompositions."""
    pairs = [(widen(a), widen(e)) for a, e in zip(*outputs, strict=True)]
    close = max(limit**0.5, thresholds.ALIKE_RESIDUALS * limit)

    def within(form: Callable[[Array], Array], bound: float) -> bool:
        return all(np.abs(form(a) - form(e)).max() <= bound * np.abs(e).max() for a, e in pairs)

    if within(np.asarray, thresholds.ROUNDING_RESIDUALS * limit):
        return Cause.ROUNDING, ""
    are_close = within(np.asarray, close)
    if not are_close and within(np.abs, close):
        return Cause.NON_UNIQUE, "they differ by the signs or phases of whole vectors"
    if not are_close and within(lambda x: np.sort(np.abs(x)), close):
        return Cause.NON_UNIQUE, "they give the values in another order"
    gaps = np.diff(np.sort(np.abs(spectrum)))
    if gaps.size and limit < gaps.min() < close:
        return Cause.ILL_CONDITIONED, "some values lie so close that rounding turns their vectors"
    return (
        (Cause.ROUNDING, "")
        if are_close
        else (Cause.NON_UNIQUE, "they are different bases for the same spaces")
    )


def on_decomposition(parts: Parts) -> Decision | None:
    """For eigenvectors, an SVD or a QR, whole or in part. None if the results are no such thing."""
    sides, outputs = [own[0] for own in parts], [[each.formula.value for each in own] for own in parts]
    first = sides[0].formula.inputs.arrays[0]
    is_square = first.ndim >= 2 and first.shape[-1] == first.shape[-2]
    are_spectra = is_square and all(len(own) == 1 and own[0].shape == first.shape[:-1] for own in outputs)
    with ieee():
        if not (are_spectra or any(map(looks_decomposed, outputs))):
            return None
    was_seen = Trait.DECOMPOSES in traits_of_all(sides)
    operands = _operands(sides) if was_seen or not are_spectra else []
    mirrored = [each for x in operands for each in _mirrored(x)] if was_seen else []
    for position, matrix in enumerate([*operands, *mirrored]):
        with ieee():
            if not any(readings := [as_decomposition(matrix, own) for own in outputs]):
                continue
            limit = sound_residual(matrix, [first, *outputs[0], *outputs[1]])
            found = _Property(sides, functools.partial(as_decomposition, matrix), readings, limit)
            if not any(found.valid) or not (was_seen or _is_generic(matrix)):
                continue
        if not (figures := found.shared):
            if position >= len(operands):
                continue  # nothing says which triangle is meant
            return found.without_shared_reading()
        with ieee():
            shapes = [[x.shape for x in own] for own in outputs]
            if shapes[0] != shapes[1] or not same_set(figures[0].invariant, figures[1].invariant, limit**0.5):
                return found.unaligned(
                    figures, "both are valid, but they hold different parts of the decomposition"
                )
            cause, note = _why_apart(outputs, figures[0].invariant, limit)
        are_real = are_spectra and not any(own[0].dtype.kind == "c" for own in outputs)
        if are_real and cause is Cause.ROUNDING and any(each.promoted or each.certified for each in sides):
            return None  # sorted eigenvalues are unique, and a reference says more
        step = advice.FOR_CAUSE[cause] if cause is Cause.ROUNDING else _INVARIANT
        return found.decision(figures, Culprit.NEITHER, cause, step, note)
    return None


def on_selection(parts: Parts) -> Decision | None:
    """For the indices of a sort, a top-k or an argmax. None if the results are no such thing."""
    sides = [own[0] for own in parts]
    a, e = (each.formula.value for each in sides)
    if not all(is_integer(x.dtype) and x.dtype != bool for x in (a, e)) or a.shape != e.shape:
        return None
    traits = traits_of_all(sides)
    if Trait.RANKS not in traits and a.size < thresholds.LEAST_INDICES:
        return None
    for position, key in enumerate(_operands(sides)):
        with ieee():
            readings = [as_selection(key, x) for x in (a, e)]
        found = _Property(sides, lambda outputs, key=key: as_selection(key, outputs[0]), readings, 0)  # type: ignore[misc]
        if figures := found.shared:
            return _on_valid_indices(found, figures, np.array_equal(a, e))
        if Trait.ANY_INDEX in traits and not np.array_equal(a, e):
            # These have no rule here, but indices that pick equal values are equally right.
            for name in readings[0].keys() & readings[1].keys():
                if np.array_equal(readings[0][name].invariant, readings[1][name].invariant):
                    figures = [Reading("indices of equal values", 0, key)] * 2
                    return found.decision(figures, Culprit.NEITHER, Cause.NON_UNIQUE, _TIES)
        is_input = position < len(sides[0].formula.inputs.arrays)
        one_is_valid = any(found.valid) and not all(found.valid)
        if is_input and one_is_valid and a.size > 1 and (decision := found.without_shared_reading()):
            return decision
    return None


def _on_valid_indices(found: _Property, figures: Sequence[Reading], are_equal: bool) -> Decision | None:
    best = [own[names[0]] for own, names in zip(found.readings, found.valid, strict=True)]
    if figures[0].unordered and not any(each.unordered for each in best):
        return None  # each is sorted, the other way round
    if are_equal:
        step = Advice("Both sides give the same indices, so test for equality.")
        return found.decision(figures, Culprit.NEITHER, Cause.ROUNDING, step)
    same_order = np.array_equal(figures[0].invariant, figures[1].invariant, equal_nan=True)
    note = (
        f"they select the same values, {'and break ties differently' if same_order else 'in another order'}"
    )
    return found.decision(figures, Culprit.NEITHER, Cause.NON_UNIQUE, _TIES, note)
