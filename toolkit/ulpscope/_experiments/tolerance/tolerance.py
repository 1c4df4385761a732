"""A measured tolerance, with the evidence for it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, is_integer, widen
from ulpscope._common.result import Message, Result, count, figure, percent
from ulpscope._experiments.quantised import PinnedRecipe
from ulpscope._operators.distributions import LIKE_EXAMPLE
from ulpscope._sides.machine import platform_name
from ulpscope._sides.side import Side
from ulpscope._verdict.trial import Trial

from .equality import Cut, whole
from .fit import Gaps, GapTable, misses, rate_bound, round_up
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
    # The results involve no rounding, so both limits are zero.
    exact: bool = False
    # For integer inputs, per shape, the largest |input| for which both sides are exact.
    safe_range: Mapping[str, int] = field(default_factory=dict)
    # The declared precision, and how actual quantises each operand, if a known recipe reproduces it.
    precision: str | None = None
    recipe: str = ""
    # Why it is not recommended. It is empty if it is.
    objection: str = field(init=False)
    _beyond: str = ""
    _cut: Cut | None = None
    # The range of the first draws' values, in words.
    _span: str = ""
    # For each of `_samples`, the gaps of the bugs planted there.
    _sample_bugs: Sequence[Mapping[str, Gaps]] = ()
    _planted: Mapping[str, GapTable] = field(default_factory=dict)
    _fresh: GapTable = field(default_factory=lambda: GapTable([]))
    # The sides compute different formulas, and nothing says which is meant.
    _unaligned: bool = False
    # The builds that were pooled, each at this limit.
    _runs: tuple["Tolerance", ...] = ()
    # That recipe, and the names of the bugs that were planted in it.
    _pinned: PinnedRecipe | None = None
    _mistakes: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        object.__setattr__(self, "objection", self._objection())

    def export(self, format: str, path: Any = None, *, also: Any = (), overwrite: bool = False) -> str:
        """The tolerance as text to paste, also written to `path` if one is given.

        `format` is numpy, torch, opinfo, paddle, paddle-dicts, pytest, json, csv or markdown.
        `also` adds tolerances for other dtypes, shapes or platforms.
        """
        from ulpscope._experiments.export.snippets import export

        return export(self, format, path, also, overwrite)

    def _at(self, rtol: float, atol: float) -> "Tolerance":
        """What the same draws and planted bugs do under other limits."""
        if (rtol, atol) == (self.rtol, self.atol):
            return self
        if runs := tuple(run._at(rtol, atol) for run in self._runs):
            return dataclasses.replace(self, rtol=rtol, atol=atol, _runs=runs, **weakest_of(runs))
        bugs = {name: table.failures(rtol, atol) / table.count for name, table in self._planted.items()}
        (caught, hidden), failures = split_bugs(bugs), self._fresh.failures(rtol, atol)
        return dataclasses.replace(
            self,
            rtol=rtol,
            atol=atol,
            bugs=bugs,
            caught=caught,
            hidden=hidden,
            fresh_failures=failures,
            false_alarm_rate=failures / self.fresh_draws if self.fresh_draws else math.nan,
            false_alarm_bound=rate_bound(failures, self.fresh_draws),
        )

    def _on_samples(self, indices: Sequence[int]) -> tuple["Tolerance", int]:
        """As a test of those samples alone, where one failure catches a bug; and how many fail anyway."""

        def failures(draws: Sequence[Gaps]) -> int:
            return GapTable(draws).failures(self.rtol, self.atol)

        planted = [self._sample_bugs[index] for index in indices]
        names = dict.fromkeys(name for own in (self.bugs, *planted) for name in own)
        bugs = {name: float(failures([own[name] for own in planted if name in own]) > 0) for name in names}
        caught, hidden = split_bugs(bugs)
        results = ([each.value for each in self._samples[index].outcomes] for index in indices)
        gaps = [
            Gaps.between(whole(a, self._cut), whole(e, self._cut))
            for a, e in results
            if a is not None and e is not None
        ]
        return dataclasses.replace(self, bugs=bugs, caught=caught, hidden=hidden), failures(gaps)

    def _zeros(self) -> str:
        """Where a result of all zeros would pass, as a clause."""
        if ZEROS in self.hidden:
            share = f" on {percent(1 - self.bugs[ZEROS])} of draws" if self.bugs[ZEROS] else ""
            return f"it would also pass all zeros{share}"
        sizes = _sizes(self._samples[0].outcomes[1].outputs)
        blind = [path for path, x in sizes.items() if (x <= self.atol + self.rtol * x).all()]
        return f"it would also pass all zeros in {', '.join(blind)}" if blind and len(sizes) > 1 else ""

    def _unseparated(self) -> str:
        """The quantiser's mistakes that pass, as a clause."""
        names = ", ".join(name for name in self.hidden if name in self._mistakes)
        return names and f"limits that leave room for what {self.precision} costs can also pass {names}"

    def _unconfirmed(self) -> str:
        """Limits that are fitted on a quantised side also cover a fault that no verdict has ruled out."""
        is_open = self.precision and self.judged and self.culprit == "undecided"
        return f"it is undecided whether {self.precision} explains the gap" if is_open else ""

    def _objection(self) -> str:
        """Why these limits may not be recommended, as a clause. It is empty if they may."""
        if zeros := self._zeros():
            return zeros
        for run in self._runs or [self]:
            if run.exact and not run.safe_range and (failed := run._failed() + run.fresh_failures):
                return f"the sides differ on {failed:,} of {count(run.draws + run.fresh_draws, 'draw')}"
        if self.stopgap:
            return f"it is only a stop-gap, since {self._blame()}"
        if self.safe_range:
            return ""  # probes checked it, and the draws may lie beyond it
        if not self.fresh_draws:
            return "it is not checked on fresh draws"
        if misses(self.fresh_failures, self.fresh_draws, target := self.false_alarm or _USUAL_RATE):
            failed_fresh = f"{self.fresh_failures:,} of {count(self.fresh_draws, 'fresh draw')}"
            return f"it fails {failed_fresh}, which misses the target of {percent(target)}"
        return self._unseparated() or self._unconfirmed()

    def _failed(self) -> int:
        return self._evidence.failures(self.rtol, self.atol)

    def _limits(self) -> str:
        return f"rtol={self.rtol!r}, atol={self.atol!r}"

    def _answer(self) -> str:
        """The test, in a few words."""
        if not self.exact:
            return self._limits()
        return f"test for equality, with {self._range()}" if self.safe_range else "test for equality"

    def _range(self) -> str:
        limits = (f"{limit:,} for shape {shape}" for shape, limit in self.safe_range.items())
        return f"|input| <= {', '.join(limits)}"

    def _subject(self) -> str:
        """The sides, and what they compute."""
        pairs = dict.fromkeys(f"{run.actual} against {run.expected}" for run in self._runs or [self])
        params = ", ".join(f"{name}={value!r:.60}" for name, value in self.params.items())
        what = f"{self.op}({params})" if self.op and params else self.op or params
        parts = [" and ".join(pairs), "gradients" if self._gradients and not self.op else "", what]
        parts.append(f"precision {self.precision}" if self.precision else "")
        return ", ".join(filter(None, parts))

    def _cell(self) -> str:
        return f"{self.dtype} {', '.join(self.shapes[:6])}{', ...' if len(self.shapes) > 6 else ''}"

    def _drawn(self) -> str:
        """Where the inputs came from."""
        if self.distributions:
            names = ["like the example" if name == LIKE_EXAMPLE else name for name in self.distributions]
            return f"{' or '.join(names)} at scale {' or '.join(f'{scale:.12g}' for scale in self.scales)}"
        source = "from a draw function" if all(side.reruns for side in self._sides) else "as recorded"
        return f"{source}, {self._span}" if self._span else source

    def _where(self) -> str:
        return " and ".join(dict.fromkeys(platform_name(run.machine) for run in self._runs or [self]))

    def _origin(self) -> str:
        if self.exact:
            cut = f"; the fraction is {self._cut.rule}" if self._cut else ""
            return f"these results involve no rounding, so the test is for equality{cut}"
        if self.false_alarm is None:
            return f"set by hand, and fails {self._failed():,} of {count(self.draws, 'explored draw')}"
        scope = "other sound evaluation orders included" if self.portable else "these builds only"
        # A fit only aims at a rate, so none is named before fresh draws have checked it.
        target = f" for {percent(self.false_alarm)} false alarms" if self.fresh_draws else ""
        return f"fitted on {count(self.draws, 'draw')}{target}, {scope}"

    def _check(self) -> str:
        if self.safe_range:
            beyond = f"; beyond it, {self._beyond}" if self._beyond else ""
            return f"the safe range is probed, not proven{beyond}"
        if not self.fresh_draws:
            return "not checked on fresh draws"
        bound = percent(round_up(self.false_alarm_bound))
        failed = f"{self.fresh_failures:,} of {count(self.fresh_draws, 'fresh draw')} failed"
        scope = " on the least tested build" if self._runs else ""
        if self.false_alarm_bound > 0.99:
            return failed + scope
        return f"{failed} (rate under {bound} at 95% confidence){scope}"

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

    def _next_step(self) -> str:
        if self.stopgap:
            return self._fix()
        return self._unseparated() and 'Test against the quantised reference instead: export("pytest").'

    def _hides(self) -> list[str]:
        shares = ((name, self.bugs[name]) for name in self.hidden)
        return [f"{name} (caught on {percent(share)} of draws)" if share else name for name, share in shares]

    def _message(self) -> Message:
        rows = [
            ("for", f"{self._subject()}, on {self._where()}"),
            ("inputs", f"{self._cell()}, {self._drawn()}"),
            ("method", self._origin()),
            ("checked", self._check()),
            ("verdict", self._blame()),
        ]
        if self.recipe:
            rows.append(("recipe", self.recipe))
        if self.bugs:
            rows.append(("catches", "; ".join(self.caught) or "none of the planted bugs"))
            rows.append(("hides", "; ".join(self._hides()) or "none of the planted bugs"))
        for name, own in self.platforms.items():
            rows.append((name, f"{own._limits()}{', a stop-gap' if own.stopgap else ''}; {own._check()}"))
        answer, advice = self._answer(), self._next_step()
        if zeros := self._zeros():
            answer = f"not recommended, as {zeros}: {answer}{' is only a stop-gap' if self.stopgap else ''}"
            tighter = ", or pass portable=False" if self.portable else ""
            advice = advice or f"Draw inputs whose results stand out from their rounding errors{tighter}."
        elif self.stopgap and not self.exact:
            answer += " is only a stop-gap"
        elif self.objection:
            answer = f"{'a ' if self.exact else ''}{answer} is not recommended: {self.objection}"
        return Message(answer, rows, [f"note: {note}" for note in self.notes], advice)


