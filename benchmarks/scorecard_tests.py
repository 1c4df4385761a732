"""Scores the tests that `check` exports against two rival tests, and writes docs/tables/exported.md."""

import argparse
import contextlib
import math
import platform
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np
import scorecard
import torch
from scorecard import FRESH_TARGET, OTHER_TARGET, SEED, percent, table
from scorecard_bugs import BUGS
from scorecard_cells import CELLS, LIBRARIES, Cell, Kernel, on_tensors
from scorecard_rules import FRESH_TESTS, Exported, Probe

import ulpscope as us

PAGE = scorecard.PAGE.with_name("exported.md")
OURS = "ulpscope's exported test"
RULES = (OURS, "1.5 times the 95th percentile", "torch's defaults at four scales")
ALL_TARGET, NARROW_TARGET = 0.9, 0.8
ELEMENTWISE = ("exp", "tanh", "gelu", "silu", "erf", "lgamma")
# The most that a bug changes any result, as a share of it.
RELATIVE_BOUNDS = {
    # The divisor is at least 1.
    ("softmax", "epsilon in the divisor"): 1e-6,
    ("attention", "epsilon in the divisor"): 1e-5,
    # Taylor's remainder at ln 2 / 2, once for the power and once for their sum.
    ("softmax", "exp of degree 4"): 1.2e-4,
    # The error repeats with every factor of 4, and these are the largest for any float32 in [1, 4).
    ("rms_norm", "rsqrt with one Newton step"): 1.76e-3,
    ("rms_norm", "rsqrt with two Newton steps"): 4.8e-6,
}


class Reach(NamedTuple):
    """A bug's largest error on any input, which is infinite where that is not known, and the evidence."""

    ulps: float
    evidence: str


@dataclass(frozen=True)
class Score:
    fresh: list[bool]
    # The implementations that it fails, each with the case. `diagnose` blames the second kind on that case.
    alarms: dict[str, str]
    faults: dict[str, str]
    caught: list[str]


@dataclass(frozen=True)
class Row:
    name: str
    is_narrow: bool
    cases: int
    others: int
    bugs: list[str]
    missed: dict[str, Reach]
    scores: dict[str, Score]

    @property
    def within_rounding(self) -> list[str]:
        return [name for name, reach in self.missed.items() if reach.ulps < 1]


def failed(probes: Iterable[Probe], kernel: Kernel) -> Iterator[Probe]:
    """A case that the kernel refuses does not count."""
    for probe in probes:
        with contextlib.suppress(Exception):
            if probe.fails(kernel):
                yield probe


def is_blamed(cell: Cell, kernel: Kernel, probe: Probe) -> bool:
    family, arrays = cell.family, tuple(probe.arrays)
    return us.diagnose(kernel(*arrays), "exact", arrays, family.op, **family.params).culprit == "actual"


def distinct(
    cell: Cell, libraries: Sequence[str], blamed: Sequence[str], probes: Sequence[Probe]
) -> dict[str, Kernel]:
    """The other sound implementations, less those that repeat another's bits on all the cases."""
    own = [("torch", on_tensors(cell.family.kernel)), ("baseline", on_tensors(cell.family.baseline))]
    by_bits: dict[bytes, tuple[str, Kernel]] = {}
    for name, kernel in (each for each in (*own, *cell.others(libraries)) if each[0] not in blamed):
        bits = b""
        for probe in probes:
            with contextlib.suppress(Exception):
                bits += kernel(*probe.arrays).tobytes()
        by_bits.setdefault(bits, (name, kernel))
    return dict(list(by_bits.values())[1:])


def largest_error(cell: Cell, name: str, bug: Kernel) -> Reach:
    family, info = cell.family, ml_dtypes.finfo(cell.dtype)
    if bound := RELATIVE_BOUNDS.get((family.op, name)):
        # A ULP is more than eps / 2 of the result.
        ulps = 0.5 + 2 * bound / float(info.eps)
        return Reach(ulps, f"at most {ulps:.3f} ULP, by a bound")
    if family.op not in ELEMENTWISE or cell.dtype.itemsize > 2:
        return Reach(math.inf, "")
    x = np.arange(2**16, dtype=np.uint16).view(cell.dtype)
    exact = family.baseline(torch.tensor(x.astype(float))).numpy()
    x, exact = (each[np.abs(exact) <= float(info.max)] for each in (x, exact))
    unit = float(info.eps) * 2 ** np.floor(np.log2(np.maximum(np.abs(exact), float(info.smallest_normal))))
    # A NaN on an extreme input would show a bug, but not the planted one.
    errors = np.nan_to_num(np.abs(bug(x).astype(float) - exact) / unit, posinf=0)
    return Reach(errors.max(), f"{errors.max():.3g} ULP at {float(x[errors.argmax()]):.4g}, of all inputs")


def scored(cell: Cell, libraries: Sequence[str] = LIBRARIES) -> Row:
    exported, known = Exported.of(cell), scorecard.run(cell, SEED, scorecard.BUG_DRAWS, libraries)
    bugs = {name: scorecard.as_kernel(cell, BUGS[cell.family.op][name]) for name in known.bugs}
    tests, scores = (exported.ours(), exported.percentile(), exported.scaled()), {}
    others = distinct(cell, libraries, known.blamed, tests[0].probes)
    for rule, test in zip(RULES, tests, strict=True):
        alarms, faults = {}, {}
        for name, kernel in others.items():
            if failing := list(failed(test.probes, kernel)):
                wrongly = next((probe for probe in failing if not is_blamed(cell, kernel, probe)), None)
                (alarms if wrongly else faults)[name] = (wrongly or failing[0]).name
        caught = [name for name, kernel in bugs.items() if any(failed(test.probes, kernel))]
        scores[rule] = Score(test.fresh, alarms, faults, caught)
    left = {name: largest_error(cell, name, f) for name, f in bugs.items() if name not in scores[OURS].caught}
    count = len(exported.choice.entries)
    return Row(cell.name, cell.dtype.itemsize == 2, count, len(others), list(bugs), left, scores)


