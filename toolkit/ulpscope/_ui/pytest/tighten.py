"""Which tolerances can be tightened, and how far."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from .calls import decimal_limit
from .margins import Assertion, Margin, findings
from .report import Report

# A new limit is at least this many times every gap seen, and this many roundings.
ROOM = 100
# Nor does it ask for more than this share of a format's digits, since one machine's luck is no guarantee.
DIGITS = 2 / 3
# A smaller change is not worth a review.
LEAST_GAIN = 10


class Left(Exception):
    """The call stays as it is. The message is the reason."""


def _power_above(x: float) -> float:
    return float(f"1e{math.ceil(math.log10(x))}")


def _line(key: Assertion) -> str:
    """Where the checker is called, spelled alike on every system."""
    return (key.via or key.site).replace("\\", "/")


@dataclass
class Site:
    """One call in the source, with the comparisons of every test, dtype and run that reached it."""

    key: Assertion
    rows: list[tuple[Assertion, Margin]] = field(default_factory=list)
    # The pooled reports that have some of those rows.
    reports: list[str] = field(default_factory=list)
    # What became of the tests whose function holds the call.
    outcomes: set[str] = field(default_factory=set)
    # The pooled reports whose lines cannot be matched with those of its file.
    foreign: list[str] = field(default_factory=list)

    @property
    def line(self) -> str:
        return _line(self.key)

    @property
    def total(self) -> Margin:
        total = Margin()
        for _, margin in self.rows:
            total.add(margin)
        return total

    def check(self) -> None:
        """Raise Left unless every comparison that the call can make was seen to pass."""
        if not self.outcomes:
            raise Left("in a helper or fixture, which other tests may need")
        if self.foreign:
            raise Left(f"{self.foreign[0]} is from another version of its file, or from another folder")
        if "failed" in self.outcomes or self.total.failed:
            raise Left("it or its test also failed")
        if self.outcomes != {"passed"}:
            raise Left("some of its tests were skipped or not run")
        if not all(key.dtype for key, _ in self.rows):
            raise Left("some of its comparisons were not measured")

    @property
    def no_room(self) -> Left:
        total = self.total
        if total.narrow_eps > total.eps:
            return Left("no room to tighten it tenfold; its values may have been computed in fewer bits")
        return Left("no room to tighten it tenfold")

    def tightened(self, name: str, literal: float) -> float:
        """The new value of the argument `name`, or `literal` if there is too little to gain.

        Shrinking rtol and atol by one factor shrinks every limit by it, and shrinking either less is safe.
        """
        old = decimal_limit(literal) if name == "decimal" else literal
        if any((key.rtol if name == "rtol" else key.atol) != old for key, _ in self.rows):
            raise Left("it also ran with another tolerance than the one written")
        total = self.total
        eps = max(total.eps, total.narrow_eps)
        # A small result may be what is left of terms near 1, and has their rounding errors.
        scale = 1.0 if name == "rtol" else max(total.max_expected, 1.0)
        needed = max(ROOM * total.used * old, scale * max(ROOM * eps, eps**DIGITS))
        if needed >= old:
            return literal
        new = _power_above(needed)
        if old / new < LEAST_GAIN * 0.999 or (name == "rtol" and new >= 1):
            return literal
        return -round(math.log10(new)) if name == "decimal" else new


def _by_line(report: Report) -> dict[tuple[str, str], list[tuple[Assertion, Margin]]]:
    rows = defaultdict(list)
    for key, margin in report.margins.items():
        rows[_line(key), key.checker].append((key, margin))
    return rows


def _is_foreign(other: Report, file: str, digest: str) -> bool:
    """It has the file with other text, or only under a longer or shorter path."""
    if file in other.sources:
        return other.sources[file] != digest
    return any(name.endswith(f"/{file}") or file.endswith(f"/{name}") for name in other.sources)


def loose_sites(report: Report, pooled: Mapping[str, Report]) -> Iterator[Site]:
    """The calls that this run found too loose or satisfied by zeros. Pooled reports add to their evidence."""
    found, tests = findings(report.margins), Report()
    for each in (report, *pooled.values()):
        for function, outcomes in each.tests.items():
            for test, outcome in outcomes.items():
                tests.add_outcome(function.replace("\\", "/"), test, outcome)
    # A class or module that one run did not open has its own tests in a run that did.
    ids = (test.split("::") for outcomes in tests.tests.values() for test in outcomes)
    opened = {"::".join(parts[:n]) for parts in ids for n in range(1, len(parts))}
    runs = {name: _by_line(each) for name, each in {"": report, **pooled}.items()}
    calls = {(_line(key), key.end): key for key in (*found["too_loose"], *found["satisfied_by_zeros"])}
    for key in calls.values():
        outcomes = tests.tests[key.function.replace("\\", "/")]
        site = Site(key, outcomes={outcome for test, outcome in outcomes.items() if test not in opened})
        file = site.line.rpartition(":")[0]
        digest = report.sources.get(file, "")
        site.foreign = [name for name, other in pooled.items() if _is_foreign(other, file, digest)]
        for name, lines in runs.items():
            # A row that does not say where its call ends counts for every call on the line.
            rows = [row for row in lines[site.line, key.checker] if row[0].end in ("", key.end)]
            site.rows += rows
            if name and rows:
                site.reports.append(name)
        yield site
