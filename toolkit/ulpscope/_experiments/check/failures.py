"""From the failing cases to one shrunk `KernelFailure` for each distinct fault."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ulpscope._common.result import Message, Result
from ulpscope._operators.distributions import per_input, shape_text
from ulpscope._operators.families import LENGTHS
from ulpscope._verdict.terms import Cause
from ulpscope._verdict.verdict import Verdict

from .case import Case, Space, twist_of
from .outcomes import SOUND
from .patterns import ALWAYS, FaultyCases, faults_in, pattern_of
from .plan import CheckPlan
from .runner import SETBACKS, Runner

# Shorter lengths that are tried on each axis of a failing case.
_SHRINK_STEPS = 3
# Three times each size of a tile is a multiple of that size and of no larger one.
_TILE_PROBES = (6, 12, 24, 48, 96, 192)
# A fault that comes and goes needs this many cases for each condition. Fewer meet some condition by chance.
_FEWEST_CASES = 4
_NOW_AND_THEN = "now and then"


@dataclass(frozen=True, repr=False, eq=False)
class KernelFailure(Result):
    """One distinct fault. `inputs` is its smallest case: a dict or a tuple, as the example is."""

    # "faulty", "crashed", "hung", "unwritten", "misshapen", "narrowed", "overwrites" or "varies".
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
    # None if the kernel gave no result, or if a fault that varies did not show again.
    verdict: Verdict | None
    _case: Case
    _cases: tuple[Case, ...]
    # For a backward pass, the gradient of each float output.
    dy: tuple[Any, ...] = ()
    # The case's values or layout, in words.
    _twist: str = ""
    # What the verdict says of the cause, if that is of use.
    _cause: str = ""

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_dict().items() if name not in ("inputs", "dy")}

    def _message(self) -> Message:
        smallest = ", ".join(filter(None, [f"{self.shape} in {self.dtype}", self._twist]))
        return Message(
            f"{self.pattern}; smallest case {smallest}", (), list(filter(None, [self.reason, self._cause]))
        )


def _size(space: Space, case: Case) -> tuple[int, int, bool]:
    return sum(map(math.prod, space.shapes(case))), len(case.targets), bool(case.targets)


def _smallest(runner: Runner, fault: FaultyCases) -> Case:
    """In the most precise dtype. A case with a result is preferred to a crash, since it has a verdict."""
    cases = [case for case in fault.cases if case.dtype == fault.cases[0].dtype]
    return min(cases, key=lambda case: (runner.judged[case].outcome in SETBACKS, _size(runner.space, case)))


def _shrink(plan: CheckPlan, fault: FaultyCases) -> None:
    """Tries shorter axes, at lengths that pass in other cases, so as not to slip into another fault."""
    runner, case = plan.runner, _smallest(plan.runner, fault)
    if (outcome := runner.judged[case].outcome) == "hung" or (case.grad and case.dtype not in runner.wrt):
        return
    # An axis of length 1 has no layout.
    least, steps = 2 if case.layout else 1, 1 if outcome in SETBACKS else _SHRINK_STEPS
    for move in sorted(plan.moves, key=len, reverse=True):
        lengths = plan.passing(move, case) or plan.lengths(move, LENGTHS)
        shorter = [case.resized(move, n) for n in lengths if least <= n < min(case.sizes[i] for i in move)]
        tries = list(filter(fault.holds, shorter))[:steps]
        case = next((each for each in tries if runner.visit(each).outcome == outcome), case)
    for condition in filter(None, [fault.conditions[0], fault.conditions[0].second]):
        match condition.subject:
            case (int(axis),) if outcome not in SETBACKS and axis not in plan.chosen:
                case = _sharpen(plan, case, axis, condition.kind)
            case _:
                return


def _sharpen(plan: CheckPlan, case: Case, axis: int, kind: str) -> Case:
    """Tries the lengths that tell the size of a tile, or the length at which a fault starts."""
    for length in _TILE_PROBES if kind == "tile" else ():
        plan.runner.visit(case.resized((axis,), length))
    passing = (
        c.sizes[axis]
        for c, found in plan.runner.judged.items()
        if found.outcome == SOUND
        and c.but(sizes=case.sizes) == case
        and all(n >= case.sizes[i] for i, n in enumerate(c.sizes) if i != axis)
    )
    low = max((n for n in passing if n < case.sizes[axis]), default=0)
    while kind == "long" and case.sizes[axis] - low > 1:
        if plan.runner.visit(middle := case.resized((axis,), (low + case.sizes[axis]) // 2)).fails:
            case = middle
        else:
            low = middle.sizes[axis]
    return case


def _failure(runner: Runner, fault: FaultyCases, verdicts: dict[Case, Verdict | None]) -> KernelFailure:
    case, space = _smallest(runner, fault), runner.space
    if case not in verdicts:
        verdicts[case] = runner.verdict(case)
    found, inputs = runner.judged[case], space.inputs(case)
    named = {**dict(zip(inputs.names, inputs.given, strict=False)), **inputs.options}
    return KernelFailure(
        kind=found.outcome,
        pattern=pattern_of(fault, runner.judged),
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
        dy=runner.dys(case),
        _twist=twist_of(space, case),
    )


def _with_cause(runner: Runner, failure: KernelFailure) -> KernelFailure:
    """The smallest case may have too few elements to tell an edit. One nearer the example has more."""
    space, case, verdict = runner.space, failure._case, failure.verdict
    if failure.kind != "faulty" or not verdict:
        return failure
    alike = (
        each
        for each in failure._cases
        if each.dtype == case.dtype and runner.judged[each].outcome == "faulty"
    )
    if (typical := min(alike, key=space.distance)) != case:
        case, verdict = typical, runner.verdict(typical)
    if not verdict or verdict.culprit != "actual":
        return failure
    where = " ".join(filter(None, [shape_text(per_input(space.shapes(case))), twist_of(space, case)]))
    return replace(failure, _cause=f"on {where}, {verdict._message().answer}")


def _explanation(verdict: Verdict | None) -> str:
    """The edit, or the kind of lost precision, which chance scatters over shapes and values. Or ""."""
    if verdict and not verdict.edit and verdict.cause == Cause.PRECISION_LOSS:
        return f"{verdict.cause} {verdict.detail}"
    return verdict.edit if verdict else ""


def failures_of(plan: CheckPlan) -> tuple[KernelFailure, ...]:
    """Faults that have one explanation are one. So are those that only some draws of a case show."""
    runner, verdicts, faults = plan.runner, dict[Case, Verdict | None](), dict[object, FaultyCases]()
    for fault in faults_in(runner.space, runner.judged):
        _shrink(plan, fault)
    for fault in (several := faults_in(runner.space, runner.judged)):
        found = _failure(runner, fault, verdicts)
        why = _explanation(found.verdict)
        if not why and len(several) > 1 and found.kind == "faulty" and runner.passes_redrawn(found._case):
            why = "chance"
        if found.kind == "varies" and runner.passes_redrawn(found._case):
            why = _NOW_AND_THEN
        key = (found.grad, why) if why else fault
        faults[key] = faults[key].joined(fault) if key in faults else fault
    for key in ((False, _NOW_AND_THEN), (True, _NOW_AND_THEN)):
        if (rare := faults.get(key)) and len(rare.cases) < _FEWEST_CASES * len(rare.conditions):
            faults[key] = FaultyCases(rare.cases, (ALWAYS,))
    return tuple(_with_cause(runner, _failure(runner, fault, verdicts)) for fault in faults.values())
