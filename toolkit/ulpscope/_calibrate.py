"""Measure the tolerance that two sides need, and what it still catches."""

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ._accuracy import Accuracy, measure, other_orders
from ._arrays import working_dtype
from ._backends import Inputs, Outcome, Side, resolve
from ._bugs import plant
from ._cases import shape_text
from ._difference import gap
from ._errors import UlpscopeError, non_negative, whole_number
from ._fit import Evidence, Gaps, fit, rate_bound
from ._formats import Array, coarsest, format_of, widen
from ._ieee import ieee
from ._machine import machine, versions
from ._operators import Operator
from ._progress import tracked
from ._references import Truth
from ._result import count, percent
from ._tolerance import Tolerance, split_bugs
from ._verdict import ROLES, operator_for, run

MIN_DRAWS = 10
FIT_DRAWS = 300
FRESH_DRAWS = 2000
_BUG_DRAWS = 20
_JUDGED_DRAWS = 40
_JUDGED_WORK = 1e6
_SAMPLES = 3
_ROUNDS = 3

Draw = Callable[[np.random.Generator], Any]
Track = Callable[[Iterable[int], int, str], Iterable[int]]


def check_rate(false_alarm: Any) -> float:
    if not 1e-9 <= non_negative("false_alarm", false_alarm) <= 0.25:
        raise UlpscopeError(
            f"false_alarm is a share from 1e-9 to 0.25, such as 0.001 for 0.1%; got {false_alarm}."
        )
    return float(false_alarm)


