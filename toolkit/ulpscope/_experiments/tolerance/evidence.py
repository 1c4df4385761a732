"""What two sides did on a series of draws. Tolerances are fitted to it and reported from it."""

import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from ulpscope._arrays.convert import working_dtype
from ulpscope._arrays.formats import Array, is_integer, widen
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import count, figure, percent
from ulpscope._operators.distributions import Cell, shape_text
from ulpscope._sides.machine import machine_of, versions
from ulpscope._sides.side import Inputs, Side
from ulpscope._verdict.decision import Culprit
from ulpscope._verdict.grade import is_surprising
from ulpscope._verdict.terms import ROLES, Cause
from ulpscope._verdict.trial import Spec, Trial

from .fit import Gaps, GapTable, fit, fit_relative, misses, rate_bound
from .planted_bugs import ZEROS, plant
from .portability import OtherImplementations
from .spec_facts import facts_of
from .tolerance import Tolerance, check_text, notes_on_outputs, split_bugs

MIN_DRAWS = 10
_BUG_DRAWS = 20
# The draws that the exported test stores: the first few, and then some more of other shapes.
_SAMPLES = 3
_MOST_SAMPLES = 12
# References are costly, so at most the first draws and those with the largest gaps are judged.
_JUDGED_DRAWS = 30
_SUSPECTS = 10
# A tolerance that is this many times the largest gap gets a note.
_LOOSE = 30

Track = Callable[[Iterable[int], int, str], Iterable[int]]
# From the number of a random stream and an index to a draw.
Drawer = Callable[[int, int], Inputs]


class NoTolerance(UlpscopeError):
    """No tolerance fits the draws. `reason` is a clause, for a report that goes on without one."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(f"{reason[0].upper()}{reason[1:]}. {advice}".rstrip())
        self.reason = reason


def culprit_by(faults: Mapping[str, int], cleared: bool) -> str:
    """From each role's faulty draws, and whether every judged draw was sound."""
    if blamed := [role for role in ROLES if faults[role]]:
        return str(Culprit.among(blamed))
    return "neither" if cleared else "undecided"


