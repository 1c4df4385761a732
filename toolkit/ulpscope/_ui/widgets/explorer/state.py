"""All that the explorer shows, as one immutable value, and the next value after each event."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ulpscope._common.errors import UlpscopeError, non_negative
from ulpscope._common.files import as_path, write_text
from ulpscope._experiments.export.snippets import default_format
from ulpscope._experiments.grid.measurement import Limits, Measurement
from ulpscope._experiments.grid.settings import Settings
from ulpscope._experiments.grid.table import (
    STATES,
    GridEntry,
    ToleranceGrid,
    name_of,
)
from ulpscope._operators.distributions import Cell

from .controls import Form, form_of, literal
from .saved import SavedSweep
from .turns import Background

LIMITS = ("rtol", "atol")
_FILES = {
    "pytest": "test_tolerance.py",
    "json": "tolerance.json",
    "csv": "tolerance.csv",
    "markdown": "tolerance.md",
}


class WrongEntry(NamedTuple):
    """An entry that was refused. It stays in its control, and nothing is exported meanwhile."""

    value: Any
    reason: str


class Remark(NamedTuple):
    text: str = ""
    is_error: bool = False


@dataclass(frozen=True, eq=False)
class State:
    settings: Settings
    # What the explorer was opened with.
    origin: Settings
    form: Form
    # The (rtol, atol) that the test has now.
    current: Limits | None = None
    # A sweep that is shown until something is measured.
    saved: SavedSweep | None = None
    # By control. While there is one, no result is shown.
    mistakes: Mapping[str, WrongEntry] = field(default_factory=dict)
    # Only ever of `settings`.
    measured: Mapping[Cell, Measurement] = field(default_factory=dict)
    # The only job whose results count, and why the last one ended early.
    job: Background | None = None
    ending: Remark = field(default_factory=Remark)
    # The limits set by hand, and the cell that was clicked. Both go by the cell's name.
    by_hand: Mapping[str, Limits] = field(default_factory=dict)
    wrong_limits: Mapping[str, WrongEntry] = field(default_factory=dict)
    clicked: str = ""
    against: str = "norm"
    mapped: str = "worse side"
    # Empty for the defaults.
    format: str = ""
    file: str = ""
    overwrite: bool = False
    saving: Remark = field(default_factory=Remark)
    # The browser's last event. It treats the page as outdated until that shows its own.
    event: str = ""

    def but(self, **changes: Any) -> "State":
        return dataclasses.replace(self, **changes)

    @functools.cached_property
    def entries(self) -> list[GridEntry]:
        if self.saved:
            return [self.saved.entry(cell) for cell in self.settings.cells]
        measured = {} if self.mistakes else self.measured
        return [
            GridEntry.of(measured[cell], self.by_hand.get(name_of(cell)))
            if cell in measured
            else GridEntry(cell)
            for cell in self.settings.cells
        ]

    @property
    def grid(self) -> ToleranceGrid:
        return ToleranceGrid(self.entries, self.current)

    @property
    def selected(self) -> GridEntry:
        """The cell that was clicked, or else the gravest."""
        return min(self.entries, key=lambda e: (name_of(e.cell) != self.clicked, STATES.index(e.state)))

    @property
    def measurement(self) -> Measurement | None:
        return None if self.mistakes else self.measured.get(self.selected.cell)

    @property
    def has_work(self) -> bool:
        cells = () if self.saved or self.mistakes else self.settings.cells
        return any(cell not in self.measured or self.measured[cell].needs_check for cell in cells)

    @property
    def export_format(self) -> str:
        tolerance = next((each.tolerance for each in self.entries if each.tolerance), None)
        return self.format or (default_format(tolerance) if tolerance else "numpy")

    @property
    def export_file(self) -> str:
        return self.file or _FILES.get(self.export_format, "tolerance.py")

    @functools.cached_property
    def export(self) -> Remark:
        """The text to paste, or as an error why there is none."""
        if self.mistakes or self.wrong_limits:
            return Remark("Nothing to export: an entry is not valid.", True)
        if not self.grid.tolerances and (self.job or self.has_work or self.saved):
            return Remark("Nothing to export yet.", True)
        try:
            return Remark(self.grid.export(self.export_format))
        except UlpscopeError as error:
            return Remark(str(error), True)


def _with_entry(state: State, name: str, value: Any) -> State:
    """Earlier mistakes are tried again, since this entry may have made them right."""
    settings, form, mistakes = state.settings, state.form, {}
    earlier = {key: each.value for key, each in state.mistakes.items() if key != name}
    for key, entry in {name: value, **earlier}.items():
        if control := next((row[key] for row in form if key in row), None):
            try:
                changed = control.apply(entry)
                settings, form = changed, form_of(changed, state.origin)
            except UlpscopeError as error:
                mistakes[key] = WrongEntry(entry, f"{control.label}: {error}")
    kept = settings.cells if settings.measures_like(state.settings) else ()
    is_same_result = settings.op is state.settings.op and settings.grad == state.settings.grad
    return state.but(
        settings=settings,
        form=form,
        mistakes=mistakes,
        measured={cell: state.measured[cell] for cell in kept if cell in state.measured},
        by_hand=state.by_hand if is_same_result else {},
        wrong_limits={},
        saved=None,
        job=None,
        ending=Remark(),
    )


def _with_limit(state: State, cell: str, name: str, text: str) -> State:
    state = state.but(clicked=cell, wrong_limits={k: v for k, v in state.wrong_limits.items() if k != name})
    if name_of(state.selected.cell) != cell or (shown := state.selected.tolerance) is None:
        return state
    try:
        limits = {"rtol": shown.rtol, "atol": shown.atol, name: non_negative(name, literal(text))}
    except UlpscopeError as error:
        return state.but(wrong_limits={**state.wrong_limits, name: WrongEntry(text, str(error))})
    return state.but(by_hand={**state.by_hand, cell: (limits["rtol"], limits["atol"])})


def _saved(state: State) -> State:
    try:
        if state.export.is_error:
            raise UlpscopeError(state.export.text)
        path = as_path(state.export_file).absolute()
        if path.is_file() and not state.overwrite:
            raise UlpscopeError(f"{path} exists already and was left alone. Change File, or tick Overwrite.")
        write_text(path, state.export.text, state.overwrite)
    except UlpscopeError as error:
        return state.but(saving=Remark(str(error), True))
    return state.but(saving=Remark(f"Saved {path}"), overwrite=False)


def after(state: State, name: str, value: Any, cell: str) -> State:
    """The state after the user has used a control, while the page showed `cell`."""
    state = state.but(saving=Remark())
    match name:
        case "rtol" | "atol":
            return _with_limit(state, cell, name, value)
        case "use proposed":
            return state.but(by_hand={k: v for k, v in state.by_hand.items() if k != cell}, wrong_limits={})
        case "cell":
            return state.but(clicked=value, wrong_limits={})
        case "against" | "mapped" | "format" | "overwrite":
            return state.but(**{name: value})
        case "file":
            return state.but(file=value.strip())
        case "save":
            return _saved(state)
        case "cancel":
            return state.but(job=None, ending=Remark("Cancelled.")) if state.job else state
        case "run":
            # After Cancel it goes on. Otherwise it starts again, as a function may have changed.
            return state.but(
                measured=state.measured if state.has_work else {}, saved=None, job=None, ending=Remark()
            )
    return _with_entry(state, name, value)
