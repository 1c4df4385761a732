"""The verdict on one output of two functions, each measured against what it computes in high precision."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ._accuracy import Accuracy, measure
from ._backends import Inputs, Outcome, Side
from ._bias import examine
from ._formats import FLOATS, coarsest, is_integer
from ._formulas import Split, known, split_of
from ._ieee import ieee
from ._meaning import Inferred, Meaning, Promoted, Replayed
from ._nonunique import seen
from ._properties import DECOMPOSES, UNORDERED, is_reordered
from ._result import count
from ._symptoms import constant_scale, misplaces, tail
from ._verdict import ROLES, Verdict, advice_for, judge, run

# The share of the elements that counts as many.
_MANY = 0.15
_SUPPLY = (
    "Say what is computed: op= takes a catalogue name, a function that can be replayed, or us.define(...)."
)


@dataclass
class Inquiry:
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

    def verdict(self) -> Verdict:
        verdict = self._by_definition(self.definition) if self.definition else self._by_own_formulas()
        return dataclasses.replace(verdict, notes=tuple(dict.fromkeys((*self.notes, *verdict.notes))))

    def _undecided(self, advice: str, meanings: Sequence[tuple[str, Meaning]]) -> Verdict:
        for role, meaning in meanings:
            if not meaning.side.is_exact:
                self.notes += [f"{role}: {why}" for why in meaning.lacks.values()]
        actual, expected = (Accuracy(side.label) for side in self.sides)
        return Verdict("undecided", "undecided", advice, None, actual, expected, "none", ())

    def _measure(self, truths: Sequence[Inferred]) -> tuple[list[Outcome], list[Accuracy]]:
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

    def _clears(self, truths: Sequence[Inferred]) -> bool:
        return all(side.grade == "sound" for side in self._measure(truths)[1])

    def _judge(self, truths: Sequence[Inferred]) -> Verdict:
        outcomes, accuracies = self._measure(truths)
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

    def _by_definition(self, definition: Meaning) -> Verdict:
        promoted = definition.promoted if self._all_narrow() else None
        if promoted and definition.watch.thorough and known(promoted).all():
            # Float64 is so much finer than 16 bits that a replay would add nothing.
            coarse = self._is_coarse() and not definition.watch.follows_dtype
            if coarse or self._clears([promoted] * 2):
                return self._judge([promoted] * 2)
        if certified := definition.certified:
            return self._judge([certified] * 2)
        if promoted:
            return self._guarded(self._judge([promoted] * 2), [promoted] * 2)
        return self._undecided(_SUPPLY, [("op", definition)])

    def _all_narrow(self) -> bool:
        return all(meaning.is_narrow or is_integer(meaning.value.dtype) for meaning in self.meanings)

    def _is_coarse(self) -> bool:
        return self.dtype is not None and self.dtype.itemsize < 4

    def _split(self, truths: Sequence[Inferred | None]) -> Split | None:
        one, other = truths
        return split_of(one, other, self.dtype) if one and other else None

    def _by_own_formulas(self) -> Verdict:
        # Float64 may not hold integers, so those are replayed first.
        promoted = [None if m.all_integers and m.certified else m.promoted for m in self.meanings]
        if verdict := self._by_promotion(promoted):
            return self._typed(verdict)
        truths: list[Inferred | None] = []
        for meaning, rough in zip(self.meanings, promoted, strict=True):
            finer = meaning.certified
            truths.append(
                rough if not finer or (rough and known(rough).sum() > known(finer).sum()) else finer
            )
        if (split := self._split(truths)) and split.kind == "noise":
            # One promoted run has kept some rounding. Only those that cannot have are still of use.
            truths = [
                t if isinstance(t, Replayed) or (t and t.meaning.watch.thorough) else None for t in truths
            ]
        elif split and (verdict := self._apart(split, [truth for truth in truths if truth])):
            return verdict
        if truths[0] and truths[1] and (known(truths[0]) != known(truths[1])).any():
            # A reference that is known wherever the other is, and beyond, serves both sides.
            first, second = known(truths[0]), known(truths[1])
            truths = [
                None if (first <= second).all() else truths[0],
                None if (second <= first).all() else truths[1],
            ]
        borrowers = [truth is None for truth in truths]
        if not (some := truths[1] or truths[0]) or (
            isinstance(some, Promoted) and any(borrowers) and not self._all_narrow()
        ):
            return self._undecided(_SUPPLY, list(zip(ROLES, self.meanings, strict=True)))
        verdict = self._guarded(self._judge(used := [truth or some for truth in truths]), used)
        return self._typed(self._borrowed(self._agreed(verdict), borrowers))

    def _by_promotion(self, promoted: Sequence[Inferred | None]) -> Verdict | None:
        """None unless the promoted references settle it without a replay."""
        usable = [truth for truth in promoted if truth and known(truth).all()]
        if len(usable) == 2 and (split := self._split(usable)):
            # In float32, a kernel's approximation can outlast promotion and pass for another formula.
            coarse = self._is_coarse() and split.kind == "formula"
            return self._apart(split, usable) if coarse and self._clears(usable) else None
        if len(usable) == 2:
            settled = not any(m.watch.follows_dtype for m in self.meanings) or self._clears(usable)
            return self._agreed(self._judge(usable)) if settled else None
        lone = usable and None in promoted and self._all_narrow() and usable[0].meaning.watch.thorough
        if lone and self._clears(usable * 2):
            return self._borrowed(self._judge(usable * 2), [truth is None for truth in promoted])
        return None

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

    def _guarded(self, verdict: Verdict, truths: Sequence[Inferred]) -> Verdict:
        for role, truth in zip(ROLES, truths, strict=True):
            if (
                verdict.culprit in (role, "both")
                and isinstance(truth, Promoted)
                and truth.meaning.watch.follows_dtype
            ):
                note = "a threshold follows the dtype, so that float64 may compute something else"
                return self.withdrawn(verdict, note, _SUPPLY)
        return verdict

    def _agreed(self, verdict: Verdict) -> Verdict:
        """Sides that agree on something else than the reference may both mean that."""
        same = np.array_equal(self.values[0], self.values[1])
        discrete = same and (verdict.cause == "type_semantics" or is_integer(self.values[0].dtype))
        names = {name for meaning in self.meanings for name in meaning.watch.names}
        if verdict.cause == "precision_loss" and any(name.startswith("upsample") for name in names):
            return self.withdrawn(
                verdict, "interpolation rounds its positions, which no probe moves", _SUPPLY
            )
        if verdict.cause == "precision_loss" and "autocast" in names:
            self.notes.append(
                "autocast narrows on purpose; return its format to have the result judged in that"
            )
        if verdict.culprit == "both" and (verdict.cause == "different_formula" or discrete):
            note = "both sides differ alike from unbounded arithmetic, which may be what they are meant to do"
            return self.withdrawn(verdict, note, _SUPPLY)
        return verdict

    def _borrowed(self, verdict: Verdict, borrowers: Sequence[bool]) -> Verdict:
        """A side without a reference of its own may simply compute something else."""
        for index in (i for i in range(2) if borrowers[i] and not self.sides[i].is_exact):
            role, other = ROLES[index], ROLES[1 - index]
            own, partner = getattr(verdict, role), getattr(verdict, other)
            why = next(reversed(self.meanings[index].lacks.values()), "its own is incomplete")
            self.notes.append(f"{role} is measured against the formula of {other}, since {why}")
            lost = own._format and own.scale_ulp > max(0.25 / FLOATS[own._format].eps, 32 * partner.scale_ulp)
            if verdict.culprit == "neither" and lost:
                note = f"the input amplifies rounding enough to excuse {role}, but {other} loses far less"
                return self.withdrawn(verdict, note, "Try an input that amplifies rounding less.")
            if verdict.culprit != role or verdict.cause not in ("different_formula", "undecided"):
                continue
            if any("rotated" in note for note in verdict.notes):
                continue
            if self.sides[index].reruns or role == "expected":
                cause = "different_formula" if verdict.detail else verdict.cause
                note = f"{role} does not compute what {other} does"
                return self.withdrawn(verdict, note, advice_for("unaligned"), cause)
        return verdict

    def _typed(self, verdict: Verdict) -> Verdict:
        """Whether the sides differ because their frameworks promote mixed inputs differently."""
        arrays, (a, e) = self.inputs.arrays, self.values
        if len({x.dtype for x in arrays}) == 1 or self.dtype is None or not all(s.reruns for s in self.sides):
            return verdict
        whole = is_integer(a.dtype) and is_integer(e.dtype)
        sound = verdict.culprit == "neither" and verdict.cause in ("rounding", "ill_conditioned")
        if (np.array_equal(a, e) if whole else a.dtype == e.dtype) or not (
            sound or verdict.cause == "type_semantics"
        ):
            return verdict
        with ieee():
            alike = self.inputs.replaced([x.astype(self.dtype) for x in arrays])
        first, second = (side.run(alike).value for side in self.sides)
        if (
            first is None
            or second is None
            or (not np.array_equal(first, second) if whole else first.dtype != second.dtype)
        ):
            return verdict
        self.notes.append(f"one side first casts the inputs to {self.dtype}, by its rules of promotion")
        return dataclasses.replace(
            verdict, culprit="neither", cause="type_semantics", advice=advice_for("type_semantics")
        )

    def _apart(self, split: Split, truths: Sequence[Inferred]) -> Verdict | None:
        """The references differ. None if that is only the trace of a fault, which is then the news."""
        (a, e), where, verdict = split.values, split.where, self._judge(truths)
        sides = (verdict.actual, verdict.expected)
        if split.kind == "tie" and split.nearby is not None:
            for own, other, truth in ((a, e, truths[1]), (e, a, truths[0])):
                if np.isnan(own[where]).all() and np.allclose(other[where], split.nearby[where], 1e-6, 1e-6):
                    self.notes.append(
                        "the NaN comes from a step such as 0/0 or 0·∞, where the function has a limit"
                    )
                    return self._judge([truth] * 2)
        for side, truth in zip(sides, truths, strict=True):
            if isinstance(truth, Promoted) and side.grade == "faulty" and side.max_abs > split.largest:
                return None
        neither = "neither" if verdict.culprit == "neither" else "undecided"
        kinds = [is_integer(x.dtype) for x in self.values]
        truth_values = [x.dtype == bool for x in self.values]
        counted = truth_values[0] != truth_values[1] and np.array_equal(a != 0, e != 0)
        if counted or (kinds[0] != kinds[1] and split.largest < 1):
            index = (truth_values if counted else kinds).index(True)
            self.notes.append(f"{ROLES[index]} cuts the result to {self.values[index].dtype}")
            return dataclasses.replace(
                verdict, culprit=neither, cause="type_semantics", advice=advice_for("type_semantics")
            )
        names = seen(self.meanings)[0]
        if any(map(UNORDERED.search, names)) and not any(kinds) and is_reordered(a, e):
            self.notes.append("they hold the same values, in an order that the operation leaves open")
            return dataclasses.replace(
                verdict,
                culprit=neither,
                cause="non_unique",
                advice="Sort both results before comparing them.",
            )
        if all(any(map(DECOMPOSES.search, meaning.watch.names)) for meaning in self.meanings):
            with ieee():
                flipped = a.size > 1 and np.allclose(np.abs(a), np.abs(e), 0, 1e-6 * np.abs(e).max())
            if flipped:
                self.notes.append("they differ only by signs, which a decomposition leaves open")
                return dataclasses.replace(
                    verdict,
                    culprit=neither,
                    cause="non_unique",
                    advice="Fix the signs on both sides, or compare an invariant.",
                )
            return self.withdrawn(
                verdict,
                "they differ in high precision, but may only use different bases",
                "Diagnose the decomposition on its own.",
            )
        return self._different(verdict, split)

    def _different(self, verdict: Verdict, split: Split) -> Verdict:
        (a, e), where = split.values, split.where
        with ieee():
            share = split.largest / (float(np.abs(e).max(initial=0, where=np.isfinite(e))) or 1)
        differing = f"{int(where.sum()):,} of {count(where.size, 'element')}"
        amount = (
            f"up to {split.largest:.2g} ({share:.2g} of the largest result)"
            if np.isfinite(share)
            else "a NaN or infinity"
        )
        note = f"in high precision {differing} still differ, by {amount}"
        if split.kind == "tie":
            note += "; they agree at nearby inputs, so they differ in the rule for exactly these values"
        elif self.dtype and share < 2 * FLOATS[np.empty(0, self.dtype).real.dtype.name].eps:
            note += f"; that is within {self.dtype}'s rounding, so a tolerance may well hide it"
        self.notes.append("each side's error is measured against its own formula")
        detail, evidence = tail(where) or constant_scale(a, e) or ("", "")
        evidence = evidence.replace("its results", "actual's results").replace(
            "the reference's", "expected's"
        )
        verdict = self.withdrawn(verdict, note, advice_for("unaligned"), "different_formula")
        verdict = dataclasses.replace(
            verdict, detail=detail, notes=(*verdict.notes, *[evidence] * bool(detail))
        )
        if detail.startswith("last"):
            with ieee():
                noise = float(np.nan_to_num(np.median(np.abs(a - e)[where]), nan=1)) / 4
            moves = [
                misplaces(side, x, self.inputs, where, noise)
                for side, x in zip(self.sides, self.values, strict=True)
            ]
            if set(moves) == {True, False} and (truth := self.meanings[moves.index(False)]):
                reference = truth.promoted or truth.certified
                if reference and measure("", self.outcomes[moves.index(True)], reference).grade == "faulty":
                    self.notes.pop(-2)
                    return self._judge([reference] * 2)
        return verdict