class Study:
    """What two sides did on a series of draws. Tolerances are fitted to it and reported from it."""

    def __init__(
        self, op: Operator | None, sides: Sequence[Side], portable: bool, seed: int, kinds: int = 1
    ) -> None:
        # With several `kinds` of draw in equal shares, each is held to the target rate on its own.
        self.kinds = kinds
        self.op, self.sides, self.portable, self.seed = op, (sides[0], sides[1]), portable, seed
        self.seen: list[Gaps] = []
        # As `seen`, widened to what other sound implementations do if the tolerance is to be portable.
        self.envelope: list[Gaps] = []
        self.fresh: list[Gaps] = []
        self.planted: dict[str, list[Gaps]] = defaultdict(list)
        self.grades: list[tuple[str, ...]] = []
        self.samples: list[tuple[tuple[Array, ...], Array]] = []
        self.shapes: dict[str, None] = {}
        self.dtypes: dict[str, None] = {}
        self.notes: dict[str, None] = {}
        self.orders_missing = False

    def fork(self) -> "Study":
        """A copy to add draws to, so that work cancelled halfway changes nothing."""
        twin = copy.copy(self)
        twin.seen, twin.envelope = list(self.seen), list(self.envelope)
        return twin

    def results(self, inputs: Inputs, truth: Truth | None = None) -> tuple[Array, Array]:
        if self.op and truth is None and any(side.is_exact for side in self.sides):
            truth = Truth(self.op, inputs.arrays)
        return self.values([run(side, inputs, truth) for side in self.sides])

    def values(self, outcomes: Sequence[Outcome]) -> tuple[Array, Array]:
        """Both results, or the reason why no tolerance can compare them."""
        for role, side, outcome in zip(ROLES, self.sides, outcomes, strict=True):
            if outcome.value is None:
                raise UlpscopeError(
                    f"{role} ({side.label}) gave no result; {outcome.status}: {outcome.reason}"
                )
        a, e = (outcome.value for outcome in outcomes)
        assert a is not None and e is not None
        if a.shape != e.shape:
            raise UlpscopeError(f"The results' shapes differ: {a.shape} against {e.shape}.")
        return a, e

    def add(self, inputs: Inputs, a: Array, e: Array, with_bugs: bool) -> None:
        shape = " and ".join(shape_text(x.shape) for x in inputs.arrays)
        if len(self.samples) < _SAMPLES or (shape not in self.shapes and len(self.samples) < 4 * _SAMPLES):
            self.samples.append((tuple(x.copy() for x in inputs.arrays), e))
        self.shapes[shape] = None
        self.dtypes[(coarsest(a.dtype, working_dtype(inputs.arrays)) or a.dtype).name] = None
        if a.dtype != e.dtype:
            self.notes[f"actual is {a.dtype} but expected is {e.dtype}"] = None
        self.seen.append(Gaps.between(a, e))
        self.envelope.append(self._widened(inputs, a, e) if self.portable else self.seen[-1])
        if with_bugs:
            side = self.sides[0]
            for name, result in plant(a, inputs, lambda changed: side.run(changed).value):
                self.planted[name].append(Gaps.between(result, e))

    def _widened(self, inputs: Inputs, a: Array, e: Array) -> Gaps:
        """Either side may be another sound implementation on the next machine, and round one step away."""
        if (dtype := coarsest(a.dtype, e.dtype)) is None:
            return self.seen[-1]
        others = other_orders(self.op, inputs.arrays) if self.op else []
        others = [other.ravel() for other in others if other.shape == e.shape]
        self.orders_missing |= not others
        lefts, rights = (
            [value.ravel(), *(() if side.is_exact else others)]
            for side, value in zip(self.sides, (a, e), strict=True)
        )
        with ieee():
            sizes = np.abs(widen(e.ravel()))
            gaps = np.where(sizes > 0, format_of(dtype).ulp(sizes), 0.0)
            for left, right in itertools.product(lefts, rights):
                gaps = np.maximum(gaps, np.nan_to_num(gap(left, right), posinf=0))
            return Gaps.of(gaps, sizes, self.seen[-1].hopeless)

    def judge(self, accuracies: Sequence[Accuracy]) -> None:
        self.grades.append(tuple(accuracy.grade for accuracy in accuracies))
        for role, accuracy in zip(ROLES, accuracies, strict=True):
            if accuracy._ulps is None:
                self.notes[f"{role} could not be judged: {accuracy.reason}"] = None

    def fit(self, false_alarm: float) -> tuple[float, float]:
        if len(self.dtypes) > 1:
            raise UlpscopeError(
                f"The draws mix {' and '.join(self.dtypes)}. Calibrate each dtype on its own."
            )
        evidence = Evidence(self.envelope)
        if (hopeless := int(evidence.hopeless.sum())) > false_alarm * evidence.count:
            raise UlpscopeError(
                f"On {hopeless} of {evidence.count} draws one side has a NaN or infinity that the other "
                "lacks. "
                "No tolerance passes that: diagnose() such an input, or draw smaller values."
            )
        if not evidence.sample.size:
            raise UlpscopeError(
                "The results hold no finite values, so there is nothing to fit a tolerance to."
            )
        return fit(evidence, false_alarm / self.kinds)

    def bugs(self, rtol: float, atol: float) -> dict[str, float]:
        return {
            name: Evidence(draws).failures(rtol, atol) / len(draws) for name, draws in self.planted.items()
        }

    def culprit(self) -> tuple[str, dict[str, int]]:
        faults = {role: sum(grades[i] == "faulty" for grades in self.grades) for i, role in enumerate(ROLES)}
        if blamed := [role for role in ROLES if faults[role]]:
            return ("both" if len(blamed) == 2 else blamed[0]), faults
        unclear = sum("unclear" in grades for grades in self.grades)
        return ("neither" if unclear < 0.1 * len(self.grades) else "undecided"), faults

    def tolerance(self, rtol: float, atol: float, false_alarm: float | None) -> Tolerance:
        """Report on any rtol and atol. `false_alarm` is their target, or None if they were not fitted."""
        bugs, (culprit, faults), notes = self.bugs(rtol, atol), self.culprit(), list(self.notes)
        failures, fresh = Evidence(self.fresh).failures(rtol, atol), len(self.fresh)
        if self.op is None:
            notes.append("without op= there is no exact result to judge the sides by")
        if self.portable and self.orders_missing:
            notes.append("no other evaluation order is known, so this covers only the measured builds")
        if not any(faults.values()) and (unclear := sum("unclear" in grades for grades in self.grades)):
            notes.append(f"{unclear} of {count(len(self.grades), 'judged draw')} were undecided")
        if false_alarm and _misses(failures, fresh, false_alarm):
            notes.append(f"the fresh draws miss the target of {percent(false_alarm)}")
        if false_alarm is None and (failed := Evidence(self.seen).failures(rtol, atol)):
            notes.append(f"it fails {failed:,} of the {count(len(self.seen), 'draw')} that were explored")
        if bugs.get("all zeros", 1) < 1:
            notes.append("this tolerance would also pass all zeros")
        caught, hidden = split_bugs(bugs)
        return Tolerance(
            rtol=rtol,
            atol=atol,
            op=self.op.name if self.op else None,
            actual=self.sides[0].label,
            expected=self.sides[1].label,
            dtype=next(iter(self.dtypes)),
            shapes=tuple(self.shapes),
            portable=self.portable and not self.orders_missing and false_alarm is not None,
            false_alarm=false_alarm,
            draws=len(self.seen),
            fresh_draws=fresh,
            fresh_failures=failures,
            false_alarm_rate=failures / fresh if fresh else math.nan,
            false_alarm_bound=rate_bound(failures, fresh),
            bugs=bugs,
            caught=caught,
            hidden=hidden,
            culprit=culprit,
            judged=len(self.grades),
            faults=faults,
            stopgap=any(faults.values()),
            notes=tuple(notes),
            seed=self.seed,
            machine=machine(),
            versions=versions(self.sides),
            _evidence=Evidence(self.seen),
            _sides=self.sides,
            _samples=tuple(self.samples),
        )

    def check(
        self, case: Callable[[int, int], Inputs], fresh: int, false_alarm: float, track: Track
    ) -> tuple[float, float]:
        """Fit, and try the fit on fresh draws. Draws that refute it join the fit, and new ones are drawn."""
        for stream in range(1, _ROUNDS + 1):
            rtol, atol = self.fit(false_alarm)
            draws = [
                Gaps.between(*self.results(case(stream, i))) for i in track(range(fresh), fresh, "checking")
            ]
            if stream == _ROUNDS or not _misses(Evidence(draws).failures(rtol, atol), fresh, false_alarm):
                break
            self.seen += draws
            self.envelope += draws
        self.fresh = draws
        return rtol, atol