def share(part: int, whole: int) -> str:
    return f"{part} of {whole}" + (f" ({percent(part / whole)})" if part else "")


def caught(rows: Sequence[Row], rule: str = OURS, visible: bool = False) -> tuple[int, int]:
    bugs = [(row, bug) for row in rows for bug in row.bugs if not (visible and bug in row.within_rounding)]
    return sum(bug in row.scores[rule].caught for row, bug in bugs), len(bugs)


def alarms(rows: Sequence[Row], rule: str = OURS) -> tuple[tuple[int, int], tuple[int, int]]:
    """On fresh draws, and on other implementations."""
    fresh = [x for row in rows for x in row.scores[rule].fresh]
    others = sum(len(row.scores[rule].alarms) for row in rows), sum(row.others for row in rows)
    return (sum(fresh), len(fresh)), others


def summary(rows: Sequence[Row]) -> str:
    narrow = [row for row in rows if row.is_narrow]
    lines = [
        [
            rule,
            *(share(*each) for each in (caught(rows, rule), caught(narrow, rule), *alarms(rows, rule))),
            sum(len(row.scores[rule].faults) for row in rows),
        ]
        for rule in RULES
    ]
    header = ["Test", "Bugs caught", "In 16 bits", "False alarms, fresh draws", "False alarms, others"]
    return table([*header, "Others rightly failed"], lines)


def targets(rows: Sequence[Row]) -> str:
    narrow, (fresh, others), lines = [row for row in rows if row.is_narrow], alarms(rows), []
    for text, own, least in (("all bugs", rows, ALL_TARGET), ("the 16-bit bugs", narrow, NARROW_TARGET)):
        found, total = caught(own)
        rest = f"{share(found, total)}; without those within rounding, {share(*caught(own, visible=True))}"
        lines.append([f"At least {least:.0%} of {text}", found >= least * total, rest])
    for text, (found, total), most in (
        ("fresh draws", fresh, FRESH_TARGET),
        ("others", others, OTHER_TARGET),
    ):
        lines.append(
            [f"At most {100 * most:g}% false alarms on {text}", found <= most * total, share(found, total)]
        )
    return table(
        ["Target", "Result", "Figures"], [[a, "met" if b else "**not met**", c] for a, b, c in lines]
    )


def missed(rows: Sequence[Row], hidden: bool) -> str:
    lines = [
        [row.name, bug, reach.evidence]
        for row in rows
        for bug, reach in row.missed.items()
        if (bug in row.within_rounding) == hidden
    ]
    return table(["Cell", "Bug", "Largest error"], lines)


def failed_others(rows: Sequence[Row]) -> str:
    lines = [
        [row.name, name, case, kind]
        for row in rows
        for kind, found in (("not blamed", row.scores[OURS].alarms), ("blamed", row.scores[OURS].faults))
        for name, case in found.items()
    ]
    return table(["Cell", "Implementation", "Case", "`diagnose` on that case"], lines)


def cells(rows: Sequence[Row]) -> str:
    lines = [
        [
            *(row.name, row.cases, row.others, len(row.bugs)),
            *(f"{sum(s.fresh)} / {len(s.alarms)} / {len(s.caught)}" for s in row.scores.values()),
        ]
        for row in rows
    ]
    return table(["Cell", "Cases", "Others", "Bugs", *RULES], lines)


def page(rows: Sequence[Row]) -> str:
    return f"""# Scorecard of exported tests

Written by `benchmarks/scorecard_tests.py`, with seed {SEED},
on {platform.machine()} {platform.system()} with torch {torch.__version__.partition("+")[0]}.
It has the {len(rows)} cells and the bugs of the [tolerances' scorecard](scorecard.md).
[Measured figures](../figures.md#exported-tests) explains the rules.

{summary(rows)}

{targets(rows)}

## Bugs that the exported tests miss

These count as bugs that some input could show, unless there is proof that none can.

{missed(rows, False)}

## Bugs within their format's rounding

On every input these stay within 1 ULP of the exact result, as a sound kernel with one more rounding does.

{missed(rows, True)}

## Other implementations that the exported tests fail

{failed_others(rows)}

## Cells

Each test shows false alarms on {FRESH_TESTS} fresh draws / false alarms on others / bugs caught.

{cells(rows)}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cells", nargs="*", help="parts of cells' names; print those and leave the page alone"
    )
    given = parser.parse_args().cells
    if not (chosen := [cell for cell in CELLS if any(part in cell.name for part in given or [""])]):
        parser.error(f"no such cell; there are {', '.join(cell.name for cell in CELLS)}")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rows = []
    for cell in chosen:
        rows.append(scored(cell))
        print(cells(rows).splitlines()[-1], flush=True)
    print(f"\n{summary(rows)}\n\n{targets(rows)}")
    if not given:
        PAGE.write_text(page(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