class Study:
    """Evidence from trials of two prepared sides.

    With several `kinds` of draw in equal shares, each is held to the target rate on its own. `most_judged`
    limits the first draws that are judged, and also the worst ones. `cells` say how inputs are drawn.
    """

    def __init__(
        self,
        spec: Spec,
        sides: Sequence[Side],
        portable: bool,
        seed: int,
        kinds: int = 1,
        most_judged: int = _JUDGED_DRAWS,
        cells: Sequence[Cell] = (),
    ) -> None:
        self.cells = tuple(cells)
        self.spec, self.facts, self.sides = spec, facts_of(spec), (sides[0], sides[1])
        self.portable, self.seed, self.kinds, self.most_judged = portable, seed, kinds, most_judged
        self.others = OtherImplementations(spec, sides)
        # The sides compute different formulas.
        self.unaligned = False
        # For a recording it is replaced by that one's, even if one side ran here.
        self.machine = machine_of(self.sides)
        # A recording that lacks some of the drawn shapes.
        self.partial = False
        self.seen: list[Gaps] = []
        # As `seen`, widened to what other sound implementations do if the tolerance is to be portable.
        self.envelope: list[Gaps] = []
        self.fresh: list[Gaps] = []
        self.planted: dict[str, list[Gaps]] = defaultdict(list)
        self.grades: list[tuple[str, ...]] = []
        # The draws with the largest gaps that are not judged yet, by severity. They set the tolerance.
        self.suspects: list[tuple[float, Trial]] = []
        # The suspects that were judged last.
        self.worst: list[Trial] = []
        self.samples: list[Trial] = []
        self.shapes: dict[str, None] = {}
        self.dtypes: dict[str, None] = {}
        self.result_dtypes: set[np.dtype] = set()
        self.notes = list(self.facts.notes)
        self.has_nan = False
        # The rtol and atol that `check` arrived at.
        self.limits = (0.0, 0.0)

    def fork(self) -> "Study":
        """A copy to add draws to, so that work cancelled halfway changes nothing."""
        twin = copy.copy(self)
        for name in ("seen", "envelope", "grades", "suspects", "notes"):
            setattr(twin, name, copy.copy(getattr(self, name)))
        return twin

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def run(
        self,
        case: Drawer,
        draws: int,
        rounds: Sequence[int],
        false_alarm: float,
        track: Track,
        bug_draws: int = _BUG_DRAWS,
    ) -> None:
        """Fit on `draws` cases of stream 0, and check on the streams after it."""
        for index in track(range(draws), draws, "fitting"):
            self.draw(case(0, index), with_bugs=index < bug_draws)
        if len({tuple(x.tobytes() for x in trial.inputs.arrays) for trial in self.samples}) == 1:
            self.note("the first draws were all the same input, so the rate may hold for that input only")
        self.check(case, rounds, false_alarm, track)

    def draw(self, inputs: Inputs, with_bugs: bool) -> None:
        """Run one fitting draw. The first ones are judged at once; of the rest, only the worst will be."""
        trial = Trial(self.spec, self.sides, inputs)
        _results(trial)  # refuses before a reference is computed
        judged = len(self.grades) < self._budget(inputs)
        if judged:
            self.judge(trial)
        self.measure(trial, with_bugs)
        if not judged:
            self._suspect(self.seen[-1], trial)

    def measure(self, trial: Trial, with_bugs: bool) -> None:
        """Add the gaps between the sides, which needs no reference. Raises if no tolerance applies."""
        inputs, (actual, expected) = trial.inputs, _results(trial)
        shape = " and ".join(shape_text(x.shape) for x in inputs.arrays)
        if len(self.samples) < (_SAMPLES if shape in self.shapes else _MOST_SAMPLES):
            self.samples.append(_snapshot(trial))
        dtype = working_dtype(inputs.arrays)
        self.shapes[shape] = self.dtypes[dtype.name] = None
        # Those of the outputs that were joined, which leaves out integers beside floats.
        outputs = (x for outcome in trial.outcomes for x in outcome.outputs.values())
        dtypes = {actual.dtype, expected.dtype}
        dtypes |= {x.dtype for x in outputs if is_integer(x.dtype) == is_integer(actual.dtype)}
        self.result_dtypes |= dtypes
        self.has_nan |= bool(np.isnan(widen(expected)).any())
        for role, value in zip(ROLES, (actual, expected), strict=True):
            if is_surprising(value.dtype, dtype, self.facts.op.result if self.facts.op else None):
                self.note(f"{role} returns {value.dtype} for {dtype} inputs")
        self.seen.append(gaps := self._gaps(actual, expected))
        if self.portable:
            gaps = self.others.widened(gaps, inputs, (actual, expected), dtypes)
        self.envelope.append(gaps)
        if with_bugs:
            # A gradient's last input is dy.
            main = -1 if self.facts.gradients else 0
            for name, result in plant(actual, inputs, lambda x: self.spec.run(self.sides[0], x).value, main):
                self.planted[name].append(self._gaps(result, expected))

    def judge(self, trial: Trial) -> None:
        """Add the sides' grades. The first trial also shows which evaluation orders do not deserve room."""
        if self.portable and not self.grades:
            self.others.faulty_orders = self.facts.faulty_orders(trial)
        self.grades.append(tuple(accuracy.grade for accuracy in trial.accuracies))
        for role, accuracy in zip(ROLES, trial.accuracies, strict=True):
            if accuracy._ulps is None and accuracy.grade == "unclear":
                references = (note for output in trial.outputs.values() for note in output.references.notes)
                why = accuracy.reason or f"there is no reference; {'; '.join(dict.fromkeys(references))}"
                self.note(f"{role} could not be judged: {why}")
        # The cause of a fault takes long to find, and changes nothing here.
        if "faulty" not in self.grades[-1]:
            for decision in trial.decisions.values():
                if decision.culprit is Culprit.UNDECIDED and decision.cause is Cause.DIFFERENT_FORMULA:
                    self.unaligned = True
                if decision.cause is Cause.NON_UNIQUE:
                    self.note(
                        "the results are not unique, so compare an invariant instead of setting a tolerance"
                    )

    def judge_suspects(self, track: Track) -> None:
        self.worst = [trial for _, trial in self.suspects]
        for index in track(range(len(self.worst)), len(self.worst), "judging"):
            self.judge(self.worst[index])
        self.suspects = []

    def _gaps(self, actual: Array, expected: Array) -> Gaps:
        return Gaps.between(actual, expected, self.facts.has_relative_limit)

    def _budget(self, inputs: Inputs) -> int:
        if not (affordable := self.facts.affordable_references(inputs)):
            self.note("the inputs are too large for an exact result to judge the sides by")
        return min(affordable, self.most_judged)

    def _suspect(self, gaps: Gaps, trial: Trial) -> None:
        room, severity = min(self._budget(trial.inputs), _SUSPECTS), gaps.severity
        if room and (len(self.suspects) < room or severity > self.suspects[-1][0]):
            ranked = sorted([*self.suspects, (severity, _snapshot(trial))], key=lambda item: -item[0])
            self.suspects = ranked[:room]

    def fit(self, false_alarm: float) -> tuple[float, float]:
        if len(self.dtypes) > 1:
            raise NoTolerance(
                f"the draws mix {' and '.join(self.dtypes)}", "Calibrate each dtype on its own."
            )
        table = GapTable(self.envelope)
        if (hopeless := int(table.hopeless.sum())) > false_alarm * table.count:
            raise NoTolerance(
                f"on {hopeless} of {table.count} draws one side has a NaN or infinity that the other lacks",
                "No tolerance passes that: diagnose() such an input, or draw smaller values.",
            )
        if not table.sample.size:
            raise NoTolerance("the results hold no finite values, so there is nothing to fit a tolerance to")
        return fit(table, false_alarm / self.kinds)

    def fit_relative(self, false_alarm: float) -> float | None:
        if not self.facts.has_relative_limit:
            return None
        return fit_relative(self.envelope, false_alarm / self.kinds)

    def check(
        self, case: Drawer, rounds: Sequence[int], false_alarm: float, track: Track
    ) -> tuple[float, float]:
        """Fit, and try the fit on fresh draws. Draws that refute it join the fit for the next of `rounds`."""
        for stream, fresh in enumerate(rounds, 1):
            rtol, atol = self.fit(false_alarm)
            self.fresh = []
            for index in track(range(fresh), fresh, "checking"):
                trial = Trial(self.spec, self.sides, case(stream, index))
                self.fresh.append(self._gaps(*_results(trial)))
                self._suspect(self.fresh[-1], trial)
            failures = GapTable(self.fresh).failures(rtol, atol)
            if stream == len(rounds) or not misses(failures, fresh, false_alarm):
                break
            self.seen += self.fresh
            self.envelope += self.fresh
        self.judge_suspects(track)
        self.limits = rtol, atol
        return self.limits

    def _remarks(
        self, rtol: float, atol: float, false_alarm: float | None, culprit: str, pooled: bool
    ) -> list[str]:
        notes, fresh = [*self.notes, *self.others.notes()], GapTable(self.fresh)
        first = self.samples[0]
        notes += notes_on_outputs(first.outcomes[1].outputs, self.facts.gradients, rtol, atol)
        unrounded = any(map(is_integer, self.result_dtypes)) or self.facts.is_unrounded(first.inputs)
        if unrounded and (rtol or atol):
            notes.append(
                "these results involve no rounding, so no tolerance is right; test for equality on inputs "
                "where both sides are exact"
            )
        if culprit == "undecided" and self.grades and not self.unaligned:
            unclear = sum("unclear" in grades for grades in self.grades)
            judged = count(len(self.grades), "judged draw")
            notes.append(f"no side is blamed, but {unclear} of {judged} cleared no one either")
        if false_alarm and misses(fresh.failures(rtol, atol), fresh.count, false_alarm):
            notes.append(f"the fresh draws miss the target of {percent(false_alarm)}")
        if hopeless := int(fresh.hopeless.sum()):
            notes.append(f"{count(hopeless, 'fresh draw')} had an unmatched NaN or infinity")
        used = float(GapTable([*self.seen, *self.fresh]).needed(rtol, atol).max(initial=0))
        if false_alarm and 0 < used < 1 / _LOOSE and not pooled:
            notes.append(
                f"it is {figure(1 / used)} times the largest gap measured; more draws or portable=False "
                "may tighten it"
            )
        return notes

    def relative_failures(self, limit: float) -> int:
        return sum(draw.relative > limit for draw in self.fresh)

    def _relative_check(self, limit: float, false_alarm: float | None) -> str:
        """What max_relative_error does, which is another test than rtol and atol."""
        failures = self.relative_failures(limit)
        shares = {
            name: sum(d.relative > limit for d in draws) / len(draws) for name, draws in self.planted.items()
        }
        hides = ", ".join(split_bugs(shares)[1]) or "none of the planted bugs"
        missed = ", which misses the target" if misses(failures, len(self.fresh), false_alarm) else ""
        return f"{check_text(failures, len(self.fresh))}{missed}; max_relative_error hides {hides}"

    def tolerance(
        self,
        rtol: float,
        atol: float,
        false_alarm: float | None,
        relative: float | None = None,
        pooled: bool = False,
    ) -> Tolerance:
        """Report on any rtol and atol. `false_alarm` is their target, or None if they were not fitted.

        `pooled` limits come from other builds too, so they may be far wider than these sides need.
        """
        bugs = {
            name: GapTable(draws).failures(rtol, atol) / len(draws) for name, draws in self.planted.items()
        }
        caught, hidden = split_bugs(bugs)
        faults = {role: sum(grades[i] == "faulty" for grades in self.grades) for i, role in enumerate(ROLES)}
        culprit = culprit_by(faults, cleared=set(self.grades) == {("sound", "sound")})
        seen, fresh = GapTable(self.seen), GapTable(self.fresh)
        failures = fresh.failures(rtol, atol)
        zeros = ["this tolerance would also pass all zeros"] if ZEROS in hidden else []
        if self.facts.has_relative_limit and "bfloat16" in self.dtypes:
            relative = rtol  # there OpTest passes it to assert_allclose as rtol
        elif relative is None and false_alarm is not None:
            relative = self.fit_relative(false_alarm)
        return Tolerance(
            rtol=rtol,
            atol=atol,
            op=self.spec.operator_name,
            actual=self.sides[0].label,
            expected=self.sides[1].label,
            dtype=next(iter(self.dtypes)),
            shapes=tuple(self.shapes),
            portable=self.portable and not self.others.are_unknown and false_alarm is not None,
            false_alarm=false_alarm,
            draws=len(self.seen),
            fresh_draws=fresh.count,
            fresh_failures=failures,
            false_alarm_rate=failures / fresh.count if fresh.count else math.nan,
            false_alarm_bound=rate_bound(failures, fresh.count),
            bugs=bugs,
            caught=caught,
            hidden=hidden,
            culprit=culprit,
            judged=len(self.grades),
            faults=faults,
            stopgap=any(faults.values()) or self.unaligned,
            _unaligned=self.unaligned,
            notes=(*self._remarks(rtol, atol, false_alarm, culprit, pooled), *zeros),
            seed=self.seed,
            machine=self.machine,
            versions=versions(self.sides),
            params=dict(self.facts.op.params) if self.facts.op else dict(self.samples[0].inputs.options),
            distributions=tuple(dict.fromkeys(cell.distribution for cell in self.cells)),
            scales=tuple(dict.fromkeys(cell.scale for cell in self.cells)),
            _evidence=seen,
            _planted={name: GapTable(draws) for name, draws in self.planted.items()},
            _fresh=fresh,
            _sides=self.sides,
            _samples=tuple(self.samples),
            _gradients=self.facts.gradients,
            _result_dtypes=frozenset(self.result_dtypes),
            _has_nan=self.has_nan,
            max_relative_error=relative,
            _relative_check="" if relative is None else self._relative_check(relative, false_alarm),
        )


def _results(trial: Trial) -> tuple[Array, Array]:
    """Both sides' results. Raises if no tolerance can compare them."""
    values = []
    for role, side, outcome in zip(ROLES, trial.sides, trial.outcomes, strict=True):
        if outcome.value is None:
            raise NoTolerance(f"{role} ({side.label}) gave no result; {outcome.status}: {outcome.reason}")
        values.append(outcome.value)
    actual, expected = values
    if actual.shape != expected.shape:
        raise NoTolerance(f"the results' shapes differ: {actual.shape} against {expected.shape}")
    return actual, expected


def _snapshot(trial: Trial) -> Trial:
    """The trial with a copy of its inputs, since a draw function may refill one buffer."""
    return dataclasses.replace(trial, inputs=trial.inputs.copy(), known=dict(enumerate(trial.outcomes)))
