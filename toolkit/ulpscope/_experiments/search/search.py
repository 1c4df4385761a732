"""Look for a case on which two sides disagree, and shrink it."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ulpscope._arrays.formats import Array, as_dtype
from ulpscope._common.errors import UlpscopeError, as_limits, several, whole_number
from ulpscope._common.files import write_text
from ulpscope._common.progress import tracked
from ulpscope._common.result import Message, Result, count, plain
from ulpscope._experiments.behaviour import array_text
from ulpscope._operators.lookup import find
from ulpscope._sides.recording import Recorded
from ulpscope._sides.resolve import isolated, receivable
from ulpscope._verdict.operator_spec import truth_of
from ulpscope._verdict.verdict import Verdict

from .finding import KINDS, Finding
from .shrink import MAX_SETBACKS, Hunt, Rule, recorded_cases, shrink, survey, trim

if TYPE_CHECKING:
    import pandas as pd

MAX_EXAMPLES = 100_000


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
        op, reference = truth_of(trial).op, truth_of(trial).rounded(truth_of(trial).float_dtype)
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
        exact = truth_of(trial).rounded() if op.result else reference
        rows.append(("exact", array_text(exact.value) if exact.certified else "not known"))
        rows += [("verdict", self.verdict._headline())] * (self.found != "shape" and complete)
        return Message(
            f"{pair}: {KINDS[self.found]}, as on this small case", rows, remarks, self.verdict.advice
        )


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
    hunt = Hunt([isolated(actual), isolated(expected)], as_limits("tolerance", tolerance), valid, skip)
    sides, outside = hunt.sides(operator), 0
    fixed = [
        name
        for name in operator.choices
        if name not in params and not all(name in receivable(side, operator) for side in sides)
    ]
    pinned = [name for name in (*params, *fixed) if name != "grad"]
    recorded = next((side for side in sides if isinstance(side, Recorded)), None)
    if recorded:
        cases = recorded_cases(recorded, operator, None if dtypes is None else kinds, pinned)
        for case in tracked(cases, len(cases), operator.name, progress):
            hunt.visit(*case)
    else:
        from ulpscope._operators.strategies import cases as draw

        strategy = draw(operator, kinds, pinned)
        with contextlib.closing(
            ticks := (n for n in tracked(range(examples), examples, operator.name, progress))
        ):
            outside = survey(hunt, strategy, examples, seed, ticks)
    tally, frame = (
        Counter(hunt.seen.values()),
        pd.DataFrame(hunt.rows, columns=["dtype", "shapes", *operator.params, "outcome"]),
    )
    stopped = not recorded and hunt.setbacks >= MAX_SETBACKS
    if (finding := hunt.worst()) and not recorded:
        shrink(hunt, strategy, examples, seed, finding.outcome)
        trim(hunt)
        finding = hunt.worst()
    trial = finding.trial if finding else None
    return Search(
        op=operator.name,
        actual=sides[0].label,
        expected=sides[1].label,
        found=finding.outcome if finding else None,
        inputs=trial.inputs.arrays if trial else None,
        params=truth_of(trial).op.params if trial else None,
        verdict=trial.verdict if trial else None,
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
