"""What the explorer shows, computed without any widget."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import Message, count
from ulpscope._operators.distributions import Cell, shape_text
from ulpscope._sides.detect import bound_to
from ulpscope._sides.recording import Recording
from ulpscope._sides.side import Inputs, Side
from ulpscope._verdict.operator_spec import OperatorSpec
from ulpscope._verdict.terms import ROLES
from ulpscope._verdict.trial import Spec, Trial
from ulpscope._verdict.verdict import Verdict

from .overlay import overlay
from .sweep import check_cells, side_names, trial_rows
from .tolerance.calibrate import FIT_DRAWS, FRESH_DRAWS, ROUNDS
from .tolerance.evidence import Study, Track
from .tolerance.tolerance import Tolerance

# Cancel takes effect between draws, so one draw has to stay short.
MAX_WORK = 5e5
_BUG_DRAWS = 10


@dataclass
class Exploration:
    """Two sides on one dtype, over several shapes."""

    spec: Spec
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
        if isinstance(self.spec, OperatorSpec):
            check_cells(self.spec.op, self.cells, MAX_WORK)
        elif (size := max(cell.size for cell in self.cells)) > MAX_WORK:
            raise UlpscopeError(f"The explorer takes up to {MAX_WORK:,.0f} elements per input, not {size:,}.")
        if example := self.spec.example:
            self.sides = [bound_to(side, example.inputs) for side in self.sides]
        self.spec, self.sides = self.spec.ready(self.sides, self.cells[0])
        self.study = Study(self.spec, self.sides, self.portable, self.seed, kinds=len(self.cells))

    def _case(self, index: int, stream: int = 0) -> Inputs:
        """Draws take turns among the shapes. Stream 0 is what `sweep` draws from the same seed."""
        draw, position = divmod(index, len(self.cells))
        cell = self.cells[position]
        return self.spec.draw(cell, cell.rng(self.seed, draw + stream * 2**40), draw == stream == 0)

    def run(self, draws: int, track: Track) -> None:
        total, highest = draws * len(self.cells), (False, False, -1.0)
        for index in track(range(total), total, self.cells[0].dtype):
            draw, position = divmod(index, len(self.cells))
            trial = Trial(self.spec, self.sides, self._case(index))
            rows = trial_rows(trial, side_names(self.sides), (self.cells[position], self.seed, draw))
            self.rows += rows
            self.study.judge(trial)
            # An integer result has a grade, but no score.
            score = max(0 if math.isnan(row["score"]) else row["score"] for row in rows)
            grades = {row["grade"] for row in rows}
            if (rank := ("faulty" in grades, "unclear" in grades, score)) > highest:
                highest, worst = rank, trial
                self.worst = f"draw {draw} of shape {shape_text(self.cells[position].shape)}"
            try:
                self.study.measure(trial, with_bugs=index < _BUG_DRAWS)
            except UlpscopeError as error:
                self.problem = self.problem or str(error)
        self.verdict = worst.verdict
        try:
            self.proposed = self.chosen = None if self.problem else self.study.fit(self.false_alarm)
        except UlpscopeError as error:
            self.problem = str(error)

    def lay_over(self, recordings: Sequence[Recording], draws: int, track: Track) -> None:
        self.overlays = [(each, overlay(each, self.spec, self.cells, draws, track)) for each in recordings]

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
        tallies = "; ".join(_grade_counts(self.rows[i :: len(ROLES)]) for i in range(len(ROLES)))
        draws = count(len(self.rows) // len(ROLES), "draw")
        remarks = [*message.remarks, f"this is the most suspect of {draws} ({self.worst}); {tallies}"]
        if self.spec.example and not callable(self.spec.example.given):
            remarks.append("draw 0 is your example, where the shape allows; the others have values like it")
        for recording, rows in self.overlays:
            width = len(recording.sides)
            held = "; ".join(_grade_counts(rows[i::width]) for i in range(width)) if rows else ""
            shapes = dict.fromkeys(row["shape"] for row in rows)
            if 0 < len(shapes) < len(self.cells):
                held += f" (shape {', '.join(shapes)} only)"
            remarks.append(f"{recording.name}: {held or 'nothing was recorded for these settings'}")
        if any(rows for _, rows in self.overlays):
            remarks.append("the tolerance below is for the two chosen sides; calibrate() pools recordings")
        return Message(message.answer, message.rows, remarks, message.advice).html()


def _grade_counts(rows: Sequence[dict[str, Any]]) -> str:
    states = Counter(row["grade"] if row["status"] == "ok" else row["status"] for row in rows)
    return f"{rows[0]['build']} is " + ", ".join(f"{state} on {n:,}" for state, n in states.most_common())
