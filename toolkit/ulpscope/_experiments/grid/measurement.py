"""One cell of a grid, in two steps: a first look at a few judged draws, and the check of its tolerance."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import Message, count
from ulpscope._experiments.sweep import check_cells, side_names, trial_rows
from ulpscope._experiments.tolerance.calibrate import FIT_DRAWS, ROUNDS
from ulpscope._experiments.tolerance.evidence import MIN_DRAWS, Study, Track
from ulpscope._experiments.tolerance.tolerance import Tolerance
from ulpscope._operators.distributions import LIKE_EXAMPLE, Cell
from ulpscope._sides.detect import bound_to
from ulpscope._sides.recording import Recording
from ulpscope._sides.side import Inputs
from ulpscope._verdict.decision import Culprit
from ulpscope._verdict.operator_spec import OperatorSpec
from ulpscope._verdict.terms import Cause
from ulpscope._verdict.trial import Trial
from ulpscope._verdict.verdict import Verdict

from .overlay import overlay
from .settings import Settings

# The explorer can pause or cancel only between draws, so one draw has to stay short.
MAX_WORK = 5e5
_BUG_DRAWS = 10
# In place of its number, for a draw that the check judged.
_LATER_DRAW = -1

Limits = tuple[float, float]
Rows = Sequence[dict[str, Any]]


class Suspicion(NamedTuple):
    """How much a draw speaks against a side. The greatest gives the cell its verdict."""

    is_faulty: bool = False
    is_unclear: bool = False
    score: float = -1.0
    # An integer result has no score, and is ranked by this.
    error: float = 0.0

    @classmethod
    def of(cls, trial: Trial) -> "Suspicion":
        grades = {each.grade for each in trial.accuracies}
        figures = [(each.score, each.max_ulp) for each in trial.accuracies]
        score, error = np.nan_to_num(figures).max(axis=0)
        return cls("faulty" in grades, "unclear" in grades, score, error)


@dataclass(frozen=True, eq=False)
class Measurement:
    """Without a verdict, nothing could be run. Without a proposal, `problem` says why."""

    settings: Settings
    cell: Cell
    problem: str = ""
    verdict: Verdict | None = None
    suspicion: Suspicion = field(default_factory=Suspicion)
    # Which draw the verdict is about.
    draw: str = ""
    # A sweep's rows for the judged draws, and the same from each recording.
    rows: Rows = ()
    overlays: Sequence[tuple[Recording, Rows]] = ()
    study: Study | None = None
    proposal: Tolerance | None = None

    @property
    def needs_check(self) -> bool:
        return self.proposal is not None and not self.proposal.fresh_draws

    def tolerance(self, limits: Limits | None) -> Tolerance | None:
        """The proposal, or what limits that were set by hand do on the same draws."""
        if limits is None or self.proposal is None or self.proposal.exact:
            return self.proposal
        found = self._by_hand._at(*limits)
        # Where OpTest's limit for a gradient is not fitted, it is rtol.
        return (
            found
            if found.max_relative_error is None
            else dataclasses.replace(found, max_relative_error=limits[0])
        )

    @functools.cached_property
    def _by_hand(self) -> Tolerance:
        """A report that claims no target. Moving its limits is quicker than making another."""
        assert self.study and self.proposal
        return _report(self.study, self.settings, (self.proposal.rtol, self.proposal.atol), None)

    def all_rows(self) -> Rows:
        return [*self.rows, *(row for _, rows in self.overlays for row in rows)]

    def message(self) -> Message:
        """The verdict on the worst draw, and how each side did on all that were judged."""
        assert self.verdict and self.study
        message, grades, example = self.verdict._message(), self.study.grades, self.settings.example
        tallies = "; ".join(
            _tally(side.label, [each[i] for each in grades]) for i, side in enumerate(self.study.sides)
        )
        judged = f"the first {count(self.settings.draws, 'draw')}"
        if later := len(grades) - self.settings.draws:
            judged += f" and the {later} worst of the others"
        remarks = [f"this is {self.draw}, the most suspect of {judged}; {tallies}"]
        if example and not callable(example.given):
            remarks.append("note: draw 0 is the example, where the shape allows")
        for recording, rows in self.overlays:
            builds = (rows[i :: len(recording.sides)] for i in range(len(recording.sides) if rows else 0))
            held = "; ".join(_tally(own[0]["build"], list(map(grade_of, own))) for own in builds)
            remarks.append(f"{recording.name}: {held or 'nothing was recorded for these settings'}")
        if any(rows for _, rows in self.overlays):
            remarks.append("note: the tolerance is for the two chosen sides; calibrate() pools recordings")
        return message._replace(remarks=[*message.remarks, *remarks])


def grade_of(row: dict[str, Any]) -> str:
    return str(row["grade"] if row["status"] == "ok" else row["status"])


def _tally(side: str, grades: Sequence[str]) -> str:
    return f"{side} is " + ", ".join(f"{grade} on {n:,}" for grade, n in Counter(grades).most_common())


def _report(study: Study, settings: Settings, limits: Limits, false_alarm: float | None) -> Tolerance:
    found = study.tolerance(*limits, false_alarm)
    if len(found.shapes) > 1:
        note = "the draws differ in shape, so the rate holds for their mix and not for each"
        found = dataclasses.replace(found, notes=(*found.notes, note))
    # Beside an input of a coarser format, that one would name the tolerance of every column alike.
    asked = study.cells[0].dtype
    dtype = asked if any(x.dtype.name == asked for x in study.samples[0].inputs.arrays) else found.dtype
    return dataclasses.replace(found, dtype=dtype, params={**found.params, **settings.params})


def _case(study: Study, cell: Cell, stream: int, draw: int) -> Inputs:
    """Stream 0 is what `sweep` draws from the same seed."""
    return study.spec.draw(cell, cell.rng(study.seed, draw + stream * 2**40), draw == stream == 0)


def _new_study(settings: Settings, cell: Cell) -> Study:
    spec, sides = settings.spec, settings.resolved_sides()
    if isinstance(spec, OperatorSpec) and not spec.example:
        check_cells(spec.op, [cell], MAX_WORK)
    elif cell.size > MAX_WORK:
        raise UlpscopeError(f"A grid takes up to {MAX_WORK:,.0f} elements per input, not {cell.size:,}.")
    if spec.example:
        # The sides are only tried on what was asked for. A C kernel could crash on the example's dtype.
        first = spec.forward_inputs(cell, cell.rng(0, 0), as_given=True)
        spec, sides = spec.cast(sides, cell.dtype)
        spec, sides = spec.prepared([bound_to(side, first) for side in sides], first)
    else:
        spec, sides = spec.ready(sides, cell)
    # The first look judges at least this many, so the check adds only its worst draws.
    return Study(spec, sides, settings.portable, settings.seed, most_judged=MIN_DRAWS, cells=[cell])


def _check_likeness(study: Study, cell: Cell, track: Track) -> None:
    """Raise if the sides are sound on the example and on no draw of its shape, so that the draws are unfair.

    Draws keep the example's values, but not the relations between them, on which a side may rely.
    """
    example = study.spec.example
    if not example or callable(example.given) or cell.distribution != LIKE_EXAMPLE:
        return
    (own,) = study.spec.cells(None, cell.dtype)

    def is_sound(draw: int) -> bool:
        try:
            decisions = Trial(study.spec, study.sides, _case(study, own, 0, draw)).decisions
        except UlpscopeError:
            return False
        return all(each.culprit is Culprit.NEITHER for each in decisions.values())

    if own.size > MAX_WORK or not is_sound(0):
        return
    if not any(map(is_sound, track(range(1, MIN_DRAWS + 1), MIN_DRAWS, "judging"))):
        raise UlpscopeError(
            f"The sides are sound on the example, but on none of {MIN_DRAWS} draws like it. One may rely on "
            "what draws do not keep, such as symmetry, rows that sum to 1 or a table of positions. Make the "
            "inputs in a function draw(rng, shape)."
        )


def first_look(settings: Settings, cell: Cell, track: Track) -> Measurement:
    """Judge every one of the first draws, and fit a tolerance that is not yet checked."""
    rows, problem, highest = [], "", Suspicion()
    try:
        study = _new_study(settings, cell)
        for index in track(range(settings.draws), settings.draws, "judging"):
            trial = Trial(study.spec, study.sides, _case(study, cell, 0, index).copy())
            rows += trial_rows(trial, side_names(study.sides), (cell, settings.seed, index))
            study.judge(trial)
            if (suspicion := Suspicion.of(trial)) > highest:
                highest, worst, draw = suspicion, trial, f"draw {index}"
            try:
                study.measure(trial, with_bugs=index < _BUG_DRAWS)
            except UlpscopeError as error:
                problem = problem or str(error)
        if worst.verdict.culprit != Culprit.NEITHER and worst.verdict.cause != Cause.UNDECIDED:
            _check_likeness(study, cell, track)
        overlays = [(r, overlay(r, study.spec, cell, settings.draws, track)) for r in settings.recordings]
        found = Measurement(settings, cell, problem, worst.verdict, highest, draw, rows, overlays, study)
    except UlpscopeError as error:
        return Measurement(settings, cell, str(error))
    if problem:
        return found
    try:
        proposal = _report(study, settings, study.fit(settings.false_alarm), settings.false_alarm)
    except UlpscopeError as error:
        return dataclasses.replace(found, problem=str(error))
    return dataclasses.replace(found, proposal=proposal)


def checked(first: Measurement, track: Track) -> Measurement:
    """Do what `calibrate` does: fit on more draws, try the fit on fresh ones, and judge the worst of all."""
    assert first.study
    settings, cell, study = first.settings, first.cell, first.study.fork()
    more = range(len(study.seen), min(FIT_DRAWS, settings.fresh_draws))
    try:
        for index in track(more, len(more), "fitting"):
            study.draw(_case(study, cell, 0, index), with_bugs=False)
        rounds = [settings.fresh_draws] * ROUNDS
        limits = study.check(
            lambda stream, i: _case(study, cell, stream, i), rounds, settings.false_alarm, track
        )
        proposal = _report(study, settings, limits, settings.false_alarm)
        found = dataclasses.replace(first, proposal=proposal)
    except UlpscopeError as error:
        study.judge_suspects(track)
        found = dataclasses.replace(first, proposal=None, problem=str(error))
    worst = max(study.worst, key=Suspicion.of, default=None)
    if worst and (suspicion := Suspicion.of(worst)) > first.suspicion:
        found = dataclasses.replace(found, verdict=worst.verdict, suspicion=suspicion, draw="a later draw")
    names, origin = side_names(study.sides), (cell, settings.seed, _LATER_DRAW)
    rows = [*first.rows, *(row for trial in study.worst for row in trial_rows(trial, names, origin))]
    return dataclasses.replace(found, study=study, rows=rows)
