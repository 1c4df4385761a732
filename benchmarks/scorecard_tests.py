"""Scores the tests that `check` exports against two rival tests, and writes docs/tables/exported.md."""

import argparse
import contextlib
import platform
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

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
# A bug is within rounding if its errors stay within this many times a sound kernel's, or these least sizes.
WITHIN, LEAST_SIZES = 2, (2, 0.5)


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
    within_rounding: list[str]
    scores: dict[str, Score]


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


def within_rounding(exported: Exported, bugs: dict[str, Kernel]) -> list[str]:
    family, hidden = exported.cell.family, dict(bugs)
    for arrays, output in exported.outputs() if bugs else ():
        with contextlib.suppress(RuntimeError):
            sound = [output.sizes(on_tensors(f)(*arrays)) for f in (family.kernel, family.baseline)]
            limits = sound[0]._make(WITHIN * max(each) for each in zip(*sound, LEAST_SIZES, strict=True))
            hidden = {name: f for name, f in hidden.items() if output.sizes(f(*arrays)).over(limits) <= 1}
        if not hidden:
            break
    return list(hidden)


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
    hidden = within_rounding(
        exported, {name: f for name, f in bugs.items() if name not in scores[OURS].caught}
    )
    count = len(exported.choice.entries)
    return Row(cell.name, cell.dtype.itemsize == 2, count, len(others), list(bugs), hidden, scores)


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
    dtypes = defaultdict(list)
    for row in rows:
        op, dtype = row.name.split()
        for bug in row.bugs:
            if bug not in row.scores[OURS].caught and (bug in row.within_rounding) == hidden:
                dtypes[op, bug].append(dtype)
    return table(["Operator", "Bug", "Formats"], [[*key, ", ".join(own)] for key, own in dtypes.items()])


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

Some tried input shows each of these, at more than twice the error of sound kernels.

{missed(rows, False)}

## Bugs within their format's rounding

On no tried input are these more than twice as far off as torch's kernel or the eager baseline.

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
