"""What two sides did on a series of draws. Tolerances are fitted to it and reported from it."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from ulpscope._arrays.convert import working_dtype
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, coarsest, format_of, is_integer, widen
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import count, figure, percent
from ulpscope._operators.distributions import shape_text
from ulpscope._operators.operator import Operator
from ulpscope._references.enclosed import MAX_WORK
from ulpscope._references.exact import OperatorTruth, other_orders
from ulpscope._sides.machine import machine_of, versions
from ulpscope._sides.side import Inputs, Outcome, Side
from ulpscope._verdict.accuracy import Accuracy
from ulpscope._verdict.function_spec import FunctionSpec
from ulpscope._verdict.grade import is_surprising, measure
from ulpscope._verdict.operator_spec import OperatorSpec, truth_of
from ulpscope._verdict.terms import ROLES
from ulpscope._verdict.trial import Trial
from ulpscope._verdict.verdict import Verdict

from .fit import Evidence, Gaps, fit, fit_relative, rate_bound
from .planted_bugs import plant
from .portability import Emulation, between_orders, one_step
from .tolerance import Tolerance, check_text, split_bugs

MIN_DRAWS = 10
BUG_DRAWS = 20
_SAMPLES = 3
_SUSPECTS = 10
_JUDGED_DRAWS = 30
_JUDGED_FUNCTIONS = 3
_JUDGED_WORK = 1e6

Track = Callable[[Iterable[int], int, str], Iterable[int]]


def _misses(failures: int, draws: int, rate: float) -> bool:
    """More failures than the rate gives, by over one standard deviation."""
    return failures > rate * draws + math.sqrt(rate * draws)


def culprit_by(faults: Mapping[str, int], cleared: bool) -> str:
    """From each role's faulty draws, and whether every judged draw was sound."""
    if blamed := [role for role in ROLES if faults[role]]:
        return "both" if len(blamed) == 2 else blamed[0]
    return "neither" if cleared else "undecided"


