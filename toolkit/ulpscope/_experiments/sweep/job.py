"""The cases of a sweep, numbered in the order of their rows."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpscope._arrays.formats import DTYPES
from ulpscope._common.errors import UlpscopeError, several, whole_number
from ulpscope._common.result import plain
from ulpscope._operators.distributions import LIKE_EXAMPLE, Cell, input_shapes
from ulpscope._operators.lookup import CATALOGUE
from ulpscope._operators.operator import Operator
from ulpscope._references.exact import MAX_WORK, check_work
from ulpscope._sides.detect import detect_framework
from ulpscope._sides.machine import machine
from ulpscope._sides.side import Inputs, Local, Outcome, Side
from ulpscope._verdict.function_spec import FunctionSpec, NoDefinedResult
from ulpscope._verdict.gradient_spec import GradientSpec
from ulpscope._verdict.operator_spec import AllGradients, OperatorSpec
from ulpscope._verdict.trial import Spec, Trial

from .rows import MEASURING, UNDEFINED, graded, rows_of, side_names, ungraded
from .table import COLUMNS, MAX_ROWS, Row

# A batch ends with the first case to finish after this long, so a kill undoes little more per worker.
BATCH_SECONDS = 0.5


def check_cells(op: Operator, cells: Iterable[Cell], limit: float = MAX_WORK) -> None:
    for cell in cells:
        check_work(op, input_shapes(op, cell.shape), [DTYPES[cell.dtype]], limit)


def drawn_inputs(spec: Spec, cell: Cell, seed: int, draw: int) -> Inputs:
    """The first draw of an example's own shape is the example."""
    return spec.forward_inputs(cell, cell.rng(seed, draw), draw == 0 and cell.distribution == LIKE_EXAMPLE)


@dataclass(frozen=True)
class Batch:
    """The rows of the first of the cases that were asked for, and of as many more as there was time for."""

    rows: list[Row]
    seconds: float
    place: dict[str, Any]


