"""What two sides did on a series of draws. Tolerances are fitted to it and reported from it."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ulpscope._arrays.convert import working_dtype
from ulpscope._arrays.formats import Array, is_integer, widen
from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.distributions import Cell
from ulpscope._sides.machine import machine_of
from ulpscope._sides.side import Inputs, Side
from ulpscope._verdict.decision import Culprit
from ulpscope._verdict.grade import is_surprising
from ulpscope._verdict.terms import ROLES, Cause
from ulpscope._verdict.trial import Spec, Trial

from .equality import RANGE_REFERENCES, Cut, Range, cut_of, has_range, magnitude, safe_for, shapes_text, whole
from .fit import Gaps, GapTable, fit, fit_relative, misses
from .planted_bugs import ZEROS, plant
from .planted_mistakes import PlantedMistakes
from .portability import OtherImplementations
from .report import report
from .spec_facts import facts_of
from .tolerance import Tolerance

MIN_DRAWS = 10
_BUG_DRAWS = 20
# The draws that the exported test stores: the first few, and then some more of other shapes.
_SAMPLES = 3
_MOST_SAMPLES = 12
# References are costly, so at most the first draws and those with the largest gaps are judged.
_JUDGED_DRAWS = 30
_SUSPECTS = 10

Track = Callable[[Iterable[int], int, str], Iterable[int]]
# From the number of a random stream and an index to a draw.
Drawer = Callable[[int, int], Inputs]


class NoTolerance(UlpscopeError):
    """No tolerance fits the draws. `reason` is a clause, for a report that goes on without one."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(f"{reason[0].upper()}{reason[1:]}. {advice}".rstrip())
        self.reason = reason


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
        # The keyword inputs that differ between draws.
        self.varied: frozenset[str] = frozenset()
        self.has_nan = False
        self.span = ""
        # The rtol and atol that `check` arrived at.
        self.limits = (0.0, 0.0)
        # No result so far involves rounding, so the only right test is equality.
        self.exact = True
        self.cut: Cut | None = None
        # Whether `check` looks for the safe range of integer inputs.
        self.finds_range = True
        self.range = Range()
        # Per shape, the smallest magnitude of integer inputs on which the sides differed.
        self.least_wrong: dict[str, int] = {}
        # For each of `samples`, the gaps of the bugs planted there.
        self.sample_bugs: list[dict[str, Gaps]] = []
        self.quantiser = PlantedMistakes()

    def fork(self) -> "Study":
        """A copy to add draws to, so that work cancelled halfway changes nothing."""
        twin = copy.copy(self)
        for name in ("seen", "envelope", "grades", "suspects", "notes", "least_wrong"):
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
        shape = shapes_text(inputs)
        if not self.samples:
            self.cut, self.span = cut_of(trial), _span(inputs)
        if is_sample := len(self.samples) < (_SAMPLES if shape in self.shapes else _MOST_SAMPLES):
            self.samples.append(_snapshot(trial))
        for name, value in inputs.options.items():
            is_plain = np.isscalar(value) or isinstance(value, tuple | None)
            if is_plain and repr(value) != repr(self.samples[0].inputs.options.get(name)):
                self.varied |= {name}
                self.note(f"{name} differs between draws")
        dtype = working_dtype(inputs.arrays)
        self.shapes[shape] = self.dtypes[dtype.name] = None
        # Those of the outputs that were joined, which leaves out integers beside floats.
        outputs = (x for outcome in trial.outcomes for x in outcome.outputs.values())
        dtypes = {actual.dtype, expected.dtype}
        dtypes |= {x.dtype for x in outputs if is_integer(x.dtype) == is_integer(actual.dtype)}
        self.result_dtypes |= dtypes
        self.has_nan |= bool(np.isnan(widen(expected)).any())
        declared = self.facts.op.result if self.facts.op else None
        for role, side, value in zip(ROLES, self.sides, (actual, expected), strict=True):
            if not side.is_exact and is_surprising(value.dtype, dtype, declared):
                self.note(f"{role} returns {value.dtype} for {dtype} inputs")
        is_empty = not actual.size or not any(x.size for x in inputs.arrays)
        exact = is_empty or any(map(is_integer, dtypes)) or self.facts.is_unrounded(inputs)
        self.exact &= exact
        self.seen.append(gaps := self._measured(trial))
        if self.portable and not exact:
            gaps = self.others.widened(gaps, inputs, (actual, expected), dtypes)
        self.envelope.append(gaps)
        bugs = self._planted_in(trial) if with_bugs or is_sample else {}
        for name, planted in bugs.items():
            self.planted[name].append(planted)
        if is_sample:
            self.sample_bugs.append(bugs)

    def _measured(self, trial: Trial) -> Gaps:
        gaps = self._gaps(*_results(trial))
        if self.exact and gaps.gaps.size:
            shape, size = shapes_text(trial.inputs), magnitude(trial.inputs)
            self.least_wrong[shape] = min(size, self.least_wrong.get(shape, size))
        return gaps

    def _planted_in(self, trial: Trial) -> dict[str, Gaps]:
        """The gaps under each bug that changes this draw's result."""
        actual, expected = _results(trial)
        # An exact test is meant for inputs on which the sides are equal.
        expected = actual if self.exact else expected
        # A gradient's last input is dy.
        main = -1 if self.facts.gradients else 0
        bugs = plant(actual, trial.inputs, lambda x: self.spec.run(self.sides[0], x).value, main)
        found = {name: self._gaps(x, expected) for name, x in bugs if name != ZEROS or expected.any()}
        return found | self.quantiser.planted(trial.inputs, actual, lambda x: self._gaps(x, expected))

    def judge(self, trial: Trial) -> None:
        """Add the sides' grades. The first trial also shows which evaluation orders do not deserve room."""
        if self.portable and not self.grades:
            self.others.faulty_orders = self.facts.faulty_orders(trial)
        self.grades.append(tuple(accuracy.grade for accuracy in trial.accuracies))
        self.quantiser.learn(trial)
        for role, accuracy in zip(ROLES, trial.accuracies, strict=True):
            # A reason may quote the draw's own figures, so the first stands for all.
            is_noted = any(note.startswith(f"{role} could not be judged") for note in self.notes)
            if accuracy._ulps is None and accuracy.grade == "unclear" and not is_noted:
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
        return Gaps.between(whole(actual, self.cut), whole(expected, self.cut), self.facts.has_relative_limit)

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
        if self.exact:
            return 0.0, 0.0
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
        drawn = {b"".join(x.tobytes() for x in trial.inputs.arrays) for trial in self.samples}
        if len(drawn) == 1 and any(drawn):
            self.note("the first draws were all the same input, so the rate may hold for that input only")
        for stream, fresh in enumerate(rounds, 1):
            rtol, atol = self.fit(false_alarm)
            self.fresh = []
            for index in track(range(fresh), fresh, "checking"):
                trial = Trial(self.spec, self.sides, case(stream, index))
                self.fresh.append(self._measured(trial))
                self._suspect(self.fresh[-1], trial)
            failures = GapTable(self.fresh).failures(rtol, atol)
            if self.exact or stream == len(rounds) or not misses(failures, fresh, false_alarm):
                break
            self.seen += self.fresh
            self.envelope += self.fresh
        self.judge_suspects(track)
        if self.exact and self.finds_range and not self.range.limits and all(map(has_range, self.samples)):
            self._find_range()
        self.limits = rtol, atol
        return self.limits

    def _find_range(self) -> None:
        affordable = min(self.facts.affordable_references(trial.inputs) for trial in self.samples)
        if affordable < RANGE_REFERENCES or self.shapes.keys() != {
            shapes_text(t.inputs) for t in self.samples
        }:
            self.note(
                "these shapes are too large or too many to probe here; safe_range() finds the safe range"
            )
            return
        try:
            self.range = safe_for(self.samples, self.cut, self.least_wrong)
        except UlpscopeError as error:
            self.note(f"no safe range was found: {str(error).rstrip('.')}")
        else:
            self.samples = list(self.range.edges)
            self.sample_bugs = list(map(self._planted_in, self.samples))

    def tolerance(
        self,
        rtol: float,
        atol: float,
        false_alarm: float | None,
        relative: float | None = None,
        pooled: bool = False,
    ) -> Tolerance:
        """Report on any rtol and atol. `false_alarm` is their target, or None if they were not fitted.

        `pooled` limits come from other builds too, so they may be far wider than these sides need. Results
        that involve no rounding get limits of zero, whatever is asked for.
        """
        return report(self, rtol, atol, false_alarm, relative, pooled)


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


def _span(inputs: Inputs) -> str:
    """The scale of a draw, for inputs whose distribution has no name."""
    values = [widen(x).real for x in inputs.arrays]
    if not (finite := [own for x in values if (own := x[np.isfinite(x)]).size]):
        return ""
    return f"the first with values from {min(map(np.min, finite)):.2g} to {max(map(np.max, finite)):.2g}"


def _snapshot(trial: Trial) -> Trial:
    """The trial with a copy of its inputs, since a draw function may refill one buffer."""
    return dataclasses.replace(trial, inputs=trial.inputs.copy(), known=dict(enumerate(trial.outcomes)))
