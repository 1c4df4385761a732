"""A measured tolerance, with the evidence for it."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, is_integer, widen
from ulpscope._common.result import Message, Result, count, figure, percent
from ulpscope._sides.machine import platform_name
from ulpscope._sides.side import Side
from ulpscope._verdict.trial import Trial

from .fit import GapTable, misses, rate_bound, round_up
from .planted_bugs import CAUGHT, ZEROS

# One atol is set by the largest output, so outputs whose sizes differ by this factor get a note.
_UNLIKE_SIZES = 4
# The false-alarm rate that limits set by hand are held to.
_USUAL_RATE = 1e-3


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
    _evidence: GapTable
    # For the runnable test: both sides, and a few draws.
    _sides: tuple[Side, Side]
    _samples: Sequence[Trial]
    _gradients: tuple[str, ...]
    _result_dtypes: frozenset[np.dtype]
    _has_nan: bool
    # For a gradient, the limit as Paddle's OpTest defines it.
    max_relative_error: float | None = None
    # With recordings, each platform's own tolerance. This one then covers them all.
    platforms: Mapping[str, "Tolerance"] = field(default_factory=dict)
    # The operator's parameters, or a function's keyword inputs that are not arrays.
    params: Mapping[str, Any] = field(default_factory=dict)
    # How the inputs were drawn. Both are empty for a draw function.
    distributions: tuple[str, ...] = ()
    scales: tuple[float, ...] = ()
    _planted: Mapping[str, GapTable] = field(default_factory=dict)
    _fresh: GapTable = field(default_factory=lambda: GapTable([]))
    _relative_check: str = ""
    # The sides compute different formulas, and nothing says which is meant.
    _unaligned: bool = False
    # The builds that were pooled, each at this limit.
    _runs: tuple["Tolerance", ...] = ()

    def export(self, format: str, path: Any = None, *, also: Any = (), overwrite: bool = False) -> str:
        """The tolerance as text to paste, also written to `path` if one is given.

        `format` is numpy, torch, opinfo, paddle, paddle-dicts, pytest, json, csv or markdown.
        `also` adds tolerances for other dtypes to the formats that hold several.
        """
        from ulpscope._experiments.export.snippets import export

        return export(self, format, path, also, overwrite)

    def _at(self, rtol: float, atol: float) -> "Tolerance":
        """What the same draws and planted bugs do under other limits."""
        bugs = {name: table.failures(rtol, atol) / table.count for name, table in self._planted.items()}
        (caught, hidden), failures = split_bugs(bugs), self._fresh.failures(rtol, atol)
        return dataclasses.replace(
            self, rtol=rtol, atol=atol, bugs=bugs, caught=caught, hidden=hidden, fresh_failures=failures
        )

    def _objection(self) -> str:
        """Why these limits may not be recommended, as a clause. It is empty if they may."""
        if ZEROS in self.hidden and (self.rtol or self.atol):
            return "it would also pass all zeros"
        if self.stopgap:
            return f"it is only a stop-gap, since {self._blame()}"
        if not self.fresh_draws:
            return "it is not checked on fresh draws"
        if misses(self.fresh_failures, self.fresh_draws, target := self.false_alarm or _USUAL_RATE):
            failed = f"{self.fresh_failures:,} of {count(self.fresh_draws, 'fresh draw')}"
            return f"it fails {failed}, which misses the target of {percent(target)}"
        return ""

    def _limits(self) -> str:
        return f"rtol={self.rtol!r}, atol={self.atol!r}"

    def _subject(self) -> str:
        shapes = ", ".join(self.shapes[:6]) + (", ..." if len(self.shapes) > 6 else "")
        pairs = dict.fromkeys(f"{run.actual} against {run.expected}" for run in self._runs or [self])
        what = self.op or ("gradients in" if self._gradients else "")
        return f"{' and '.join(pairs)}, " + f"{what} {self.dtype} {shapes}".lstrip()

    def _where(self) -> str:
        return " and ".join(dict.fromkeys(platform_name(run.machine) for run in self._runs or [self]))

    def _origin(self) -> str:
        if self.false_alarm is None:
            failed = self._evidence.failures(self.rtol, self.atol)
            return f"set by hand, and fails {failed:,} of {count(self.draws, 'explored draw')}"
        scope = "other sound evaluation orders included" if self.portable else "these builds only"
        return f"fitted on {count(self.draws, 'draw')} for {percent(self.false_alarm)} false alarms, {scope}"

    def _check(self) -> str:
        text = check_text(self.fresh_failures, self.fresh_draws)
        return f"{text} on the least tested build" if self._runs else text

    def _blame(self) -> str:
        """Who is at fault, as a clause."""
        faults = [
            f"{getattr(run, role)} loses more than rounding explains on {n} of {run.judged} judged draws"
            for run in self._runs or [self]
            for role, n in run.faults.items()
            if n
        ]
        if faults:
            return " and ".join(faults)
        if self._unaligned:
            return "the sides compute different formulas"
        if self.culprit == "neither":
            return f"neither side is at fault on {count(self.judged, 'judged draw')}"
        return "it is undecided whether a side is at fault"

    def _fix(self) -> str:
        if self._unaligned and self.culprit == "undecided":
            return "The real fix is to align the formulas; diagnose() shows how they differ."
        if self.culprit == "expected":
            return "The real fix is to test against exact values."
        faulty = " and ".join(run.actual for run in self._runs or [self] if run.faults["actual"])
        return f"The real fix is to repair {'both sides' if self.culprit == 'both' else faulty}."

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
        for name, own in self.platforms.items():
            rows.append((name, f"{own._limits()}{', a stop-gap' if own.stopgap else ''}; {own._check()}"))
        answer = f"{self._limits()} is only a stop-gap" if self.stopgap else self._limits()
        advice = self._fix() if self.stopgap else ""
        return Message(answer, rows, [f"note: {note}" for note in self.notes], advice)


def notes_on_outputs(
    outputs: Mapping[str, Array], gradients: Sequence[str], rtol: float, atol: float
) -> list[str]:
    """What one tolerance over several outputs or gradients leaves unchecked."""
    if len(outputs) < 2:
        return []
    noun = "gradient" if gradients else "output"
    notes = [f"one tolerance covers {count(len(outputs), noun)}"]
    floats = {path: widen(x) for path, x in outputs.items() if not is_integer(x.dtype)}
    if 0 < len(floats) < len(outputs):
        notes.append("the integer outputs are left out; test those for equality")
    sizes = {path: np.abs(x[np.isfinite(x)]) for path, x in floats.items()}
    means = sorted((float(x.mean()), path) for path, x in sizes.items() if x.any())
    if means and means[-1][0] > _UNLIKE_SIZES * means[0][0]:
        scales = " and ".join(f"{path} about {figure(mean)}" for mean, path in (means[0], means[-1]))
        how = f"by name, as in grad={gradients[0]!r}" if gradients else "on its own"
        notes.append(
            f"the {noun}s differ in scale, with {scales}, so it may be loose for the smaller ones; "
            f"calibrate each {how}"
        )
    if blind := [path for _, path in means if (sizes[path] <= atol + rtol * sizes[path]).all()]:
        notes.append(f"it would pass all zeros in {', '.join(blind)}")
    return notes


def check_text(failures: int, draws: int) -> str:
    if not draws:
        return "not checked on fresh draws"
    bound = percent(round_up(rate_bound(failures, draws)))
    return f"{failures:,} of {count(draws, 'fresh draw')} failed (rate under {bound} at 95% confidence)"


def split_bugs(bugs: Mapping[str, float]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the caught bugs, and of the hidden ones."""
    caught = tuple(name for name, share in bugs.items() if share >= CAUGHT)
    return caught, tuple(name for name in bugs if name not in caught)