@dataclass(frozen=True)
class Job:
    spec: Spec
    sides: Sequence[Side]
    cells: Sequence[Cell]
    seeds: Sequence[int]
    draws: int
    # By dtype, the spec and the sides with their modules cast and, once known, their frameworks.
    _cast: dict[str, tuple[Spec, list[Side]]] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: Spec, sides: Any, draws: Any, seed: Any, **axes: Any) -> "Job":
        """From the arguments of `sweep`, which are checked here."""
        resolved, cells = [spec.side(side) for side in several("sides", sides)], spec.cells(**axes)
        seeds = list(dict.fromkeys(whole_number("seed", each) for each in several("seed", seed)))
        job = cls(spec, resolved, cells, seeds, whole_number("draws", draws, least=1))
        if max(seeds) >= 2**63 or job.cases * len(resolved) > MAX_ROWS:
            raise UlpscopeError(f"A sweep takes seeds under 2**63 and makes at most {MAX_ROWS:,} rows.")
        if isinstance(spec, FunctionSpec) and not spec.definition:
            raise UlpscopeError("A sweep needs an operator, or a function that says what is meant.")
        if isinstance(spec, OperatorSpec) and not spec.example:
            check_cells(spec.op, cells)
        # A mask that cannot follow a shape is reported now, and not hours into the sweep.
        for cell in cells if spec.example and not callable(spec.example.given) else ():
            drawn_inputs(spec, cell, 0, 0)
        return job

    @property
    def cases(self) -> int:
        return len(self.cells) * len(self.seeds) * self.draws

    @property
    def own_operator(self) -> Operator | None:
        """The operator, if its exact form is the user's."""
        if not isinstance(self.spec, OperatorSpec):
            return None
        forward = self.spec.op.forward or self.spec.op
        is_own = forward.name not in CATALOGUE or CATALOGUE[forward.name].exact is not forward.exact
        return self.spec.op if is_own else None

    def plan(self) -> dict[str, Any]:
        spec = self.spec
        params = dict(spec.op.params) if isinstance(spec, OperatorSpec) else {}
        if spec.precision:
            params["precision"] = spec.precision.name
        plan: dict[str, Any] = {"op": spec.name, "params": params, "sides": side_names(self.sides)}
        if isinstance(spec, AllGradients) and spec.op.forward:
            plan |= {"op": spec.op.forward.name, "params": params | {"grad": "all"}}
        if isinstance(spec, GradientSpec) and spec.wrt:
            params["grad"] = spec.wrt[0]
        if spec.example:
            plan["inputs"] = "a draw function" if callable(spec.example.given) else "an example"
            plan["shapes_may_vary"] = callable(spec.example.given) and "shape" not in spec.example.takes
        plan |= {
            name: list(dict.fromkeys(getattr(cell, name[:-1]) for cell in self.cells))
            for name in ("shapes", "dtypes", "distributions", "scales")
        }
        if any(cell.is_refitted for cell in self.cells):
            plan["integers"] = "fitted to their range"
        return plain(plan | {"draws": self.draws, "seed": self.seeds})

    def place(self) -> dict[str, Any]:
        """What rows that are measured in this process come from."""
        return {"machine": machine(), "builds": [side.label for side in self.sides]}

    def origin(self, index: int) -> tuple[Cell, int, int]:
        rest, draw = divmod(index, self.draws)
        cell, seed = divmod(rest, len(self.seeds))
        return self.cells[cell], self.seeds[seed], draw

    def trial(self, index: int, failed: dict[int, Outcome]) -> Trial:
        """The sides at the positions in `failed` are not run. It gains those whose forward pass fails."""
        cell, seed, draw = self.origin(index)
        inputs = drawn_inputs(self.spec, cell, seed, draw)
        if cell.dtype not in self._cast:
            self._cast[cell.dtype] = self.spec.cast(self.sides, cell.dtype)
        spec, sides = self._cast[cell.dtype]
        for i, side in enumerate(sides):
            # An operator with an example has yet to choose its variant, and to add dy.
            if i in failed or not isinstance(side, Local) or side.source or (side.op and spec.example):
                continue
            if (found := detect_framework(side, inputs)).framework:
                sides[i] = found
            if isinstance(spec, GradientSpec) and (outcome := spec.run(found, inputs)).value is None:
                failed[i] = outcome
        sides = [spec.side("exact") if i in failed else side for i, side in enumerate(sides)]
        if not spec.example:
            return Trial(spec, sides, inputs)
        if isinstance(spec, GradientSpec):
            spec.check_defined(inputs)
        spec, sides = spec.prepared(sides, inputs)
        # This is the dy that diagnose takes, so that it can repeat the row.
        return Trial(spec, sides, spec.case(inputs, np.random.default_rng(0)))

    def rows(self, index: int, known: Mapping[int, Outcome] | None = None, undefined: str = "") -> list[Row]:
        """`known` has the failures of sides that must not run, and `undefined` that of the definition."""
        failed = dict(known or {})
        try:
            if undefined:
                raise NoDefinedResult(undefined)
            # Grading a module swaps its parameters, which no other thread may see.
            with MEASURING if self.spec.example else contextlib.nullcontext():
                trial = self.trial(index, failed)
                inputs, (expected, accuracies) = trial.inputs, graded(trial)
        except NoDefinedResult as error:
            inputs, expected = drawn_inputs(self.spec, *self.origin(index)), []
            accuracies = [ungraded(side, Outcome(None, UNDEFINED, str(error))) for side in self.sides]
        else:
            for i, outcome in failed.items():
                accuracies[i] = ungraded(self.sides[i], outcome)
        named = dict(zip(side_names(self.sides), accuracies, strict=True))
        found = rows_of(self.spec.name, inputs, expected, named, self.origin(index))
        return [tuple(row[name] for name in COLUMNS) for row in found]

    def batch(self, cases: range) -> Batch:
        began = time.monotonic()
        rows = [row for index in in_time(cases) for row in self.rows(index)]
        return Batch(rows, time.monotonic() - began, self.place())


def in_time(cases: range) -> Iterator[int]:
    end = time.monotonic() + BATCH_SECONDS
    for index in cases:
        yield index
        if time.monotonic() > end:
            return
