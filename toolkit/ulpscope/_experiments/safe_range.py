"""How large integer inputs may be before a side stops being exact."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, as_dtype, is_integer
from ulpscope._common.errors import UlpscopeError, whole_number
from ulpscope._common.files import write_text
from ulpscope._common.result import Message, Result, count
from ulpscope._operators.distributions import as_shapes, input_shapes, shape_text
from ulpscope._operators.operator import Operator, Shape
from ulpscope._references.exact import check_work
from ulpscope._sides.resolve import isolated
from ulpscope._sides.side import Inputs
from ulpscope._verdict.expectation import Expectation, expectation, keeps_integers, usual_cut
from ulpscope._verdict.operator_spec import OperatorSpec, truth_of

from .cases import Prepared, array_text, defined_spec
from .export import codegen as code
from .export.case_test import SideCase, meets, operator_results, parametrized_test


@dataclass(frozen=True, repr=False, eq=False)
class SafeRange(Result):
    """The result of `safe_range`. Per shape, `limits` has the largest |input| found exact, or 0 for none."""

    op: str
    side: str
    dtype: str
    limits: Mapping[str, int]
    # Per shape, a case up to twice that large which is not exact; empty where the whole dtype is safe.
    counterexamples: Mapping[str, str]
    convention: str
    probes: int
    _examples: Sequence[SideCase]

    def export(self, path: Any = None, *, overwrite: bool = False) -> str:
        """A pytest file that demands equality at the edge of the range."""
        preface = "".join(
            code.comment(f"shape {shape}: keep |input| <= {limit}, as measured on {self.side}")
            for shape, limit in self.limits.items()
        )
        if not self._examples:
            raise UlpscopeError(f"{self.side} is not exact at any magnitude, so there is no range to test.")
        return write_text(path, parametrized_test(self._examples, preface, strict=True), overwrite)

    def _message(self) -> Message:
        rows = [("shape", "exact up to", "beyond that")]
        for shape, limit in self.limits.items():
            power = f" = 2^{limit.bit_length() - 1}" if limit > 1024 and limit.bit_count() == 1 else ""
            rows.append(
                (shape, f"{limit:,}{power}", self.counterexamples[shape] or f"the end of {self.dtype}")
            )
        if not any(self.limits.values()):
            extent = "not exact at any magnitude"
            advice = "diagnose() one of those inputs: the fault is not one of range."
        elif any(self.counterexamples.values()):
            extent = "exact only within a range"
            advice = "No tolerance is right for integers. Keep the inputs in range and test for equality."
        else:
            extent, advice = "exact throughout", ""
        return Message(
            f"{self.side}, {self.op} of {self.dtype}: {extent}",
            rows,
            [f"exact means {self.convention}; measured on {count(self.probes, 'input')}, not proven"],
            advice,
        )


def _edges(shape: Shape, dtype: np.dtype, bound: int) -> Iterator[Array]:
    """Constants load an accumulator most; one smaller element puts the result just beside an integer."""
    for sign in (1, -1) if dtype.kind == "i" else (1,):
        dented = np.full(shape, sign * bound, dtype)
        dented.flat[:1] = sign * (bound - 1)
        yield from (np.full(shape, sign * bound, dtype), np.full(shape, sign * (bound - 1), dtype), dented)


def probes(shapes: Sequence[Shape], dtype: np.dtype, bound: int, draws: int) -> Iterator[tuple[Array, ...]]:
    yield from itertools.product(*(_edges(shape, dtype, bound) for shape in shapes))
    rng = np.random.default_rng([bound, *shapes[0]])
    lows = (-bound if dtype.kind == "i" else 0, bound // 2, max(bound - 16, 0), max(bound - 3, 0))
    for draw in range(draws):
        yield tuple(rng.integers(lows[draw % 4], bound, shape, dtype, endpoint=True) for shape in shapes)


class _Prober:
    def __init__(self, op: Operator, prepared: Prepared, dtype: np.dtype) -> None:
        self.op, self.prepared, self.side, self.dtype = op, prepared, prepared.sides[0], dtype
        self.tried, self.rule = 0, ""

    def examples(self, shape: Shape, bound: int, draws: int) -> Iterator[SideCase]:
        for n, arrays in enumerate(probes(input_shapes(self.op, shape), self.dtype, bound, draws)):
            trial = self.prepared.trial(Inputs.of(arrays))
            (outcome,) = trial.outcomes
            self.tried += 1
            if outcome.status == "unrecorded" or (bound == 1 and outcome.value is None):
                raise UlpscopeError(f"{self.side.label} gave no result; {outcome.status}: {outcome.reason}")
            yield SideCase(f"{shape_text(shape)} up to {bound}, probe {n}", self.prepared, 0, trial)

    def counterexample(self, shape: Shape, bound: int, draws: int) -> str:
        for *_, trial in self.examples(shape, bound, draws):
            assert trial
            truth, (outcome,) = truth_of(trial), trial.outcomes
            given = " and ".join(map(array_text, truth.inputs))
            if (value := outcome.value) is None:
                return f"{given}: {outcome.status}"
            if (expected := expectation(truth, value.dtype, self.rule)) is None:
                return f"{given} has a result that does not fit {value.dtype}"
            if not meets(value, Expectation(expected.value)):
                return f"{given} gives {array_text(value)}, not {array_text(expected.value)}"
        return ""

    def limit(self, shape: Shape, draws: int) -> tuple[int, str]:
        """Bisect with a few probes, then step down until all of them pass."""
        largest = int(np.iinfo(self.dtype).max)
        bounds = [*(2**n for n in range(largest.bit_length())), largest]
        found: dict[int, str] = {}

        def fails(bound: int, draws: int = 2) -> bool:
            found[bound] = self.counterexample(shape, bound, draws)
            return bool(found[bound])

        first = bisect.bisect_left(bounds, True, key=fails)
        while first and (
            any(fails(bound, draws) for bound in (bounds[first - 1], min(8, bounds[first - 1])))
            or any(map(fails, bounds[: first - 1][::-3]))
        ):
            first = min(bounds.index(bound) for bound, example in found.items() if example)
        return bounds[first - 1] if first else 0, found[bounds[first]] if first < len(bounds) else ""


def safe_range(op: str, side: Any, shapes: Any, dtype: Any, *, draws: int = 20, **params: Any) -> SafeRange:
    """Per shape, the largest power of two up to which `side` is exact on integer inputs.

    At that limit it passes the edge cases and `draws` random ones. Other keywords are the operator's
    parameters.
    """
    if callable(op) or not isinstance(spec := defined_spec(op, params), OperatorSpec):
        raise UlpscopeError(
            "safe_range takes an operator's name, and define() makes one. For a function, use "
            "search(definition, side, inputs=example) with an integer example."
        )
    operator, kind, shapes = spec.op, as_dtype(dtype), as_shapes(shapes)
    if kind.kind not in "iu":
        raise UlpscopeError(
            f"safe_range is for integer dtypes. For {kind}, calibrate() measures a tolerance."
        )
    for shape in shapes:
        check_work(operator, input_shapes(operator, shape), [kind])
        if 0 in shape:
            raise UlpscopeError("An empty input has no magnitude. behaviour() shows what sides do with one.")
    draws = whole_number("draws", draws, 1)
    example = Inputs.of(next(probes(input_shapes(operator, shapes[0]), kind, 1, 0)))
    return range_of(operator, Prepared.of(spec, [isolated(side)], example), shapes, kind, draws)


def range_of(
    operator: Operator, prepared: Prepared, shapes: Sequence[Shape], kind: np.dtype, draws: int
) -> SafeRange:
    """Of the one side in `prepared`. A shape may be a tuple with one for each input."""
    prober = _Prober(operator, prepared, kind)
    results = operator_results(
        [e for shape in shapes for bound in (1, 7) for e in prober.examples(shape, bound, 4)]
    )
    prober.rule = usual_cut(results)
    found = {shape: prober.limit(shape, draws) for shape in shapes}
    edges = [e for shape, (limit, _) in found.items() if limit for e in prober.examples(shape, limit, 1)]
    returned = results[0][1].dtype
    if keeps_integers(results[0][0], returned) and operator.integer_result != "int":
        convention = f"the exact value {prober.rule}"
    else:
        convention = "equal" if is_integer(returned) else f"the nearest {returned}"
    return SafeRange(
        operator.name,
        prober.side.label,
        kind.name,
        {shape_text(shape): limit for shape, (limit, _) in found.items()},
        {shape_text(shape): example for shape, (_, example) in found.items()},
        convention,
        prober.tried,
        edges,
    )
