"""The grid as a result: each cell's state, its tolerance, and whether that may be handed out."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ulpscope._common.files import write_text
from ulpscope._common.result import Message, Result, count, plain
from ulpscope._experiments.export.snippets import default_format, export_grid
from ulpscope._experiments.tolerance.tolerance import Tolerance
from ulpscope._operators.distributions import Cell, shape_text
from ulpscope._verdict.terms import Cause

from .measurement import Limits, Measurement

if TYPE_CHECKING:
    import pandas as pd

# A cell's states, in the order in which they deserve a look.
STATES = ("at fault", "undecided", "sound", "no result", "not measured")
AT_FAULT, UNDECIDED, SOUND, NO_RESULT, UNMEASURED = STATES
# The standings of a tolerance. Only the first five are exported.
RECOMMENDED, STOP_GAP, BY_HAND, BLUNT = "recommended", "stop-gap", "set by hand", "hides mistakes"
UNCONFIRMED, UNCHECKED, REFUSED = "unconfirmed", "unchecked", "no tolerance"


def name_of(cell: Cell) -> str:
    return f"{cell.dtype} {shape_text(cell.shape)}"


@dataclass(frozen=True)
class GridEntry:
    """One cell. `reason` says why its tolerance is not recommended, or why it has none."""

    cell: Cell
    state: str = UNMEASURED
    verdict: str = ""
    tolerance: Tolerance | None = None
    standing: str = REFUSED
    reason: str = "it is not measured"

    @classmethod
    def of(cls, found: Measurement, by_hand: Limits | None = None) -> "GridEntry":
        if found.verdict is None:
            return cls(found.cell, NO_RESULT, found.problem, reason=found.problem)
        state = {"neither": SOUND, "undecided": UNDECIDED}.get(found.verdict.culprit, AT_FAULT)
        if state == UNDECIDED and {found.verdict.actual.status, found.verdict.expected.status} != {"ok"}:
            state = NO_RESULT
        entry = cls(found.cell, state, found.verdict._message().answer, reason=found.problem)
        if (t := found.tolerance(by_hand)) is None:
            return entry
        if by_hand and not t.exact:
            standing, reason = BY_HAND, t.objection
        elif found.needs_check:
            standing, reason = UNCHECKED, "it is not checked on fresh draws"
        elif reason := dataclasses.replace(t, stopgap=False, precision=None, _mistakes=frozenset()).objection:
            standing = REFUSED
        elif state != SOUND and found.verdict.cause == Cause.DIFFERENT_FORMULA:
            standing, reason = REFUSED, "the formulas differ, which no tolerance should cover"
        else:
            doubted = BLUNT if t._unseparated() else UNCONFIRMED
            standing, reason = STOP_GAP if t.stopgap else doubted if t.objection else RECOMMENDED, t.objection
        return dataclasses.replace(entry, tolerance=t, standing=standing, reason=reason)

    @property
    def exported(self) -> Tolerance | None:
        return self.tolerance if self.standing not in (UNCHECKED, REFUSED) else None

    @property
    def limits(self) -> str:
        """The exported tolerance in a few words, or nothing."""
        return self.exported._answer() if self.exported else ""

    @property
    def short_limits(self) -> str:
        """The same where the shape is known."""
        if self.exported and self.exported.safe_range:
            return f"equality, |input| <= {min(self.exported.safe_range.values()):,}"
        return self.limits


@dataclass(frozen=True, repr=False, eq=False)
class ToleranceGrid(Result):
    """The result of `calibrate_grid`. Cells are named like "float32 4x64"."""

    _entries: Sequence[GridEntry]
    # The (rtol, atol) that the test has now.
    _current: Limits | None = None

    @property
    def tolerances(self) -> Mapping[str, Tolerance]:
        """Those that `export` holds."""
        return {name_of(each.cell): each.exported for each in self._entries if each.exported}

    @property
    def left_out(self) -> Mapping[str, str]:
        """Why each other cell has none."""
        return {name_of(each.cell): each.reason for each in self._entries if not each.exported}

    @functools.cached_property
    def frame(self) -> "pd.DataFrame":
        """One row per cell."""
        import pandas as pd

        return pd.DataFrame(list(map(self._row, self._entries)))

    def _row(self, entry: GridEntry) -> dict[str, Any]:
        row: dict[str, Any] = {"shape": shape_text(entry.cell.shape), "dtype": entry.cell.dtype}
        row |= {"state": entry.state, "verdict": entry.verdict, "standing": entry.standing}
        for name in ("rtol", "atol", "fresh_draws", "fresh_failures"):
            row[name] = getattr(entry.exported, name, math.nan)
        ranges = entry.exported.safe_range.values() if entry.exported else ()
        row["safe_range"] = min(ranges, default=None)
        if self._current:
            seen = entry.tolerance and entry.tolerance._evidence
            row["current_fails"] = seen.failures(*self._current) / seen.count if seen else math.nan
        return row | {"reason": entry.reason}

    def export(self, format: str | None = None, path: Any = None, *, overwrite: bool = False) -> str:
        """The whole grid as text to paste, which names the cells that are left out.

        `format` is one of `Tolerance.export`'s, by default that of the sides' framework.
        """
        tolerances = list(self.tolerances.values())
        usual = default_format(tolerances[0]) if tolerances else "numpy"
        text = export_grid(tolerances, self.left_out, format or usual)
        return write_text(path, text, overwrite)

    def to_dict(self) -> dict[str, Any]:
        return {"frame": plain(list(map(self._row, self._entries))), "tolerances": plain(self.tolerances)}

    def _summary(self) -> str:
        states = [each.state for each in self._entries]
        counts = ", ".join(f"{states.count(state)} {state}" for state in STATES if state in states)
        return f"{count(len(states), 'cell')}: {counts}"

    def _message(self) -> Message:
        rows = [
            (each.cell.dtype, shape_text(each.cell.shape), each.state, each.standing, each.short_limits)
            for each in self._entries
        ]
        remarks = [
            f"{name_of(e.cell)}: {e.verdict}" for e in self._entries if e.state in (AT_FAULT, UNDECIDED)
        ]
        remarks += [f"{name} is left out: {reason}" for name, reason in self.left_out.items()]
        names = ("dtype", "shape", "state", "standing", "tolerance")
        return Message(self._summary(), [names, *rows], remarks, header=True)
