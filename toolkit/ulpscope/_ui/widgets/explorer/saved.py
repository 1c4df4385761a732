"""A saved sweep as the explorer shows it, before anything is measured here."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ulpscope._common.result import Message
from ulpscope._experiments.grid.table import AT_FAULT, NO_RESULT, SOUND, UNDECIDED, GridEntry
from ulpscope._experiments.sweep import Sweep
from ulpscope._operators.distributions import Cell, shape_text

if TYPE_CHECKING:
    import pandas as pd

_DRAWN = ["side", "build", "scale_ulp", "nonfinite_mismatches"]
_REASON = "a sweep stores only errors. Press Run to measure a tolerance here"


def _finding(rows: "pd.DataFrame") -> tuple[str, str]:
    if faulty := list(rows["side"][rows["grade"] == "faulty"].unique()):
        return AT_FAULT, f"faulty on some cases: {', '.join(faulty)}"
    if (rows["status"] != "ok").any():
        return NO_RESULT, "a side gave no result on some cases"
    if (rows["grade"] != "sound").any():
        return UNDECIDED, "no side is faulty, but some cases are unclear"
    return SOUND, "every side is sound on every case"


@dataclass(frozen=True, eq=False)
class SavedSweep:
    """A cell holds all cases of its shape and dtype, whatever their distribution and scale."""

    sweep: Sweep

    @functools.cached_property
    def messages(self) -> list[Message]:
        return list(self.sweep._messages())

    @functools.cached_property
    def _findings(self) -> dict[Any, tuple[str, str, bool]]:
        columns = self.sweep.frame[["shape", "dtype", "side", "status", "grade", "scale_ulp"]]
        groups = columns.groupby(["shape", "dtype"], observed=True)
        return {key: (*_finding(rows), (rows["scale_ulp"] > 0).any()) for key, rows in groups}

    def entry(self, cell: Cell) -> GridEntry:
        if found := self._findings.get((shape_text(cell.shape), cell.dtype)):
            return GridEntry(cell, found[0], f"recorded earlier, not run here; {found[1]}", reason=_REASON)
        return GridEntry(cell, reason=_REASON)

    def has_errors(self, cell: Cell) -> bool:
        found = self._findings.get((shape_text(cell.shape), cell.dtype))
        return bool(found and found[2])

    def tables(self, cell: Cell, against: str) -> tuple["pd.DataFrame", "pd.DataFrame"]:
        """The rows to draw for the cell, and for all shapes of its dtype."""
        frame = self.sweep.frame
        column = frame.loc[frame["dtype"] == cell.dtype, ["shape", *_DRAWN, against]]
        return column[column["shape"] == shape_text(cell.shape)], column
