"""The pictures that a State calls for. Each has a key, so that the page never shows it with another."""

import base64
import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ulpscope._experiments.grid.measurement import Rows
from ulpscope._experiments.grid.table import BY_HAND, REFUSED, UNCHECKED, UNMEASURED, GridEntry
from ulpscope._experiments.sweep import as_frame
from ulpscope._ui.plots.png import Overview, TolerancePicture

from .state import State


class Wanted(NamedTuple):
    # All that the picture depends on.
    sources: Hashable
    draw: Callable[[], bytes]

    def as_url(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.draw()).decode()}"


@functools.cache
def _overview() -> Overview:
    return Overview()


@functools.cache
def _gaps() -> TolerancePicture:
    return TolerancePicture()


def _has_errors(rows: Rows) -> bool:
    return any(0 < row["scale_ulp"] < math.inf or row["nonfinite_mismatches"] for row in rows)


def errors(state: State) -> Wanted | None:
    """The cell's errors, their trend over all shapes of its dtype, and the map of its worst draw."""
    cell, against, mapped = state.selected.cell, state.against, state.mapped
    if saved := state.saved:
        if not saved.has_errors(cell):
            return None
        return Wanted(
            (saved, cell, against), lambda: _overview().draw(*saved.tables(cell, against), against, None)
        )
    found = state.measurement
    if not found or not _has_errors(found.all_rows()):
        return None
    peers = [each for each in state.entries if each.cell.dtype == cell.dtype]
    if state.job and any(each.state == UNMEASURED for each in peers):
        return None
    measured = [state.measured[each.cell] for each in peers if each.cell in state.measured]

    def draw() -> bytes:
        column = as_frame(row for each in measured for row in each.all_rows())
        return _overview().draw(as_frame(found.all_rows()), column, against, found.verdict, mapped)

    return Wanted((found, *measured, against, mapped), draw)


def gaps(state: State) -> Wanted | None:
    """The gaps between the sides, under each tolerance."""
    entry, found = state.selected, state.measurement
    if not found or not (proposal := found.proposal) or proposal.exact or not proposal._evidence.gaps.size:
        return None
    labels = {UNCHECKED: "the unchecked limit", REFUSED: "the refused limit"}
    label = labels.get(GridEntry.of(found).standing, "proposed")
    lines = {label: (proposal.rtol, proposal.atol)}
    if state.current:
        lines["current"] = state.current
    if entry.tolerance and entry.standing == BY_HAND:
        lines["yours"] = entry.tolerance.rtol, entry.tolerance.atol
    return Wanted((proposal, *lines.items()), lambda: _gaps().draw(proposal, lines))


PICTURES = {"gaps": gaps, "errors": errors}
