"""The running of a search: visiting cases, and driving Hypothesis to draw and shrink them."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ulpscope._common.errors import UlpscopeError
from ulpscope._experiments.cases import Prepared
from ulpscope._operators.distributions import shape_text
from ulpscope._operators.shapes import trimmed
from ulpscope._sides.resolve import lacks_spelling
from ulpscope._sides.side import Inputs
from ulpscope._verdict.function_spec import FunctionSpec, NoDefinedResult
from ulpscope._verdict.operator_spec import OperatorSpec
from ulpscope._verdict.trial import Spec

from .finding import KINDS, Disagreement, classify, strains_definition

# New cases that each stage of shrinking may run.
_SHRINK_RUNS = 200
# A crash costs a restart and a hang far more, so the survey and the shrinking each stop after a few.
_SETBACKS = {"crashed": 1, "timed_out": 4}
MAX_SETBACKS = 8
# A function's fault takes up to seconds to confirm by replay, so the survey ends once it has seen a few.
_ENOUGH_FAULTS = 5

Rule = Callable[[SimpleNamespace], Any]


class Candidate(NamedTuple):
    """A case to visit. `is_extreme` marks values that the user's example does not have."""

    spec: Spec
    inputs: Inputs
    dtype: str
    is_extreme: bool = False

    @property
    def params(self) -> Mapping[str, Any]:
        return self.spec.op.params if isinstance(self.spec, OperatorSpec) else self.inputs.options

    @property
    def key(self) -> bytes:
        header = repr((self.params, [(x.dtype, x.shape) for x in self.inputs.arrays]))
        return hashlib.sha256(header.encode() + b"".join(x.tobytes() for x in self.inputs.arrays)).digest()


# Turns what Hypothesis drew into a case, or gives None if that is outside the domain.
Builder = Callable[[Any], Candidate | None]


@dataclass
class Visits:
    """The cases that one search has run, and what came of them."""

    given: Sequence[Any]
    tolerance: tuple[float, float] | None
    valid: Rule | None
    skip: Mapping[str, Rule]
    # By case: its outcome, "invalid", or the name of a skip rule in a tuple.
    seen: dict[bytes, str | tuple[str]] = field(default_factory=dict)
    disagreements: list[Disagreement] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)
    setbacks: int = 0
    _prepared: dict[tuple[str, str], Prepared] = field(default_factory=dict)

    def prepared(self, case: Candidate) -> Prepared:
        """For all cases of this dtype and these parameters or keywords."""
        key = (repr(case.params) if isinstance(case.spec, OperatorSpec) else "", case.dtype)
        known = self._prepared.get(key)
        if not (known and known.example.has_options(case.inputs.options)):
            self._prepared[key] = Prepared.of(case.spec, self.given, case.inputs, case.dtype)
        return self._prepared[key]

    def _excluded(self, candidate: Candidate) -> str | tuple[str] | None:
        spec, inputs = candidate.spec, candidate.inputs
        if isinstance(spec, OperatorSpec) and any(lacks_spelling(side, spec.op) for side in self.given):
            return "invalid"
        named = dict(zip(self.prepared(candidate).names, (x.copy() for x in inputs.arrays), strict=False))
        case = SimpleNamespace(**{**named, **candidate.params, "dtype": candidate.dtype})

        def holds(name: str, rule: Rule) -> bool:
            try:
                with np.errstate(all="ignore"):
                    return bool(rule(case))
            except Exception as error:
                raise UlpscopeError(
                    f"{name} raised {type(error).__name__}: {error}. It gets one case, with "
                    f"{', '.join(vars(case))}."
                ) from error

        if self.valid and not holds("valid", self.valid):
            return "invalid"
        return next(
            ((name,) for name, rule in self.skip.items() if holds(f"The skip rule {name!r}", rule)), None
        )

    def _run(self, case: Candidate) -> str:
        try:
            trial = self.prepared(case).trial(case.inputs)
        except NoDefinedResult:
            return "invalid"
        outcome = classify(trial, self.tolerance)
        self.setbacks += max(_SETBACKS.get(each.status, 0) for each in trial.outcomes)
        may_be_excused = case.is_extreme and outcome in KINDS and outcome != "crash"
        if may_be_excused and isinstance(case.spec, FunctionSpec) and strains_definition(trial):
            outcome = "too extreme for the definition"
        if outcome in KINDS:
            self.disagreements.append(Disagreement(self.prepared(case), trial, outcome, case.params))
        shapes = " and ".join(shape_text(x.shape) for x in case.inputs.arrays)
        self.rows.append({**case.params, "dtype": case.dtype, "shapes": shapes, "outcome": outcome})
        return outcome

    def visit(self, case: Candidate) -> str | tuple[str]:
        if (key := case.key) not in self.seen:
            self.seen[key] = self._excluded(case) or self._run(case)
        return self.seen[key]

    def worst(self) -> Disagreement | None:
        return min(self.disagreements, key=lambda each: each.rank, default=None)


