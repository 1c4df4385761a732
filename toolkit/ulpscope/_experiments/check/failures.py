"""From the failing cases to one shrunk `Failure` for each distinct fault."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ulpscope._common.result import Message, Result, count
from ulpscope._operators.distributions import per_input, shape_text
from ulpscope._operators.families import LENGTHS
from ulpscope._verdict.verdict import Verdict

from .case import Case, Space
from .outcomes import FAILURES
from .patterns import ALWAYS, Fault, faults_in, peers_of
from .plan import Plan
from .runner import SETBACKS, Runner

# Shorter lengths that are tried on each axis of a failing case.
_SHRINK_STEPS = 3
_LISTED_CONDITIONS = 4


@dataclass(frozen=True, repr=False, eq=False)
class Failure(Result):
    """One distinct fault. `inputs` is its smallest case: a dict or a tuple, as the example is."""

    # "faulty", "crashed", "hung", "unwritten", "misshapen", "overwrites" or "varies".
    kind: str
    # Such as "fails when axis 1 of x is no multiple of 32". It is about the cases that were tried.
    pattern: str
    # How many cases show it, and in which dtypes.
    cases: int
    dtypes: tuple[str, ...]
    # The rest is about the smallest case. `grad` says that the fault is in the backward pass.
    dtype: str
    shape: str
    grad: bool
    reason: str
    inputs: Any
    # None if the kernel gave no result.
    verdict: Verdict | None
    _case: Case
    _cases: tuple[Case, ...]
    # The case's values or layout, in words.
    _twist: str = ""

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_dict().items() if name != "inputs"}

    def _message(self) -> Message:
        judged = (
            self.verdict
            and self.kind in ("faulty", "unwritten", "varies")
            and self.verdict.culprit == "actual"
        )
        remarks = [self.verdict._headline()] if self.verdict and judged else []
        smallest = ", ".join(filter(None, [f"{self.shape} in {self.dtype}", self._twist]))
        return Message(f"{self.pattern}; smallest case {smallest}", (), [*remarks, self.reason])


def _size(space: Space, case: Case) -> tuple[int, int, bool]:
    return sum(map(math.prod, space.shapes(case))), len(case.targets), bool(case.targets)


def _smallest(runner: Runner, fault: Fault) -> Case:
    """Of its commonest outcome. Among equals, the one tried first, which has the most precise dtype."""
    outcome = Counter(runner.judged[case].outcome for case in fault.cases).most_common(1)[0][0]
    cases = [case for case in fault.cases if runner.judged[case].outcome == outcome]
    return min(cases, key=lambda case: _size(runner.space, case))


def _shrink(plan: Plan, fault: Fault) -> None:
    """Tries shorter axes, at lengths that pass in other cases, so as not to slip into another fault."""
    runner, case = plan.runner, _smallest(plan.runner, fault)
    outcome = runner.judged[case].outcome
    if outcome == "hung":
        return
    for move in sorted(plan.moves, key=len, reverse=True):
        passing = plan.passing(move, case) or plan.lengths(move, LENGTHS)
        shorter = [case.resized(move, n) for n in passing if n < min(case.sizes[i] for i in move)]
        tries = [each for each in shorter if fault.holds(each)][: 1 if outcome in SETBACKS else _SHRINK_STEPS]
        case = next((each for each in tries if runner.visit(each).outcome == outcome), case)
    # Where a fault starts at some length, bisection finds it.
    for condition in fault.conditions if outcome not in SETBACKS else ():
        match condition.subject:
            case (int(axis),) if "at least" in condition.text and axis not in plan.chosen:
                low = max((n for n in plan.passing((axis,), case) if n < case.sizes[axis]), default=0)
                while case.sizes[axis] - low > 1:
                    middle = case.resized((axis,), (low + case.sizes[axis]) // 2)
                    if runner.visit(middle).outcome == outcome:
                        case = middle
                    else:
                        low = middle.sizes[axis]


def _pattern(runner: Runner, fault: Fault, outcome: str) -> str:
    passing = sum(map(fault.holds, peers_of(fault.cases, runner.judged)))
    does = f"{'the backward pass ' if fault.cases[0].grad else ''}{FAILURES[outcome]}"
    total = count(len(fault.cases) + passing, "such case")
    if ALWAYS in fault.conditions:
        return f"{does} on {len(fault.cases):,} of {total.replace('such ', '')}"
    texts = [each.text for each in fault.conditions]
    if len(texts) > _LISTED_CONDITIONS:
        texts[_LISTED_CONDITIONS - 1 :] = [f"in {len(texts) - _LISTED_CONDITIONS + 1} more ways"]
    return f"{does} when {', or '.join(texts)}" + (f" ({len(fault.cases):,} of {total})" if passing else "")


def twist_of(space: Space, case: Case) -> str:
    names = " and ".join(map(space.name_of, case.targets))
    return f"{names} {case.values or case.layout}" if case.targets else ""


def _failure(runner: Runner, fault: Fault, verdicts: dict[Case, Verdict | None]) -> Failure:
    case, space = _smallest(runner, fault), runner.space
    if case not in verdicts:
        verdicts[case] = runner.verdict(case)
    found, inputs = runner.judged[case], space.inputs(case)
    named = {**dict(zip(inputs.names, inputs.given, strict=False)), **inputs.options}
    return Failure(
        kind=found.outcome,
        pattern=_pattern(runner, fault, found.outcome),
        cases=len(fault.cases),
        dtypes=tuple(dict.fromkeys(each.dtype for each in fault.cases)),
        dtype=case.dtype,
        shape=shape_text(per_input(space.shapes(case))),
        grad=case.grad,
        reason=found.reason,
        inputs=named if inputs.names else inputs.given,
        verdict=verdicts[case],
        _case=case,
        _cases=fault.cases,
        _twist=twist_of(space, case),
    )


def failures_of(plan: Plan) -> tuple[Failure, ...]:
    """Faults that one edit of the reference explains are one."""
    runner, verdicts, faults = plan.runner, dict[Case, Verdict | None](), dict[object, Fault]()
    for fault in faults_in(runner.space, runner.judged):
        _shrink(plan, fault)
    for fault in faults_in(runner.space, runner.judged):
        found = _failure(runner, fault, verdicts)
        key = (found.grad, found.verdict.edit) if found.verdict and found.verdict.edit else fault
        faults[key] = faults[key].joined(fault) if key in faults else fault
    return tuple(_failure(runner, fault, verdicts) for fault in faults.values())