def _sizes(outputs: Mapping[str, Array]) -> dict[str, Array]:
    """The finite |values| of each float output that is not all zeros."""
    floats = {path: widen(x) for path, x in outputs.items() if not is_integer(x.dtype)}
    sizes = {path: np.abs(x[np.isfinite(x)]) for path, x in floats.items()}
    return {path: x for path, x in sizes.items() if x.any()}


def notes_on_outputs(outputs: Mapping[str, Array], gradients: Sequence[str]) -> list[str]:
    """What one tolerance over several outputs or gradients leaves unchecked."""
    if len(outputs) < 2:
        return []
    noun = "gradient" if gradients else "output"
    notes = [f"one tolerance covers {count(len(outputs), noun)}"]
    if len({is_integer(x.dtype) for x in outputs.values()}) > 1:
        notes.append("the integer outputs are left out; test those for equality")
    means = sorted((float(x.mean()), path) for path, x in _sizes(outputs).items())
    if means and means[-1][0] > _UNLIKE_SIZES * means[0][0]:
        scales = " and ".join(f"{path} about {figure(mean)}" for mean, path in (means[0], means[-1]))
        how = f"by name, as in grad={gradients[0]!r}" if gradients else "on its own"
        notes.append(
            f"the {noun}s differ in scale, with {scales}, so it may be loose for the smaller ones; "
            f"calibrate each {how}"
        )
    return notes


def weakest_of(runs: Sequence[Tolerance]) -> dict[str, Any]:
    """The fields for one limit on several builds: the weakest check, and the bugs all catch."""
    weakest = max(runs, key=lambda run: run.false_alarm_bound)
    check = ("fresh_draws", "fresh_failures", "false_alarm_rate", "false_alarm_bound")
    bugs = {name: min(each.bugs.get(name, 1.0) for each in runs) for run in runs for name in run.bugs}
    caught, hidden = split_bugs(bugs)
    return {name: getattr(weakest, name) for name in check} | {
        "bugs": bugs,
        "caught": caught,
        "hidden": hidden,
    }


def split_bugs(bugs: Mapping[str, float]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the caught bugs, and of the hidden ones."""
    caught = tuple(name for name, share in bugs.items() if share >= CAUGHT)
    return caught, tuple(name for name in bugs if name not in caught)