class _ShrinkThis(Exception):
    """Tells Hypothesis that a case fails."""


class _EndSearch(BaseException):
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
        repeated, previous = case.layout == previous, case.layout
        h.assume(shrinking or not repeated)
        try:
            test(case)
        except _ShrinkThis:
            shrinking = True
            raise
        except UlpscopeError as error:
            raise _EndSearch(error) from None

    try:
        with contextlib.suppress(_ShrinkThis, h.errors.Unsatisfiable, h.errors.Flaky):
            run()
    except _EndSearch as stop:
        if stop.args:
            raise stop.args[0] from stop.args[0].__cause__


def survey(
    visits: Visits, strategy: Any, build: Builder, examples: int, seed: int, ticks: Iterator[Any]
) -> int:
    """Run the drawn cases without stopping at a disagreement. Gives the number that could not be built."""
    from hypothesis import assume, reject

    outside = 0

    def test(drawn: Any) -> None:
        nonlocal outside
        if visits.setbacks >= MAX_SETBACKS:
            raise _EndSearch
        if not (case := build(drawn)):
            outside += 1
            reject()
        outcome = visits.visit(case)
        assume(isinstance(outcome, str) and outcome != "invalid")
        next(ticks, None)
        faults = sum(each.kind == "fault" for each in visits.disagreements)
        if isinstance(case.spec, FunctionSpec) and faults >= _ENOUGH_FAULTS:
            raise _EndSearch

    _drive(strategy, examples, seed, test)
    return outside


def shrink(visits: Visits, strategy: Any, build: Builder, examples: int, seed: int, kind: str) -> None:
    """Draw the same cases again, now failing at the first of this kind, so that Hypothesis shrinks it."""
    from hypothesis import assume, reject

    start, visits.setbacks = len(visits.rows), 0

    def test(drawn: Any) -> None:
        case = build(drawn) or reject()
        may_run = len(visits.rows) - start < _SHRINK_RUNS and visits.setbacks < MAX_SETBACKS
        assume(may_run or case.key in visits.seen)
        outcome = visits.visit(case)
        assume(isinstance(outcome, str) and outcome != "invalid")
        if outcome == kind:
            raise _ShrinkThis

    _drive(strategy, examples, seed, test)


def trim(visits: Visits) -> None:
    """Hypothesis shrinks an operator's shapes badly, since that moves every value. This cuts slices out."""
    start, visits.setbacks, before = len(visits.rows), 0, None
    while (found := visits.worst()) is not before and found:
        before, spec = found, found.trial.spec
        assert isinstance(spec, OperatorSpec)
        for arrays in trimmed(found.trial.inputs.arrays):
            if len(visits.rows) - start >= _SHRINK_RUNS or visits.setbacks >= MAX_SETBACKS:
                return
            try:
                spec.op.check([x.shape for x in arrays], ())
            except UlpscopeError:
                continue
            if visits.visit(Candidate(spec, Inputs.of(arrays).dense(), arrays[0].dtype.name)) == found.kind:
                break
