"""The cases of a sweep, numbered in the order of their rows."""

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ulpscope._arrays.formats import DTYPES
from ulpscope._common.errors import UlpscopeError, several, whole_number
from ulpscope._common.result import plain
from ulpscope._operators.distributions import Cell, as_shapes, input_shapes
from ulpscope._operators.lookup import CATALOGUE
from ulpscope._operators.operator import Operator
from ulpscope._references.exact import MAX_WORK, check_work
from ulpscope._sides.detect import detect_framework
from ulpscope._sides.machine import machine
from ulpscope._sides.resolve import resolve
from ulpscope._sides.side import Inputs, Outcome, Side
from ulpscope._verdict.operator_spec import OperatorSpec
from ulpscope._verdict.trial import Trial

from .rows import side_names, trial_rows
from .table import COLUMNS, MAX_ROWS, Row

# A batch ends with the first case to finish after this long, so a kill undoes little more per worker.
BATCH_SECONDS = 0.5


def check_cells(op: Operator, cells: Iterable[Cell], limit: float = MAX_WORK) -> None:
    for cell in cells:
        check_work(op, input_shapes(op, cell.shape), [DTYPES[cell.dtype]], limit)


def grid(op: Operator, shapes: Any, dtypes: Any, distributions: Any, scales: Any) -> list[Cell]:
    axes = (
        as_shapes(list(op.shapes) if shapes is None else shapes),
        several("dtypes", dtypes),
        several("distributions", distributions),
        several("scales", scales),
    )
    return list(dict.fromkeys(itertools.starmap(Cell.of, itertools.product(*axes))))


@dataclass(frozen=True)
class Batch:
    """The rows of the first of the cases that were asked for, and of as many more as there was time for."""

    rows: list[Row]
    seconds: float
    place: dict[str, Any]


@dataclass(frozen=True)
class Job:
    op: Operator
    sides: Sequence[Side]
    cells: Sequence[Cell]
    seeds: Sequence[int]
    draws: int

    @classmethod
    def of(
        cls,
        op: Operator,
        sides: Any,
        shapes: Any,
        dtypes: Any,
        distributions: Any,
        scales: Any,
        draws: Any,
        seed: Any,
    ) -> "Job":
        """From the arguments of `sweep`, which are checked here."""
        resolved = [resolve(side, op) for side in several("sides", sides)]
        cells = grid(op, shapes, dtypes, distributions, scales)
        seeds = list(dict.fromkeys(whole_number("seed", each) for each in several("seed", seed)))
        job = cls(op, resolved, cells, seeds, whole_number("draws", draws, least=1))
        if max(seeds) >= 2**63 or job.cases * len(resolved) > MAX_ROWS:
            raise UlpscopeError(f"A sweep takes seeds under 2**63 and makes at most {MAX_ROWS:,} rows.")
        check_cells(op, cells)
        return job

    @property
    def cases(self) -> int:
        return len(self.cells) * len(self.seeds) * self.draws

    @property
    def own_operator(self) -> bool:
        """Whether the exact form is the user's."""
        forward = self.op.forward or self.op
        return forward.name not in CATALOGUE or CATALOGUE[forward.name].exact is not forward.exact

    def plan(self) -> dict[str, Any]:
        plan = {"op": self.op.name, "params": self.op.params, "sides": side_names(self.sides)}
        plan |= {
            name: list(dict.fromkeys(getattr(cell, name[:-1]) for cell in self.cells))
            for name in ("shapes", "dtypes", "distributions", "scales")
        }
        return plain(plan | {"draws": self.draws, "seed": self.seeds})

    def place(self) -> dict[str, Any]:
        """What rows that are measured in this process come from."""
        return {"machine": machine(), "builds": [side.label for side in self.sides]}

    def origin(self, index: int) -> tuple[Cell, int, int]:
        rest, draw = divmod(index, self.draws)
        cell, seed = divmod(rest, len(self.seeds))
        return self.cells[cell], self.seeds[seed], draw

    def inputs(self, index: int) -> Inputs:
        cell, seed, draw = self.origin(index)
        return Inputs.of(cell.inputs(self.op, cell.rng(seed, draw)))

    def rows(self, index: int, known: Mapping[int, Outcome] | None = None) -> list[Row]:
        trial = Trial(OperatorSpec(self.op), self.sides, self.inputs(index), known or {})
        found = trial_rows(trial, side_names(self.sides), self.origin(index))
        return [tuple(row[name] for name in COLUMNS) for row in found]

    def fitted(self, position: int, index: int) -> Side:
        """The side at that position, on the tensors that it turns out to take in one case."""
        return detect_framework(self.sides[position], self.inputs(index))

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