class Study:
    """With several `kinds` of draw in equal shares, each is held to the target rate on its own."""

    def __init__(
        self,
        op: Operator | None,
        sides: Sequence[Side],
        portable: bool,
        seed: int,
        kinds: int = 1,
        definition: Side | None = None,
    ) -> None:
        self.definition = definition
        live = [side for side in sides if side.reruns and not side.is_exact]
        self.emulation = Emulation(op, live[-1] if live else None)
        # The sides compute different formulas.
        self.unaligned = False
        self.op, self.sides, self.portable, self.seed = op, (sides[0], sides[1]), portable, seed
        self.kinds, self.gradient = kinds, bool(op and op.forward)
        # Set for a recording, even if one side ran here.
        self.machine: dict[str, str] | None = None
        # Its limits come from other builds too, so they may be far wider than it needs.
        self.pooled = False
        # A recording that lacks some of the drawn shapes.
        self.partial = False
        self.seen: list[Gaps] = []
        # As `seen`, widened to what other sound implementations do if the tolerance is to be portable.
        self.envelope: list[Gaps] = []
        self.fresh: list[Gaps] = []
        self.planted: dict[str, list[Gaps]] = defaultdict(list)
        self.grades: list[tuple[str, ...]] = []
        # The draws with the largest gaps that are not judged yet. They set the tolerance.
        self.suspects: list[tuple[float, Inputs, Array, Array]] = []
        self.samples: list[tuple[Inputs, Array]] = []
        self.shapes: dict[str, None] = {}
        self.dtypes: dict[str, None] = {}
        self.result_dtypes: set[np.dtype] = set()
        self.notes: dict[str, None] = {}
        self.faulty_orders: set[int] = set()
        self.orders_missing = self.has_nan = False

    def fork(self) -> "Study":
        """A copy to add draws to, so that work cancelled halfway changes nothing."""
        twin = copy.copy(self)
        for name in ("seen", "envelope", "grades", "suspects", "notes"):
            setattr(twin, name, copy.copy(getattr(self, name)))
        return twin

    def _trial(self, inputs: Inputs, known: Sequence[Outcome] = ()) -> Trial:
        spec = OperatorSpec(self.op) if self.op else FunctionSpec(self.definition)
        return Trial(spec, self.sides, inputs, dict(enumerate(known)))

    def outcomes(self, inputs: Inputs) -> list[Outcome]:
        return self._trial(inputs).outcomes

    def values(self, outcomes: Sequence[Outcome]) -> tuple[Array, Array]:
        """Both results, or the reason why no tolerance can compare them."""
        for role, side, outcome in zip(ROLES, self.sides, outcomes, strict=True):
            if outcome.value is None:
                raise UlpscopeError(
                    f"{role} ({side.label}) gave no result; {outcome.status}: {outcome.reason}"
                )
        a, e = (outcome.value for outcome in outcomes)
        if len(outputs := outcomes[0].outputs) > 1:
            self.notes[f"one tolerance covers {len(outputs)} outputs"] = None
            if len({is_integer(x.dtype) for x in outputs.values()}) > 1:
                self.notes["the integer outputs are left out; test those for equality"] = None
        assert a is not None and e is not None
        if a.shape != e.shape:
            raise UlpscopeError(f"The results' shapes differ: {a.shape} against {e.shape}.")
        return a, e

    def draw(self, inputs: Inputs, with_bugs: bool) -> None:
        """Run one fitting draw. The first ones are judged at once; of the rest, only the worst will be."""
        judged = len(self.grades) < min(self._budget(inputs), _JUDGED_DRAWS)
        a, e = self.values(self.outcomes(inputs))
        if judged:
            self._judge(inputs, a, e)
        self.add(inputs, a, e, with_bugs)
        if not judged:
            self._suspect(self.seen[-1], inputs, a, e)

    def add(self, inputs: Inputs, a: Array, e: Array, with_bugs: bool) -> None:
        shape = " and ".join(shape_text(x.shape) for x in inputs.arrays)
        if len(self.samples) < _SAMPLES or (shape not in self.shapes and len(self.samples) < 4 * _SAMPLES):
            self.samples.append((inputs.copy(), e))
        dtype = working_dtype(inputs.arrays)
        self.shapes[shape] = self.dtypes[dtype.name] = None
        self.result_dtypes |= {a.dtype, e.dtype}
        self.has_nan |= bool(np.isnan(widen(e)).any())
        for role, value in zip(ROLES, (a, e), strict=True):
            if is_surprising(value.dtype, dtype, self.op.result if self.op else None):
                self.notes[f"{role} returns {value.dtype} for {dtype} inputs"] = None
        self.seen.append(Gaps.between(a, e, self.gradient))
        self.envelope.append(self._widened(inputs, a, e) if self.portable else self.seen[-1])
        if with_bugs:
            side = self.sides[0]
            for name, result in plant(a, inputs, lambda changed: side.run(changed).value, -self.gradient):
                self.planted[name].append(Gaps.between(result, e, self.gradient))

    def _is_unrounded(self) -> bool:
        modulus = self.op and self.op.real_result and any("complex" in name for name in self.dtypes)
        return bool(self.op and self.op.is_unrounded and not modulus)

    def _widened(self, inputs: Inputs, a: Array, e: Array) -> Gaps:
        """Either side may be another sound implementation on the next machine, and round one step away."""
        if (dtype := coarsest(a.dtype, e.dtype)) is None or self._is_unrounded():
            return self.seen[-1]
        orders = enumerate(other_orders(self.op, inputs.arrays) if self.op else [])
        others = [y for i, y in orders if y.shape == e.shape and i not in self.faulty_orders]
        with ieee():
            sizes = np.abs(widen(e.ravel()))
        gaps = np.maximum(one_step(sizes, dtype), between_orders(self.sides, (a, e), others))
        if others or self.emulation.side:
            value = others[-1] if others else e if self.emulation.side is self.sides[1] else a
            gaps = np.maximum(gaps, self.emulation.gaps(inputs, value, format_of(dtype), bool(others)))
        if not others and self.emulation.side:
            self.notes["other implementations are emulated, by rounding inputs and result again"] = None
        self.orders_missing |= not (others or self.emulation.side)
        with ieee():
            return Gaps.of(gaps, sizes, self.seen[-1].hopeless, e.dtype if self.gradient else None)

    def _budget(self, inputs: Inputs) -> int:
        """How many draws of this size can be judged in reasonable time."""
        if self.op is None:
            return int(
                np.clip(_JUDGED_WORK // (sum(x.size for x in inputs.arrays) + 1) // 4, 1, _JUDGED_FUNCTIONS)
            )
        if (work := self.op.cost([x.shape for x in inputs.arrays])) > MAX_WORK:
            self.notes["the inputs are too large for an exact result to judge the sides by"] = None
        else:
            return max(int(_JUDGED_WORK // max(work, 1)), 1)
        return 0

    def _suspect(self, gaps: Gaps, inputs: Inputs, a: Array, e: Array) -> None:
        room = min(self._budget(inputs), _SUSPECTS)
        if room and (len(self.suspects) < room or gaps.severity > self.suspects[-1][0]):
            ranked = sorted([*self.suspects, (gaps.severity, inputs.copy(), a, e)], key=lambda item: -item[0])
            self.suspects = ranked[:room]

    def _judge(self, inputs: Inputs, a: Array, e: Array) -> None:
        if self.op is None:
            return self.record_verdict(self._trial(inputs).verdict)
        trial = self._trial(inputs, [Outcome(a), Outcome(e)])
        return self.record(trial.accuracies, truth_of(trial))

    def record_verdict(self, verdict: Verdict) -> None:
        """Count one judged draw of functions."""
        blamed = ROLES if verdict.culprit == "both" else [verdict.culprit]
        rest = "sound" if verdict.culprit == "neither" else "unclear"
        self.grades.append(tuple("faulty" if role in blamed else rest for role in ROLES))
        causes = {each.cause for each in (verdict, *verdict.outputs.values())}
        self.unaligned |= verdict.culprit == "undecided" and "different_formula" in causes
        if "non_unique" in causes:
            self.notes[
                "the results are not unique, so compare an invariant instead of setting a tolerance"
            ] = None
        if not verdict._has_reference:
            why = [*verdict.notes, verdict.actual.reason, verdict.expected.reason]
            self.notes[f"there is no reference to judge the sides by; {'; '.join(filter(None, why))}"] = None

    def record(self, accuracies: Sequence[Accuracy], truth: OperatorTruth) -> None:
        """Count one judged draw. The first also shows which evaluation orders do not deserve room."""
        if self.portable and not self.grades:
            for i, value in enumerate(other_orders(truth.op, tuple(truth.inputs))):
                if measure("", Outcome(value), truth).grade == "faulty":
                    self.faulty_orders.add(i)
                    self.notes["plain evaluation orders that are themselves faulty here get no room"] = None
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

    def fit_relative(self, false_alarm: float) -> float | None:
        return fit_relative(self.envelope, false_alarm / self.kinds) if self.gradient else None

    def host(self) -> dict[str, str]:
        return self.machine or machine_of(self.sides)

    def check(
        self, case: Callable[[int, int], Inputs], rounds: Sequence[int], false_alarm: float, track: Track
    ) -> tuple[float, float]:
        """Fit, and try the fit on fresh draws. Draws that refute it join the fit for the next of `rounds`."""
        for stream, fresh in enumerate(rounds, 1):
            rtol, atol = self.fit(false_alarm)
            self.fresh = []
            for index in track(range(fresh), fresh, "checking"):
                inputs = case(stream, index)
                a, e = self.values(self.outcomes(inputs))
                self.fresh.append(Gaps.between(a, e, self.gradient))
                self._suspect(self.fresh[-1], inputs, a, e)
            if stream == len(rounds) or not _misses(
                Evidence(self.fresh).failures(rtol, atol), fresh, false_alarm
            ):
                break
            self.seen += self.fresh
            self.envelope += self.fresh
        for index in track(range(len(self.suspects)), len(self.suspects), "judging"):
            _, inputs, a, e = self.suspects[index]
            self._judge(inputs, a, e)
        self.suspects = []
        return rtol, atol

    def _culprit(self) -> tuple[str, dict[str, int]]:
        faults = {role: sum(grades[i] == "faulty" for grades in self.grades) for i, role in enumerate(ROLES)}
        cleared = bool(self.grades) and all(grades == ("sound", "sound") for grades in self.grades)
        return culprit_by(faults, cleared), faults

    def _remarks(
        self,
        rtol: float,
        atol: float,
        false_alarm: float | None,
        culprit: str,
        seen: Evidence,
        fresh: Evidence,
    ) -> list[str]:
        notes = list(self.notes)
        if self.portable and self.orders_missing:
            notes.append("no other evaluation order is known, so this covers only the measured builds")
        whole = any(map(is_integer, self.result_dtypes)) or self._is_unrounded()
        if whole and (rtol or atol):
            notes.append(
                "these results involve no rounding, so no tolerance is right; test for equality on inputs "
                "where both sides are exact"
            )
        if culprit == "undecided" and self.grades and not self.unaligned:
            unclear = sum("unclear" in grades for grades in self.grades)
            notes.append(
                f"no side is blamed, but {unclear} of {count(len(self.grades), 'judged draw')} cleared no "
                "one either"
            )
        if false_alarm and _misses(fresh.failures(rtol, atol), fresh.count, false_alarm):
            notes.append(f"the fresh draws miss the target of {percent(false_alarm)}")
        if hopeless := int(fresh.hopeless.sum()):
            notes.append(f"{count(hopeless, 'fresh draw')} had an unmatched NaN or infinity")
        used = max(float(each.needed(rtol, atol).max(initial=0)) for each in (seen, fresh))
        if false_alarm and 0 < used < 1 / 30 and not self.pooled:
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
        missed = ", which misses the target" * bool(
            false_alarm and _misses(failures, len(self.fresh), false_alarm)
        )
        return f"{check_text(failures, len(self.fresh))}{missed}; max_relative_error hides {hides}"

    def tolerance(
        self, rtol: float, atol: float, false_alarm: float | None, relative: float | None = None
    ) -> Tolerance:
        """Report on any rtol and atol. `false_alarm` is their target, or None if they were not fitted."""
        bugs = {
            name: Evidence(draws).failures(rtol, atol) / len(draws) for name, draws in self.planted.items()
        }
        (culprit, faults), (caught, hidden) = self._culprit(), split_bugs(bugs)
        seen, fresh = Evidence(self.seen), Evidence(self.fresh)
        failures = fresh.failures(rtol, atol)
        zeros = ["this tolerance would also pass all zeros"] if "all zeros" in hidden else []
        if self.gradient and "bfloat16" in self.dtypes:
            relative = rtol  # there OpTest passes it to assert_allclose as rtol
        elif relative is None and false_alarm is not None:
            relative = self.fit_relative(false_alarm)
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
            notes=(*self._remarks(rtol, atol, false_alarm, culprit, seen, fresh), *zeros),
            seed=self.seed,
            machine=self.host(),
            versions=versions(self.sides),
            _evidence=seen,
            _sides=self.sides,
            _samples=tuple(self.samples),
            _result_dtypes=frozenset(self.result_dtypes),
            _has_nan=self.has_nan,
            max_relative_error=relative,
            _relative_check="" if relative is None else self._relative_check(relative, false_alarm),
        )
