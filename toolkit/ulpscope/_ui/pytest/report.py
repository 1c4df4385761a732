"""The findings as lines for the terminal, and as JSON."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from ulpscope._common.result import count, figure, percent, plain

from .margins import Assertion, Margin, findings

SHOWN = 5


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
    "too_loose": ("far too loose", _loose, "One run cannot give a safe limit. calibrate() measures one."),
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


@dataclasses.dataclass
class Report:
    margins: dict[Assertion, Margin] = dataclasses.field(default_factory=lambda: defaultdict(Margin))
    # Calls that were only counted, by reason.
    unmeasured: Counter[str] = dataclasses.field(default_factory=Counter)
    # Each has a test, a site, and a path or the reason why it has none.
    pairs: list[dict[str, str]] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def _row(self, key: Assertion) -> dict[str, Any]:
        return key._asdict() | dataclasses.asdict(self.margins[key])

    def state(self) -> dict[str, Any]:
        """What one xdist worker hands to `merge`."""
        sites = [self._row(key) for key in self.margins]
        return {"sites": sites, "unmeasured": self.unmeasured, "pairs": self.pairs, "notes": self.notes}

    def merge(self, state: dict[str, Any]) -> None:
        for row in state["sites"]:
            key = Assertion(*map(row.pop, Assertion._fields))
            self.margins[key].add(Margin(**row))
        self.unmeasured.update(state["unmeasured"])
        self.pairs += state["pairs"]
        self.notes += state["notes"]

    def to_dict(self) -> dict[str, Any]:
        found = {kind: list(map(self._row, keys)) for kind, keys in findings(self.margins).items()}
        return plain({"format": "pytest report", "format_version": 1} | found | self.state())

    def lines(self) -> Iterator[str]:
        found, calls = findings(self.margins), sum(margin.calls for margin in self.margins.values())
        sites = {kind: _sites(keys) for kind, keys in found.items()}
        totals = ", ".join(f"{sites[kind]:,} {title}" for kind, (title, *_) in _SECTIONS.items())
        seen = f"{count(calls, 'comparison')} at {count(_sites(self.margins), 'site')}"
        yield f"{seen}: {totals}" if calls else "No call of assert_allclose or assert_close was seen."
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
