"""What the explorer shows, computed without any widget."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import Message, count
from ulpscope._operators.distributions import Cell, shape_text
from ulpscope._operators.operator import Operator
from ulpscope._sides.detect import detect_framework, joining
from ulpscope._sides.recording import Recording
from ulpscope._sides.side import Inputs, Outcome, Side
from ulpscope._verdict.function_spec import FunctionSpec
from ulpscope._verdict.operator_spec import OperatorSpec, truth_of
from ulpscope._verdict.terms import ROLES
from ulpscope._verdict.trial import Trial
from ulpscope._verdict.verdict import Verdict

from .overlay import overlay
from .sweep import check_cells, rows_of, side_names, trial_rows
from .tolerance.calibrate import FIT_DRAWS, FRESH_DRAWS, ROUNDS
from .tolerance.evidence import Study, Track
from .tolerance.tolerance import Tolerance

# Cancel takes effect between draws, so one draw has to stay short.
MAX_WORK = 5e5
_BUG_DRAWS = 10
# The outcomes, the rows, and the verdict, which is worked out only if it is wanted.
_Draw = tuple[list[Outcome], list[dict[str, Any]], Callable[[], Verdict]]


@dataclass
class Exploration:
    """Two sides on one dtype, over several shapes."""

    op: Operator
    sides: Sequence[Side]
    cells: Sequence[Cell]
    false_alarm: float
    portable: bool
    seed: int
    study: Study = field(init=False)
    rows: list[dict[str, Any]] = field(default_factory=list)
    verdict: Verdict = field(init=False)
    worst: str = ""
    # Per recording, its rows for these cells.
    overlays: list[tuple[Recording, list[dict[str, Any]]]] = field(default_factory=list)
    # Either the fitted and the chosen (rtol, atol), or why there are none.
    proposed: tuple[float, float] | None = None
    chosen: tuple[float, float] | None = None
    problem: str = ""

    def __post_init__(self) -> None:
        if self.op.inferred:
            if (size := max(math.prod(cell.shape) for cell in self.cells)) > MAX_WORK:
                raise UlpscopeError(
                    f"The explorer takes up to {MAX_WORK:,.0f} elements per input, not {size:,}."
                )
        else:
            check_cells(self.op, self.cells, MAX_WORK)
        first = self._case(0)
        self.sides = [detect_framework(side, first) for side in self.sides]
        self.sides = [joining(side, first) if self.op.inferred else side for side in self.sides]
        known = None if self.op.inferred else self.op
        self.study = Study(known, self.sides, self.portable, self.seed, kinds=len(self.cells))

    def _case(self, index: int, stream: int = 0) -> Inputs:
        """Draws take turns among the shapes. Stream 0 is what `sweep` draws from the same seed."""
        draw, position = divmod(index, len(self.cells))
        cell = self.cells[position]
        if self.op.sample and draw == stream == 0:
            return Inputs.of(self.op.sample(cell, None))
        return Inputs.of(cell.inputs(self.op, cell.rng(self.seed, draw + stream * 2**40)))

    def run(self, draws: int, track: Track) -> None:
        total, highest = draws * len(self.cells), (False, False, -1.0)
        for index in track(range(total), total, self.cells[0].dtype):
            inputs, (draw, position) = self._case(index), divmod(index, len(self.cells))
            measure = self._on_functions if self.op.inferred else self._on_operator
            outcomes, rows, verdict = measure(inputs, (self.cells[position], self.seed, draw))
            self.rows += rows
            score = max(0 if math.isnan(row["score"]) else row["score"] for row in rows)
            # An integer result has a grade, but no score.
            faulty = any(row["grade"] == "faulty" for row in rows)
            if (rank := (faulty, self.op.inferred and verdict().culprit != "neither", score)) > highest:
                highest, worst = rank, verdict
                self.worst = f"draw {draw} of shape {shape_text(self.cells[position].shape)}"
            try:
                self.study.add(inputs, *self.study.values(outcomes), with_bugs=index < _BUG_DRAWS)
            except UlpscopeError as error:
                self.problem = self.problem or str(error)
        self.verdict = worst()
        try:
            self.proposed = self.chosen = None if self.problem else self.study.fit(self.false_alarm)
        except UlpscopeError as error:
            self.problem = str(error)

    def _on_functions(self, inputs: Inputs, origin: tuple[Cell, int, int]) -> _Draw:
        verdict, outcomes = Trial(FunctionSpec(), self.sides, inputs).verdict, self.study.outcomes(inputs)
        self.study.record_verdict(verdict)
        sides = dict(zip(side_names(self.sides), (verdict.actual, verdict.expected), strict=True))
        result = np.zeros(0) if outcomes[1].value is None else outcomes[1].value
        return outcomes, rows_of(self.op.name, inputs, result, sides, origin), lambda: verdict

    def _on_operator(self, inputs: Inputs, origin: tuple[Cell, int, int]) -> _Draw:
        trial = Trial(OperatorSpec(self.op), self.sides, inputs)
        self.study.record(trial.accuracies, truth_of(trial))
        return trial.outcomes, trial_rows(trial, side_names(self.sides), origin), lambda: trial.verdict

    def lay_over(self, recordings: Sequence[Recording], draws: int, track: Track) -> None:
        self.overlays = [(each, overlay(each, self.op, self.cells, draws, track)) for each in recordings]

    def all_rows(self) -> list[dict[str, Any]]:
        return [*self.rows, *(row for _, rows in self.overlays for row in rows)]

    def check(self, track: Track) -> None:
        """Do what `calibrate` does: fit on its number of draws, and check on fresh ones."""
        study = self.study.fork()
        more = range(len(study.seen), FIT_DRAWS)
        for index in track(more, len(more), "fitting"):
            study.draw(self._case(index), with_bugs=False)
        proposed = study.check(
            lambda stream, i: self._case(i, stream), [FRESH_DRAWS] * ROUNDS, self.false_alarm, track
        )
        self.study, self.chosen = study, proposed if self.chosen == self.proposed else self.chosen
        self.proposed = proposed

    def tolerance(self, proposed: bool = False) -> Tolerance:
        assert self.chosen and self.proposed
        limits = self.proposed if proposed else self.chosen
        return self.study.tolerance(*limits, self.false_alarm if limits == self.proposed else None)

    def summary(self) -> str:
        """The verdict on the worst draw, and how each side did on all of them, as HTML."""
        message = self.verdict._message()
        tallies = "; ".join(_tally(self.rows[i :: len(ROLES)]) for i in range(len(ROLES)))
        draws = count(len(self.rows) // len(ROLES), "draw")
        remarks = [*message.remarks, f"this is the most suspect of {draws} ({self.worst}); {tallies}"]
        if self.op.sample and self.op.axes:
            remarks.append(
                "draw 0 is your example, where the shape allows; the others have its mean and spread"
            )
        for recording, rows in self.overlays:
            width = len(recording.sides)
            held = "; ".join(_tally(rows[i::width]) for i in range(width)) if rows else ""
            shapes = dict.fromkeys(row["shape"] for row in rows)
            held += f" (shape {', '.join(shapes)} only)" * (0 < len(shapes) < len(self.cells))
            remarks.append(f"{recording.name}: {held or 'nothing was recorded for these settings'}")
        if any(rows for _, rows in self.overlays):
            remarks.append("the tolerance below is for the two chosen sides; calibrate() pools recordings")
        return Message(message.answer, message.rows, remarks, message.advice).html()


def _tally(rows: Sequence[dict[str, Any]]) -> str:
    states = Counter(row["grade"] if row["status"] == "ok" else row["status"] for row in rows)
    return f"{rows[0]['build']} is " + ", ".join(f"{state} on {n:,}" for state, n in states.most_common())
