"""Look for a case on which two sides disagree, and shrink it."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ulpscope._arrays.formats import DTYPES, Array, as_dtype, is_integer
from ulpscope._common.errors import UlpscopeError, as_limits, several, whole_number
from ulpscope._common.files import write_text
from ulpscope._common.progress import tracked
from ulpscope._common.result import Message, Result, count, plain
from ulpscope._experiments.cases import array_text, defined_spec, exact_text, example_cells, outcome_text
from ulpscope._operators.distributions import LIKE_EXAMPLE, Cell, is_per_input
from ulpscope._operators.lookup import find
from ulpscope._sides.draws import main_input
from ulpscope._sides.recording import Recorded, keywords_of
from ulpscope._sides.resolve import isolated, receivable
from ulpscope._sides.side import Inputs
from ulpscope._verdict.function_spec import NoDefinedResult
from ulpscope._verdict.operator_spec import OperatorSpec
from ulpscope._verdict.trial import Spec
from ulpscope._verdict.verdict import Verdict

from .finding import KINDS, Disagreement
from .shrink import MAX_SETBACKS, Builder, Candidate, Rule, Visits, shrink, survey, trim

if TYPE_CHECKING:
    import pandas as pd

    from ulpscope._operators.strategies import Drawn, Recipe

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
    _finding: Disagreement | None
    _tolerance: tuple[float, float] | None

    def export(self, path: Any = None, *, overwrite: bool = False) -> str:
        """A standalone script that fails for as long as the minimal case does."""
        if self._finding is None:
            raise UlpscopeError("The search found nothing, so there is no case to export.")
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
        if self.stopped:
            remarks.append("it stopped early, after several crashes; a skip rule for them lets it go on")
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
        names = itertools.chain(self._finding.prepared.names, itertools.repeat("dy"))
        rows = [
            (name, f"{array_text(x)} {x.dtype}") for name, x in zip(names, trial.inputs.arrays, strict=False)
        ]
        if self.params:
            rows.append(("with", ", ".join(f"{name}={value!r:.80}" for name, value in self.params.items())))
        for side, run in zip(trial.sides, trial.runs, strict=True):
            if run:
                rows.append((side.label, outcome_text(run) or f"{run.status}: {run.reason}"))
        rows.append(("exact", exact_text(trial)))
        if self.found != "shape" and all(got.value is not None for got in trial.outcomes):
            rows.append(("verdict", self.verdict._headline()))
        return Message(
            f"{pair}: {KINDS[self.found]}, as on this small case", rows, remarks, self.verdict.advice
        )


def _of_operator(drawn: "Drawn") -> Candidate | None:
    if drawn.arrays is None:
        return None
    return Candidate(OperatorSpec(drawn.op), Inputs.of(drawn.arrays), drawn.arrays[0].dtype.name)


def _like_example(spec: Spec, recipe: "Recipe") -> Candidate | None:
    cell, edges = recipe.cell, recipe.edges
    assert spec.example
    try:
        inputs = spec.forward_inputs(cell, cell.rng(recipe.seed, 0))
    except UlpscopeError:  # a mask, an index or the draw function cannot follow this shape
        return None
    if edges is not None:
        main = main_input(spec.example.inputs)
        inputs = inputs.replaced([edges if i == main else x for i, x in enumerate(inputs.arrays)])
    is_extreme = edges is not None or cell.scale != 1 or cell.distribution != LIKE_EXAMPLE
    return _candidate(spec, inputs, cell.dtype, is_extreme)


def _candidate(spec: Spec, inputs: Inputs, dtype: str, is_extreme: bool = False) -> Candidate:
    """Its inputs are dense, as are those of the test that is exported for a finding."""
    op = spec.op if isinstance(spec, OperatorSpec) else None
    return Candidate(spec, inputs.for_operator(op).dense(), dtype, is_extreme)


def _example_strategy(spec: Spec, cells: Sequence[Cell], visits: Visits) -> tuple[Any, Builder]:
    """Also prepares the sides on the example in each dtype, where the definition has to give a result."""
    from ulpscope._operators.strategies import recipes

    assert spec.example
    for cell in cells:
        case = _candidate(spec, spec.forward_inputs(cell, cell.rng(0, 0), as_given=True), cell.dtype)
        try:
            visits.prepared(case).trial(case.inputs)
        except NoDefinedResult as error:
            raise UlpscopeError(f"{spec.name} fails on the example in {cell.dtype}: {error}") from None
    is_example = not callable(spec.example.given)
    reshape = is_example or ("shape" in spec.example.takes and not is_per_input(cells[0].shape))
    # Integers may be indices, and a draw function may give values a structure.
    revalue = is_example and not is_integer(DTYPES[cells[0].dtype])
    return recipes(cells, reshape, revalue), functools.partial(_like_example, spec)


def _recorded_cases(side: Recorded, spec: Spec, pinned: Sequence[str]) -> Iterator[Candidate]:
    for case in side.build._cases.values():
        if side.key not in case.results:
            continue
        if isinstance(spec, OperatorSpec):
            if case.op == spec.name and not side.build._definition:
                own = find(case.op, dict(case.params)).params
                if all(own[name] == spec.op.params[name] for name in pinned):
                    drawn = find(spec.op, {name: value for name, value in own.items() if name not in pinned})
                    yield Candidate(OperatorSpec(drawn), Inputs.of(case.inputs), case.inputs[0].dtype.name)
        elif spec.example and case.params == keywords_of(spec.example.inputs):
            inputs = spec.example.inputs.replaced(case.inputs)
            yield Candidate(spec, inputs, inputs.arrays[main_input(inputs)].dtype.name)


def search(
    op: Any,
    actual: Any,
    expected: Any = "exact",
    *,
    dtypes: Any = None,
    inputs: Any = None,
    examples: int = 200,
    seed: int = 0,
    valid: Rule | None = None,
    skip: Mapping[str, Rule] | None = None,
    tolerance: tuple[float, float] | None = None,
    progress: bool | None = None,
    **params: Any,
) -> Search:
    """Draw shapes, dtypes, parameters and edge values until the sides disagree, and shrink that case.

    `op` is an operator's name, or a function or module that says what is meant; `inputs` is then an
    example to vary, or a draw function.

    `valid` and the named `skip` rules get a case whose attributes are the inputs, the parameters and
    `dtype`. With `tolerance=(rtol, atol)` only results beyond it disagree. Other keywords pin
    parameters. A recorded side replays its cases instead.
    """
    import pandas as pd

    from ulpscope._operators.strategies import cases

    spec, skip = defined_spec(op, params, inputs), {} if skip is None else skip
    kinds = None if dtypes is None else list(map(as_dtype, several("dtypes", dtypes)))
    examples, seed = whole_number("examples", examples, 1), whole_number("seed", seed)
    if examples > MAX_EXAMPLES:
        raise UlpscopeError(f"A search takes up to {MAX_EXAMPLES:,} examples.")
    if not isinstance(skip, Mapping) or not all(map(callable, [*skip.values(), *filter(None, [valid])])):
        raise UlpscopeError("valid is a function of a case, and skip a dict of such functions by name.")
    visits = Visits([isolated(actual), isolated(expected)], as_limits("tolerance", tolerance), valid, skip)
    sides, fixed, outside = list(map(spec.side, visits.given)), list[str](), 0
    if isinstance(spec, OperatorSpec) and not spec.example:
        free = [name for name in spec.op.choices if name not in params]
        fixed = [name for name in free if not all(name in receivable(side, spec.op) for side in sides)]
        pinned = [name for name in (*params, *fixed) if name != "grad"]
        strategy = cases(spec.op, kinds or list(map(as_dtype, spec.op.dtypes)), pinned)
        build: Builder = _of_operator
    else:
        pinned = [name for name in params if name != "grad"]
        strategy, build = _example_strategy(spec, example_cells(spec, kinds), visits)

    if recorded := next((side for side in sides if isinstance(side, Recorded)), None):
        held = [
            case
            for case in _recorded_cases(recorded, spec, pinned)
            if not kinds or DTYPES[case.dtype] in kinds
        ]
        for case in tracked(held, len(held), spec.name, progress):
            visits.visit(case)
    else:
        with contextlib.closing(
            ticks := (n for n in tracked(range(examples), examples, spec.name, progress))
        ):
            outside = survey(visits, strategy, build, examples, seed, ticks)
    tally, stopped = Counter(visits.seen.values()), not recorded and visits.setbacks >= MAX_SETBACKS
    columns = spec.op.params if isinstance(spec, OperatorSpec) else ()
    frame = pd.DataFrame(visits.rows, columns=["dtype", "shapes", *columns, "outcome"])
    if (found := visits.worst()) and not recorded:
        shrink(visits, strategy, build, examples, seed, found.kind)
        if not spec.example:
            trim(visits)
        found = visits.worst()
    trial = found.trial if found else None
    return Search(
        op=spec.name,
        actual=sides[0].label,
        expected=sides[1].label,
        found=found.kind if found else None,
        inputs=trial.inputs.arrays if trial else None,
        params=found.params if found else None,
        verdict=trial.verdict if trial else None,
        outcomes={name: n for name, n in tally.most_common() if isinstance(name, str) and name != "invalid"},
        invalid=outside + tally["invalid"],
        skipped={name: tally[name,] for name in skip},
        replayed=recorded is not None,
        fixed=tuple(fixed),
        stopped=stopped,
        frame=frame,
        _finding=found,
        _tolerance=visits.tolerance,
    )
