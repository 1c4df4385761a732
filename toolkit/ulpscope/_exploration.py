"""What the explorer shows, computed without any widget."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ._backends import Inputs, Side
from ._calibrate import FIT_DRAWS, FRESH_DRAWS, ROUNDS
from ._cases import Cell, shape_text
from ._errors import UlpscopeError
from ._operators import Operator
from ._overlay import overlay
from ._recording import Recording
from ._result import Message, count
from ._study import Study, Track
from ._sweep import Trial, check_cells, side_names
from ._tolerance import Tolerance
from ._verdict import ROLES, Verdict, judge

# Cancel takes effect between draws, so one draw has to stay short.
MAX_WORK = 5e5
_BUG_DRAWS = 10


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
        check_cells(self.op, self.cells, MAX_WORK)
        self.study = Study(self.op, self.sides, self.portable, self.seed, kinds=len(self.cells))

    def _case(self, index: int, stream: int = 0) -> Inputs:
        """Draws take turns among the shapes. Stream 0 is what `sweep` draws from the same seed."""
        draw, position = divmod(index, len(self.cells))
        cell = self.cells[position]
        return Inputs.of(cell.inputs(self.op, cell.rng(self.seed, draw + stream * 2**40)))

    def run(self, draws: int, track: Track) -> None:
        total, names, highest = draws * len(self.cells), side_names(self.sides), -1.0
        for index in track(range(total), total, self.cells[0].dtype):
            trial = Trial.run(self.op, self.sides, self._case(index))
            draw, position = divmod(index, len(self.cells))
            self.rows += trial.rows(names, self.cells[position], self.seed, draw)
            self.study.record(trial.accuracies, trial.truth)
            score = max(0 if math.isnan(side.score) else side.score for side in trial.accuracies)
            if score > highest:
                highest, worst = score, trial
                self.worst = f"draw {draw} of shape {shape_text(self.cells[position].shape)}"
            try:
                self.study.add(trial.inputs, *self.study.values(trial.outcomes), with_bugs=index < _BUG_DRAWS)
            except UlpscopeError as error:
                self.problem = self.problem or str(error)
        self.verdict = judge(self.sides, worst.outcomes, worst.accuracies, worst.inputs, worst.truth)
        try:
            self.proposed = self.chosen = None if self.problem else self.study.fit(self.false_alarm)
        except UlpscopeError as error:
            self.problem = str(error)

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