def _misses(failures: int, draws: int, rate: float) -> bool:
    """More failures than the rate gives, by over one standard deviation."""
    return failures > rate * draws + math.sqrt(rate * draws)


def _judge_some(study: Study, op: Operator, case: Callable[[int], Inputs], track: Track) -> None:
    """Judge the draws that need the widest tolerance, since they set it, and the first ones after them."""
    work = op.work(*(x.shape for x in study.samples[0][0]))
    budget = int(np.clip(_JUDGED_WORK // max(work, 1), 2, _JUDGED_DRAWS))
    evidence = Evidence(study.seen)
    widest = np.argsort(-evidence.needed(1.0, float(np.median(evidence.sample))), kind="stable")[
        : -(-budget // 4)
    ]
    chosen = list(dict.fromkeys([*widest.tolist(), *range(evidence.count)]))[:budget]
    for index in track(chosen, len(chosen), "judging"):
        inputs = case(index)
        truth = Truth(op, inputs.arrays)
        study.judge([measure(side.label, run(side, inputs, truth), truth) for side in study.sides])


def calibrate(
    actual: Any,
    expected: Any,
    draw: Draw,
    op: str | None = None,
    false_alarm: float = 1e-3,
    portable: bool = True,
    *,
    draws: int = FIT_DRAWS,
    fresh_draws: int = FRESH_DRAWS,
    seed: int = 0,
    dtype: Any = None,
    progress: bool | None = None,
    **params: Any,
) -> Tolerance:
    """The tightest rtol and atol that a share `false_alarm` of inputs from `draw(rng)` will exceed.

    It is fitted on `draws` inputs and checked on `fresh_draws` others. `portable` also leaves room
    for other sound evaluation orders. `dtype` says how to read raw bits. Other keywords are the
    operator's parameters.
    """
    operator, rate = operator_for(op, params), check_rate(false_alarm)
    draws, fresh = whole_number("draws", draws, MIN_DRAWS), whole_number("fresh_draws", fresh_draws)
    if not callable(draw):
        raise UlpscopeError(
            "draw must be a function of a NumPy generator, such as lambda rng: (rng.random((5, 5)),)."
        )
    sides = [resolve(side, operator) for side in (actual, expected)]
    study = Study(operator, sides, bool(portable), whole_number("seed", seed))

    def case(stream: int, index: int) -> Inputs:
        try:
            drawn = draw(np.random.default_rng([seed, stream, index]))
        except Exception as error:
            raise UlpscopeError(f"draw(rng) raised {type(error).__name__}: {error}") from error
        inputs = Inputs.of(drawn, dtype)
        if operator:
            operator.check([x.shape for x in inputs.arrays], [x.dtype for x in inputs.arrays])
        return inputs

    def track(items: Iterable[int], total: int, label: str) -> Iterable[int]:
        return tracked(items, total, label, progress)

    for index in track(range(draws), draws, "fitting"):
        inputs = case(0, index)
        study.add(inputs, *study.results(inputs), with_bugs=index < _BUG_DRAWS)
    if len({tuple(x.tobytes() for x in inputs) for inputs, _ in study.samples}) == 1:
        study.notes["the first draws were all the same input, so the rate may hold for that input only"] = (
            None
        )
    study.fit(rate)  # refuses hopeless draws before the slow part
    if operator:
        _judge_some(study, operator, lambda index: case(0, index), track)
    return study.tolerance(*study.check(case, fresh, rate, track), rate)
