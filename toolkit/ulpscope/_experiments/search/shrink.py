"""The running of a search: visiting cases, and driving Hypothesis to draw and shrink them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.distributions import shape_text
from ulpscope._operators.lookup import find
from ulpscope._operators.operator import Operator
from ulpscope._operators.shapes import trimmed
from ulpscope._sides.recording import Recorded, case_key
from ulpscope._sides.resolve import lacks_spelling, resolve
from ulpscope._sides.side import Inputs, Side
from ulpscope._verdict.operator_spec import OperatorSpec, truth_of
from ulpscope._verdict.trial import Trial

from .finding import KINDS, Finding

# New cases that each stage of shrinking may run.
_SHRINK_RUNS = 200
# A crash costs a restart and a hang far more, so the survey and the shrinking each stop after a few.
_SETBACKS = {"crashed": 1, "timed_out": 4}
MAX_SETBACKS = 8

Rule = Callable[[SimpleNamespace], Any]


@dataclass
class Hunt:
    given: Sequence[Any]
    tolerance: tuple[float, float] | None
    valid: Rule | None
    skip: Mapping[str, Rule]
    # By case: its outcome, "invalid", or the name of a skip rule in a tuple.
    seen: dict[bytes, str | tuple[str]] = field(default_factory=dict)
    findings: dict[bytes, Finding] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    setbacks: int = 0
    _sides: dict[str, list[Side]] = field(default_factory=dict)

    def sides(self, op: Operator) -> list[Side]:
        if (key := repr(op.params)) not in self._sides:
            self._sides[key] = [resolve(side, op) for side in self.given]
        return self._sides[key]

    def _excluded(self, op: Operator, arrays: Sequence[Array]) -> str | tuple[str] | None:
        named = dict(zip(op.inputs, (x.copy() for x in arrays), strict=True))
        case = SimpleNamespace(**named, **op.params, dtype=arrays[0].dtype.name)

        def holds(name: str, rule: Rule) -> bool:
            try:
                with np.errstate(all="ignore"):
                    return bool(rule(case))
            except Exception as error:
                raise UlpscopeError(
                    f"{name} raised {type(error).__name__}: {error}. It gets one case, with "
                    f"{', '.join(vars(case))}."
                ) from error

        if any(lacks_spelling(side, op) for side in self.given):
            return "invalid"
        if self.valid and not holds("valid", self.valid):
            return "invalid"
        return next(
            ((name,) for name, rule in self.skip.items() if holds(f"The skip rule {name!r}", rule)), None
        )

    def visit(self, op: Operator, arrays: Sequence[Array], key: bytes) -> str | tuple[str]:
        if key not in self.seen:
            if not (outcome := self._excluded(op, arrays)):
                sides = self.sides(op)
                finding = Finding.of(
                    sides, Trial(OperatorSpec(op), sides, Inputs.of(tuple(arrays))), self.tolerance
                )
                self.setbacks += max(_SETBACKS.get(each.status, 0) for each in finding.trial.outcomes)
                if (outcome := finding.outcome) in KINDS:
                    self.findings[key] = finding
                shapes = " and ".join(shape_text(x.shape) for x in arrays)
                self.rows.append(
                    {"dtype": arrays[0].dtype.name, "shapes": shapes, **op.params, "outcome": outcome}
                )
            self.seen[key] = outcome
        return self.seen[key]

    def worst(self) -> Finding | None:
        order = list(KINDS)
        return min(self.findings.values(), key=lambda f: (order.index(f.outcome), f.bulk), default=None)


class _Found(Exception):
    pass


class _Stop(BaseException):
    """No Exception, so that Hypothesis lets it through and does not shrink."""


def _drive(strategy: Any, examples: int, seed: int, test: Callable[[Any], None]) -> None:
    import hypothesis as h

    previous: Any = None
    shrinking = False

    @h.seed(seed)
    @h.settings(
        h.settings.get_profile("default"),
        max_examples=examples,
        database=None,
        deadline=None,
        phases=[h.Phase.generate, h.Phase.shrink],
        verbosity=h.Verbosity.quiet,
        suppress_health_check=list(h.HealthCheck),
        report_multiple_bugs=False,
    )
    @h.given(strategy)
    def run(case: Any) -> None:
        nonlocal previous, shrinking
        # Hypothesis follows each example with variations of its values, which would crowd out other shapes.
        layout = (case.op.params, [(x.shape, x.dtype) for x in case.arrays or ()])
        repeated, previous = layout == previous, layout
        h.assume(shrinking or not repeated)
        try:
            test(case)
        except _Found:
            shrinking = True
            raise
        except UlpscopeError as error:
            raise _Stop(error) from None

    try:
        with contextlib.suppress(_Found, h.errors.Unsatisfiable, h.errors.Flaky):
            run()
    except _Stop as stop:
        if stop.args:
            raise stop.args[0] from stop.args[0].__cause__


def survey(hunt: Hunt, strategy: Any, examples: int, seed: int, ticks: Iterator[Any]) -> int:
    """Run the drawn cases without stopping at a disagreement. Gives the number outside the domain."""
    from hypothesis import assume

    outside = 0

    def test(case: Any) -> None:
        nonlocal outside
        if hunt.setbacks >= MAX_SETBACKS:
            raise _Stop
        outside += case.arrays is None
        assume(case.arrays is not None)
        outcome = hunt.visit(case.op, case.arrays, case_key(case.op, case.arrays))
        assume(isinstance(outcome, str) and outcome != "invalid")
        next(ticks, None)

    _drive(strategy, examples, seed, test)
    return outside


def shrink(hunt: Hunt, strategy: Any, examples: int, seed: int, kind: str) -> None:
    """Draw the same cases again, now failing at the first of this kind, so that Hypothesis shrinks it."""
    from hypothesis import assume

    start, hunt.setbacks = len(hunt.rows), 0

    def test(case: Any) -> None:
        assume(case.arrays is not None)
        key = case_key(case.op, case.arrays)
        assume(key in hunt.seen or (len(hunt.rows) - start < _SHRINK_RUNS and hunt.setbacks < MAX_SETBACKS))
        outcome = hunt.visit(case.op, case.arrays, key)
        assume(isinstance(outcome, str) and outcome != "invalid")
        if outcome == kind:
            raise _Found

    _drive(strategy, examples, seed, test)


def trim(hunt: Hunt) -> None:
    """Hypothesis shrinks a shape badly, since that moves every value. This cuts slices out instead."""
    start, hunt.setbacks, before = len(hunt.rows), 0, None
    while (finding := hunt.worst()) is not before and finding:
        before, op = finding, truth_of(finding.trial).op
        for arrays in trimmed(finding.trial.inputs.arrays):
            if len(hunt.rows) - start >= _SHRINK_RUNS or hunt.setbacks >= MAX_SETBACKS:
                return
            try:
                op.check([x.shape for x in arrays], ())
            except UlpscopeError:
                continue
            if hunt.visit(op, arrays, case_key(op, arrays)) == finding.outcome:
                break


def recorded_cases(side: Recorded, op: Operator, dtypes: Any, pinned: Sequence[str]) -> list[Any]:
    found = []
    for key, case in side.build._cases.items():
        if (
            case.op == op.name
            and side.key in case.results
            and (dtypes is None or case.inputs[0].dtype in dtypes)
        ):
            own = find(op.name, dict(case.params))
            if all(own.params[name] == op.params[name] for name in pinned):
                drawn = {name: value for name, value in own.params.items() if name not in pinned}
                found.append((find(op, drawn), case.inputs, key))
    return found
