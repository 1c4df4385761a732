"""The findings as lines for the terminal, and as JSON."""

import dataclasses
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.files import check_version
from ulpscope._common.result import count, figure, percent, plain
from ulpscope._common.text import reading

from .margins import Assertion, Margin, findings

SHOWN = 5
_FORMAT = "pytest report"
# What became of a test. Of several workers or runs, the latest in this list counts.
OUTCOMES = ("not run", "skipped", "passed", "failed")


def _loose(margin: Margin) -> str:
    text = f"the limit is at least {figure(margin.width / margin.eps)}x rounding"
    if margin.used:
        return f"{text} and {figure(1 / margin.used)}x every gap (up to {margin.max_abs:.2g})"
    return text if margin.max_abs else f"{text}, and the sides are equal"


_SECTIONS = {
    "nearly_failing": (
        "nearly failing",
        lambda m: f"uses {percent(min(m.used, 1))} of the limit (gaps up to {m.max_abs:.2g})",
        "Another machine may fail these. diagnose() says whether a side is at fault.",
    ),
    "satisfied_by_zeros": (
        "satisfied by zeros",
        lambda m: f"an all-zero result would pass: |expected| is at most {m.max_expected:.2g}",
        "Unless zero is the answer, lower the tolerance or scale the values up.",
    ),
    "too_loose": (
        "far too loose",
        _loose,
        "--ulpscope-tighten=FILE proposes limits, and calibrate() measures one.",
    ),
}


def _tolerance(key: Assertion) -> str:
    if key.max_ulp is not None:
        return f"max_ulp={key.max_ulp}"
    limits = {"rtol": key.rtol, "atol": key.atol}
    return ", ".join(f"{name} varies" if x is None else f"{name}={x:.3g}" for name, x in limits.items())


def _sites(keys: Iterable[Assertion]) -> int:
    return len({(key.site, key.via) for key in keys})


def _short(place: str) -> str:
    return re.sub(r".*[/\\](site|dist)-packages[/\\]", "", place)


def _parsed(row: dict[str, Any]) -> tuple[Assertion, Margin]:
    """Reports of earlier releases lack three fields, and JSON has "inf" for infinity."""
    row = {"end": "", "function": "", "narrow_eps": 0.0} | row
    key = Assertion._make(row[name] for name in Assertion._fields)
    if not all(isinstance(text, str) for text in key.place):
        raise TypeError("a site is not text")
    figures = {name: type(blank)(row[name]) for name, blank in vars(Margin()).items()}
    if not all(isinstance(value, str) or value >= 0 for value in figures.values()):
        raise ValueError("a figure is negative or NaN")
    return key, Margin(**figures)


@dataclasses.dataclass
class Report:
    margins: dict[Assertion, Margin] = dataclasses.field(default_factory=lambda: defaultdict(Margin))
    # Calls that were only counted, by reason.
    unmeasured: Counter[str] = dataclasses.field(default_factory=Counter)
    # Each has a test, a site, and a path or the reason why it has none.
    pairs: list[dict[str, str]] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    # The outcome of every collected test, by its function and id.
    tests: dict[str, dict[str, str]] = dataclasses.field(default_factory=lambda: defaultdict(dict))
    # A hash of each file that calls a checker.
    sources: dict[str, str] = dataclasses.field(default_factory=dict)

    def add_outcome(self, function: str, test: str, outcome: str) -> None:
        known = self.tests[function]
        known[test] = max(outcome, known.get(test, outcome), key=OUTCOMES.index)

    def _row(self, key: Assertion) -> dict[str, Any]:
        return key._asdict() | dataclasses.asdict(self.margins[key])

    def state(self) -> dict[str, Any]:
        """What one xdist worker hands to `merge`."""
        sites = [self._row(key) for key in self.margins]
        rest = {"unmeasured": self.unmeasured, "pairs": self.pairs, "notes": self.notes, "tests": self.tests}
        return {"sites": sites} | rest | {"sources": self.sources}

    def merge(self, state: dict[str, Any]) -> None:
        for row in state["sites"]:
            key, margin = _parsed(row)
            self.margins[key].add(margin)
        for function, outcomes in state.get("tests", {}).items():
            for test, outcome in outcomes.items():
                self.add_outcome(function, test, outcome)
        self.sources |= state.get("sources", {}).items()
        self.unmeasured.update(state["unmeasured"])
        self.pairs += state["pairs"]
        self.notes += state["notes"]

    def to_dict(self) -> dict[str, Any]:
        found = {kind: list(map(self._row, keys)) for kind, keys in findings(self.margins).items()}
        return plain({"format": _FORMAT, "format_version": 1} | found | self.state())

    def lines(self) -> Iterator[str]:
        found, calls = findings(self.margins), sum(margin.calls for margin in self.margins.values())
        sites = {kind: _sites(keys) for kind, keys in found.items()}
        totals = ", ".join(f"{sites[kind]:,} {title}" for kind, (title, *_) in _SECTIONS.items())
        seen = f"{count(calls, 'comparison')} at {count(_sites(self.margins), 'site')}"
        yield f"{seen}: {totals}" if calls else "No call of a checker, such as assert_allclose, was seen."
        for kind, (title, describe, advice) in _SECTIONS.items():
            # A computed tolerance would otherwise fill the list with one line of one test.
            worst: dict[str, Assertion] = {}
            for key in found[kind]:
                worst.setdefault(key.site, key)
            shown = list(worst.values())[:SHOWN]
            if not shown:
                continue
            yield from ("", f"{title}:")
            for key in shown:
                margin, via = self.margins[key], _short(key.via)
                if via.rpartition(":")[0] == _short(key.site).rpartition(":")[0]:
                    via = f"line {via.rpartition(':')[2]}"
                via = f" via {via}" if key.via else ""
                yield f"  {_short(key.site)}{via}  {_tolerance(key)}, {key.dtype}"
                yield f"    {describe(margin)}; {count(margin.calls, 'comparison')}"
            if more := sites[kind] - len(shown):
                yield f"  and {more:,} more, which --ulpscope-json=FILE lists"
            yield f"  {advice}"
        remarks = [f"{count(n, 'comparison')} not measured: {why}" for why, n in self.unmeasured.items()]
        if n := sites["loose_by_default"]:
            remarks.insert(0, f"also loose, but only about as much as the default: {count(n, 'site')}")
        if remarks := [*remarks, *dict.fromkeys(self.notes)]:
            yield from ("", *remarks)
        saved = [pair for pair in self.pairs if "path" in pair]
        if self.pairs:
            yield from ("", "failing pairs, to open in a notebook after `import ulpscope as us`:")
        for pair in saved[:SHOWN]:
            yield from (f"  {pair['test']}", f"    us.explore({pair['path']!r})")
        if len(saved) > SHOWN:
            yield f"  and {len(saved) - SHOWN} more in the same folder"
        reasons = Counter(pair["reason"] for pair in self.pairs if "reason" in pair)
        for why, n in list(reasons.items())[:SHOWN]:
            yield f"  {n:,} not saved: {why}"


def read_report(path: Path) -> Report:
    """The report that --ulpscope-json wrote."""
    report = Report()
    with reading(path):
        try:
            state = json.loads(path.read_bytes())
            if not isinstance(state, dict) or state.get("format") != _FORMAT:
                raise UlpscopeError("it is no report of --ulpscope-json")
            check_version(state, 1)
            report.merge(state)
        except UlpscopeError:
            raise
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UlpscopeError(f"it is no whole report of --ulpscope-json ({cause})") from error
    return report
