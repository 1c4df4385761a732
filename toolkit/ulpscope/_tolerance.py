"""A measured tolerance, with the evidence for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._backends import Inputs, Side
from ._bugs import CAUGHT
from ._fit import Evidence, round_up
from ._formats import Array
from ._result import Message, Result, count, percent


@dataclass(frozen=True, repr=False, eq=False)
class Tolerance(Result):
    """The result of `calibrate`: the limit |actual - expected| <= atol + rtol * |expected|."""

    rtol: float
    atol: float
    op: str | None
    actual: str
    expected: str
    dtype: str
    shapes: tuple[str, ...]
    portable: bool
    # The target; None for values that were set by hand.
    false_alarm: float | None
    draws: int
    fresh_draws: int
    fresh_failures: int
    false_alarm_rate: float
    false_alarm_bound: float
    # Per planted bug, the share of draws on which the test fails.
    bugs: Mapping[str, float]
    caught: tuple[str, ...]
    hidden: tuple[str, ...]
    culprit: str
    judged: int
    faults: Mapping[str, int]
    stopgap: bool
    notes: tuple[str, ...]
    seed: int
    machine: Mapping[str, str]
    versions: Mapping[str, str]
    _evidence: Evidence
    # For the runnable test: both sides, and a few (inputs, expected result) pairs.
    _sides: tuple[Side, Side]
    _samples: Sequence[tuple[Inputs, Array]]
    _result_dtypes: frozenset[np.dtype]
    _has_nan: bool

    def export(self, format: str, path: Any = None, *, also: Any = (), overwrite: bool = False) -> str:
        """The tolerance as text to paste, also written to `path` if one is given.

        `format` is numpy, torch, opinfo, paddle, paddle-dicts, pytest, json, csv or markdown.
        `also` adds tolerances for other dtypes to the formats that hold several.
        """
        from ._export import export

        return export(self, format, path, also, overwrite)

    def _subject(self) -> str:
        shapes = ", ".join(self.shapes[:6]) + (", ..." if len(self.shapes) > 6 else "")
        return (
            f"{self.actual} against {self.expected}, {self.op + ' ' if self.op else ''}{self.dtype} {shapes}"
        )

    def _where(self) -> str:
        return f"{self.machine['platform']} {self.machine['architecture']}"

    def _origin(self) -> str:
        if self.false_alarm is None:
            failed = self._evidence.failures(self.rtol, self.atol)
            return f"set by hand, and fails {failed:,} of {count(self.draws, 'explored draw')}"
        scope = "other sound evaluation orders included" if self.portable else "these builds only"
        return f"fitted on {count(self.draws, 'draw')} for {percent(self.false_alarm)} false alarms, {scope}"

    def _check(self) -> str:
        if not self.fresh_draws:
            return "not checked on fresh draws"
        return (
            f"{self.fresh_failures:,} of {count(self.fresh_draws, 'fresh draw')} failed "
            f"(rate under {percent(round_up(self.false_alarm_bound))} at 95% confidence)"
        )

    def _blame(self) -> str:
        """Who is at fault, as a clause."""
        faults = [
            f"{getattr(self, role)} loses more than rounding explains on {n} of {self.judged} judged draws"
            for role, n in self.faults.items()
            if n
        ]
        if faults:
            return " and ".join(faults)
        if self.culprit == "neither":
            return f"neither side is at fault on {count(self.judged, 'judged draw')}"
        return "it is undecided whether a side is at fault"

    def _fix(self) -> str:
        if self.culprit == "expected":
            return "The real fix is to test against exact values."
        return f"The real fix is to repair {'both sides' if self.culprit == 'both' else self.actual}."

    def _hides(self) -> list[str]:
        shares = ((name, self.bugs[name]) for name in self.hidden)
        return [f"{name} (caught on {percent(share)} of draws)" if share else name for name, share in shares]

    def _message(self) -> Message:
        rows = [
            ("for", f"{self._subject()}, on {self._where()}"),
            ("method", self._origin()),
            ("checked", self._check()),
            ("verdict", self._blame()),
            ("catches", "; ".join(self.caught) or "none of the planted bugs"),
            ("hides", "; ".join(self._hides()) or "none of the planted bugs"),
        ]
        answer = f"rtol={self.rtol!r}, atol={self.atol!r}" + (" is only a stop-gap" if self.stopgap else "")
        advice = self._fix() if self.stopgap else ""
        return Message(answer, rows, [f"note: {note}" for note in self.notes], advice)


def split_bugs(bugs: Mapping[str, float]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the caught bugs, and of the hidden ones."""
    caught = tuple(name for name, share in bugs.items() if share >= CAUGHT)
    return caught, tuple(name for name in bugs if name not in caught)
