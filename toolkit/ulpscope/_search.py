"""Look for a case on which two sides disagree, and shrink it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from ._backends import Inputs, Side
from ._behaviour import array_text
from ._cases import shape_text
from ._errors import UlpscopeError, as_limits, several, whole_number
from ._finding import KINDS, Finding
from ._formats import Array, as_dtype
from ._layouts import trimmed
from ._operators import Operator, find
from ._progress import tracked
from ._recording import Recorded, case_key
from ._result import Message, Result, count, plain
from ._sides import isolated, receivable, resolve
from ._store import write_text
from ._sweep import Trial
from ._verdict import Verdict, judge

if TYPE_CHECKING:
    import pandas as pd

MAX_EXAMPLES = 100_000
_SHRINK_RUNS = 200
# A crash costs a restart and a hang far more, so the survey and the shrinking each stop after a few.
_SETBACKS = {"crashed": 1, "timed_out": 4}
_MAX_SETBACKS = 8

Rule = Callable[[SimpleNamespace], Any]


@dataclass(frozen=True, repr=False, eq=False)
class Search(Result):
    """The result of `search`. `inputs`, `params` and `verdict` are those of the minimal case, if any."""

    op: str
    actual: str
    expected: str
    # The most serious kind of disagreement, or None.
    found: str | None
    inputs: tuple[Array, ...] | None
    params: Mapping[str, Any] | None
    verdict: Verdict | None
    # Distinct cases by outcome; and those that did not run, by filter and by skip rule.
    outcomes: Mapping[str, int]
    invalid: int
    skipped: Mapping[str, int]
    # The parameters that were not drawn, because a function does not take them.
    fixed: tuple[str, ...]
    replayed: bool
    # The search ended before its examples were used up, after several crashes or hangs.
    stopped: bool
    frame: "pd.DataFrame"
    _finding: Finding | None
    _tolerance: tuple[float, float] | None

    def export(self, path: Any = None, *, overwrite: bool = False) -> str:
        """A standalone script that fails for as long as the minimal case does."""
        if self._finding is None:
            raise UlpscopeError("The search found no disagreement, so there is no case to export.")
        return write_text(path, self._finding.script(self._tolerance), overwrite)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"frame": plain(self.frame.to_dict("records"))}

    def _message(self) -> Message:
        ran, agreed = sum(self.outcomes.values()), self.outcomes.get("agreed", 0)
        tally = "; ".join(f"{n:,} {name}" for name, n in self.outcomes.items())
        source = "replayed from a recording, its shrinking steps among them" if self.replayed else "drawn"
        remarks = [
            f"{count(ran, 'case')} {source}: {tally or 'none ran'}; {self.invalid:,} more were invalid"
        ]
        remarks += [f"skip rule {name!r} hit {count(n, 'case')}" for name, n in self.skipped.items()]
        remarks += [
            "it stopped early, after several crashes; a skip rule for them lets it go on"
        ] * self.stopped
        if self.fixed:
            remarks.append(f"not drawn, since a function has no such argument: {', '.join(self.fixed)}")
        pair = f"{self.op}, {self.actual} against {self.expected}"
        if not (self._finding and self.verdict and self.found):
            if not agreed:
                return Message(f"{pair}: undecided, since no case could be compared", (), remarks)
            advice = "A search samples small cases; it does not prove agreement."
            return Message(
                f"{pair}: no disagreement in {count(agreed, 'compared case')}", (), remarks, advice
            )
        trial = self._finding.trial
        op, reference = trial.truth.op, trial.truth.rounded(trial.truth.float_dtype)
        rows = [
            (name, f"{array_text(x)} {x.dtype}")
            for name, x in zip(op.inputs, trial.inputs.arrays, strict=True)
        ]
        rows += [("with", ", ".join(f"{name}={value!r}" for name, value in op.params.items()))] * bool(
            op.params
        )
        for side, got in zip(self._finding.sides, trial.outcomes, strict=True):
            text = f"{got.status}: {got.reason}" if got.value is None else array_text(got.value)
            rows += [(side.label, text)] * (not side.is_exact)
        complete = all(got.value is not None for got in trial.outcomes)
        exact = trial.truth.rounded() if op.result else reference
        rows.append(("exact", array_text(exact.value) if exact.certified else "not known"))
        rows += [("verdict", self.verdict._headline())] * (self.found != "shape" and complete)
        return Message(
            f"{pair}: {KINDS[self.found]}, as on this small case", rows, remarks, self.verdict.advice
        )


@dataclass
class _Hunt:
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

        if self.valid and not holds("valid", self.valid):
            return "invalid"
        return next(
            ((name,) for name, rule in self.skip.items() if holds(f"The skip rule {name!r}", rule)), None
        )

    def visit(self, op: Operator, arrays: Sequence[Array], key: bytes) -> str | tuple[str]:
        if key not in self.seen:
            if not (outcome := self._excluded(op, arrays)):
                sides = self.sides(op)
                finding = Finding.of(sides, Trial.run(op, sides, Inputs.of(tuple(arrays))), self.tolerance)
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


def _survey(hunt: _Hunt, strategy: Any, examples: int, seed: int, ticks: Iterator[Any]) -> int:
    """Run the drawn cases without stopping at a disagreement. Gives the number outside the domain."""
    from hypothesis import assume

    outside = 0

    def test(case: Any) -> None:
        nonlocal outside
        if hunt.setbacks >= _MAX_SETBACKS:
            raise _Stop
        outside += case.arrays is None
        assume(case.arrays is not None)
        outcome = hunt.visit(case.op, case.arrays, case_key(case.op, case.arrays))
        assume(isinstance(outcome, str) and outcome != "invalid")
        next(ticks, None)

    _drive(strategy, examples, seed, test)
    return outside


def _shrink(hunt: _Hunt, strategy: Any, examples: int, seed: int, kind: str) -> None:
    """Draw the same cases again, now failing at the first of this kind, so that Hypothesis shrinks it."""
    from hypothesis import assume

    start, hunt.setbacks = len(hunt.rows), 0

    def test(case: Any) -> None:
        assume(case.arrays is not None)
        key = case_key(case.op, case.arrays)
        assume(key in hunt.seen or (len(hunt.rows) - start < _SHRINK_RUNS and hunt.setbacks < _MAX_SETBACKS))
        outcome = hunt.visit(case.op, case.arrays, key)
        assume(isinstance(outcome, str) and outcome != "invalid")
        if outcome == kind:
            raise _Found

    _drive(strategy, examples, seed, test)


def _trim(hunt: _Hunt) -> None:
    """Hypothesis shrinks a shape badly, since that moves every value. This cuts slices out instead."""
    start, hunt.setbacks, before = len(hunt.rows), 0, None
    while (finding := hunt.worst()) is not before and finding:
        before, op = finding, finding.trial.truth.op
        for arrays in trimmed(finding.trial.inputs.arrays):
            if len(hunt.rows) - start >= _SHRINK_RUNS or hunt.setbacks >= _MAX_SETBACKS:
                return
            try:
                op.check([x.shape for x in arrays], ())
            except UlpscopeError:
                continue
            if hunt.visit(op, arrays, case_key(op, arrays)) == finding.outcome:
                break


def _recorded(build: Recorded, op: Operator, dtypes: Any, pinned: Sequence[str]) -> list[Any]:
    found = []
    for key, case in build.recording._cases.items():
        if (
            case.op == op.name
            and build.name in case.results
            and (dtypes is None or case.inputs[0].dtype in dtypes)
        ):
            own = find(op.name, dict(case.params))
            if all(own.params[name] == op.params[name] for name in pinned):
                drawn = {name: value for name, value in own.params.items() if name not in pinned}
                found.append((find(op, drawn), case.inputs, key))
    return found


def search(
    op: str,
    actual: Any,
    expected: Any = "exact",
    *,
    dtypes: Any = None,
    examples: int = 200,
    seed: int = 0,
    valid: Rule | None = None,
    skip: Mapping[str, Rule] | None = None,
    tolerance: tuple[float, float] | None = None,
    progress: bool | None = None,
    **params: Any,
) -> Search:
    """Draw shapes, dtypes, parameters and edge values until the sides disagree, and shrink that case.

    `valid` and the named `skip` rules get a case whose attributes are the inputs, the parameters and
    `dtype`. With `tolerance=(rtol, atol)` only results beyond it disagree. Other keywords pin
    parameters. A recorded side replays its cases instead.
    """
    import pandas as pd

    operator, skip = find(op, params), {} if skip is None else skip
    kinds = list(map(as_dtype, several("dtypes", list(operator.dtypes) if dtypes is None else dtypes)))
    examples, seed = whole_number("examples", examples, 1), whole_number("seed", seed)
    if examples > MAX_EXAMPLES:
        raise UlpscopeError(f"A search takes up to {MAX_EXAMPLES:,} examples.")
    if not isinstance(skip, Mapping) or not all(map(callable, [*skip.values(), *filter(None, [valid])])):
        raise UlpscopeError("valid is a function of a case, and skip a dict of such functions by name.")
    hunt = _Hunt([isolated(actual), isolated(expected)], as_limits("tolerance", tolerance), valid, skip)
    sides, outside = hunt.sides(operator), 0
    fixed = [
        name
        for name in operator.choices
        if name not in params and not all(name in receivable(side, operator) for side in sides)
    ]
    pinned = [name for name in (*params, *fixed) if name != "grad"]
    recorded = next((side.build for side in sides if isinstance(side.build, Recorded)), None)
    if recorded:
        cases = _recorded(recorded, operator, None if dtypes is None else kinds, pinned)
        for case in tracked(cases, len(cases), operator.name, progress):
            hunt.visit(*case)
    else:
        from ._strategies import cases as draw

        strategy = draw(operator, kinds, pinned)
        with contextlib.closing(
            ticks := (n for n in tracked(range(examples), examples, operator.name, progress))
        ):
            outside = _survey(hunt, strategy, examples, seed, ticks)
    tally, frame = (
        Counter(hunt.seen.values()),
        pd.DataFrame(hunt.rows, columns=["dtype", "shapes", *operator.params, "outcome"]),
    )
    stopped = not recorded and hunt.setbacks >= _MAX_SETBACKS
    if (finding := hunt.worst()) and not recorded:
        _shrink(hunt, strategy, examples, seed, finding.outcome)
        _trim(hunt)
        finding = hunt.worst()
    trial = finding.trial if finding else None
    return Search(
        op=operator.name,
        actual=sides[0].label,
        expected=sides[1].label,
        found=finding.outcome if finding else None,
        inputs=trial.inputs.arrays if trial else None,
        params=trial.truth.op.params if trial else None,
        verdict=judge(finding.sides, trial.outcomes, trial.accuracies, trial.inputs, trial.truth)
        if finding and trial
        else None,
        outcomes={name: n for name, n in tally.most_common() if isinstance(name, str) and name != "invalid"},
        invalid=outside + tally["invalid"],
        skipped={name: tally[name,] for name in skip},
        replayed=recorded is not None,
        fixed=tuple(fixed),
        stopped=stopped,
        frame=frame,
        _finding=finding,
        _tolerance=hunt.tolerance,
    )
