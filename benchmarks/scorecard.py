"""Scores calibrated tolerances against four common rules, and writes docs/tables/scorecard.md."""

import argparse
import inspect
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scorecard_bugs import BUGS
from scorecard_cells import CELLS, LIBRARIES, Cell, Kernel, cast, computed_in, on_tensors

import ulpscope as us
from ulpscope._experiments.tolerance.planted_bugs import CAUGHT

PAGE = Path(__file__).parents[1] / "docs" / "tables" / "scorecard.md"
SEED, DRAWS, BUG_DRAWS, JUDGED = 7, 2000, 40, 5
FRESH_TARGET, OTHER_TARGET = 0.005, 0.01
OURS = ("ulpscope, portable", "ulpscope, not portable")
RIVALS = ("torch's defaults", "rtol = atol = 1e-2", "twice the baseline's error", "twice the largest of ten")
# From torch.testing.assert_close, as rtol and atol.
TORCH = {
    "float64": (1e-7, 1e-7),
    "float32": (1.3e-6, 1e-5),
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
}
# From results, one row per draw, to whether the test fails on each draw.
Rule = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Results:
    """What every kernel gave on the same draws, one row each."""

    actual: np.ndarray
    expected: np.ndarray
    baseline: np.ndarray
    # The float64 result before its rounding, or for float64 the exact one, rounded.
    reference: np.ndarray
    # The largest gap on ten separate draws.
    largest_of_ten: float
    others: dict[str, np.ndarray]
    blamed: list[str]
    bugs: dict[str, np.ndarray]


@dataclass(frozen=True)
class Score:
    """The shares of draws that one rule fails in one cell."""

    fresh: float
    others: dict[str, float]
    bugs: dict[str, float]

    @property
    def worst_other(self) -> float:
        return max(self.others.values(), default=0.0)

    @property
    def caught(self) -> int:
        return sum(share >= CAUGHT for share in self.bugs.values())

    def is_quiet(self, on_others: bool) -> bool:
        return self.fresh <= FRESH_TARGET and not (on_others and self.worst_other > OTHER_TARGET)


@dataclass(frozen=True)
class Row:
    cell: Cell
    tolerances: list[us.Tolerance]
    blamed: list[str]
    scores: dict[str, Score]


def stacked(kernel: Kernel, cases: Sequence[tuple[np.ndarray, ...]]) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.stack([kernel(*case) for case in cases])


def wide(results: np.ndarray) -> np.ndarray:
    return results.reshape(len(results), -1).astype(complex if results.dtype.kind == "c" else float)


def as_kernel(cell: Cell, f: Kernel) -> Kernel:
    """A bug as a function of the cell's arrays."""
    dtype = getattr(torch, cell.dtype.name)
    f = partial(f, t=dtype) if inspect.isfunction(f) and "t" in inspect.signature(f).parameters else f
    return on_tensors(computed_in(dtype if cell.dtype == np.float64 else torch.float32, f))


def run(cell: Cell, seed: int, draws: int, libraries: Sequence[str]) -> Results:
    # calibrate seeds each draw with three small numbers, so it never sees this stream.
    rng, family = np.random.default_rng([seed, 2**31, *cell.name.encode()]), cell.family
    ten, cases = ([cell.draw(rng) for _ in range(count)] for count in (10, draws))
    is_double = cell.dtype == np.float64
    kernels = on_tensors(family.kernel), cell.expected() if is_double else on_tensors(cell.expected())
    actual, expected, baseline = (stacked(each, cases) for each in (*kernels, on_tensors(family.baseline)))
    largest = np.abs(np.subtract(*(wide(stacked(each, ten)) for each in kernels))).max()
    if is_double:
        reference = stacked(lambda *x: us.exact(family.op, *x, **family.params).value, cases)
    else:
        reference = stacked(on_tensors(lambda *x: family.kernel(*(cast(y, torch.float64) for y in x))), cases)

    others, blamed, known = {}, [], {actual.tobytes(), expected.tobytes()}
    candidates = {"baseline": baseline} | {name: stacked(f, cases) for name, f in cell.others(libraries)}
    for name, results in candidates.items():
        if results.tobytes() not in known:
            known.add(results.tobytes())
            verdicts = (
                us.diagnose(np.asarray(y), "exact", case, family.op, **family.params)
                for y, case in zip(results, cases[:JUDGED], strict=False)
            )
            if any(verdict.culprit == "actual" for verdict in verdicts):
                blamed.append(name)
            else:
                others[name] = results

    def planted(f: Kernel) -> np.ndarray:
        return stacked(as_kernel(cell, f), cases[:BUG_DRAWS])

    sound = {y.tobytes() for y in (actual[:BUG_DRAWS], expected[:BUG_DRAWS], planted(family.baseline))}
    bugs = {name: y for name, bug in BUGS[family.op].items() if (y := planted(bug)).tobytes() not in sound}
    return Results(actual, expected, baseline, reference, float(largest), others, blamed, bugs)


def calibrated(cell: Cell, seed: int, portable: bool, **options: int) -> us.Tolerance:
    family, expected = cell.family, cell.expected()
    actual = us.on("torch", family.kernel)
    expected = expected if cell.dtype == np.float64 else us.on("torch", expected)
    named: dict[str, Any] = options if cell.plain else {"op": family.op, **family.params, **options}
    return us.calibrate(actual, expected, cell.draw, portable=portable, seed=seed, progress=False, **named)


def rules(cell: Cell, results: Results, tolerances: Sequence[us.Tolerance]) -> dict[str, Rule]:
    expected, reference = wide(results.expected), wide(results.reference)
    twice = 2 * np.abs(wide(results.baseline) - reference).max(1, keepdims=True)

    def within(centre: np.ndarray, limits: np.ndarray) -> Rule:
        return lambda y: ~(np.abs(wide(y) - centre[: len(y)]) <= limits[: len(y)]).all(1)

    def close(rtol: float, atol: float) -> Rule:
        return within(expected, atol + rtol * np.abs(expected))

    found = [close(t.rtol, t.atol) for t in tolerances] + [close(*TORCH[cell.dtype.name]), close(1e-2, 1e-2)]
    found += [within(reference, twice), close(0, 2 * results.largest_of_ten)]
    return dict(zip(OURS + RIVALS, found, strict=True))


def scored(cell: Cell, results: Results, tolerances: list[us.Tolerance]) -> Row:
    def score(fails: Rule) -> Score:
        others, bugs = (
            {name: float(fails(y).mean()) for name, y in group.items()}
            for group in (results.others, results.bugs)
        )
        return Score(float(fails(results.actual).mean()), others, bugs)

    scores = {name: score(rule) for name, rule in rules(cell, results, tolerances).items()}
    return Row(cell, tolerances, results.blamed, scores)


def percent(share: float) -> str:
    return f"{100 * share:.{0 if share >= 0.1 else 2 if share >= 1e-4 else 3}f}%" if share else "0"


def table(header: Sequence[str], lines: Sequence[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in [header, ["---"] * len(header), *lines])


def totals(rows: Sequence[Row], rule: str) -> tuple[float, float, int]:
    """False alarms on fresh draws and on other implementations, and bugs caught."""
    scores = [row.scores[rule] for row in rows]
    others = [share for score in scores for share in score.others.values()] or [0]
    return float(np.mean([s.fresh for s in scores])), float(np.mean(others)), sum(s.caught for s in scores)


def summary(rows: Sequence[Row]) -> str:
    lines = []
    for rule in OURS + RIVALS:
        scores, (fresh, others, caught) = [row.scores[rule] for row in rows], totals(rows, rule)
        shares, bugs = [x for s in scores for x in s.others.values()], sum(len(s.bugs) for s in scores)
        lines.append(
            [
                rule,
                percent(fresh),
                percent(max(s.fresh for s in scores)),
                f"{sum(s.fresh > FRESH_TARGET for s in scores)} of {len(scores)}",
                percent(others),
                f"{sum(x > OTHER_TARGET for x in shares)} of {len(shares)}",
                f"{caught} of {bugs}",
            ]
        )
    header = ["Rule", "False alarms, fresh draws", "Worst cell", "Cells over 0.5%"]
    return table([*header, "False alarms, others", "Others over 1%", "Bugs caught"], lines)


def targets(rows: Sequence[Row]) -> str:
    def line(target: str, limit: float, shares: Mapping[str, float]) -> list[str]:
        over = ", ".join(f"{name} {percent(share)}" for name, share in shares.items() if share > limit)
        worst = percent(max(shares.values(), default=0))
        return [
            target,
            "**not met**" if over else "met",
            f"Over: {over}" if over else f"The worst is {worst}",
        ]

    lines = [
        line(
            f"At most 0.5% in every cell: {rule}",
            FRESH_TARGET,
            {r.cell.name: r.scores[rule].fresh for r in rows},
        )
        for rule in OURS
    ]
    shares = {f"{r.cell.name} ({name})": x for r in rows for name, x in r.scores[OURS[0]].others.items()}
    lines.append(line(f"At most 1% on every other implementation: {OURS[0]}", OTHER_TARGET, shares))
    for rule in OURS:
        fresh, _, caught = totals(rows, rule)
        # A rival also counts if it meets the target, even with more false alarms than ours.
        peers = {
            rival: totals(rows, rival)[2]
            for rival in RIVALS
            if totals(rows, rival)[0] <= fresh or all(row.scores[rival].is_quiet(False) for row in rows)
        }
        theirs = "; ".join(f"{rival} catches {count}" for rival, count in peers.items())
        lines.append(
            [
                f"More bugs than any rival with as few false alarms: {rule}",
                "met" if all(count < caught for count in peers.values()) else "**not met**",
                f"It catches {caught}; {theirs or 'no rival has as few false alarms on fresh draws'}",
            ]
        )
    return table(["Target", "Result", "Figures"], lines)


def head_to_head(rows: Sequence[Row]) -> str:
    lines = []
    for rule in OURS:
        for rival in RIVALS:
            quiet = [row.scores for row in rows if row.scores[rival].is_quiet(rule == OURS[0])]
            ours, theirs = (
                np.array([scores[name].caught for scores in quiet], int) for name in (rule, rival)
            )
            leads = (ours > theirs).sum(), (ours < theirs).sum()
            lines.append([rule, rival, len(quiet), ours.sum(), theirs.sum(), *leads])
    header = ["Ours", "Rival", "Cells", "We catch", "It catches", "Cells we lead", "Cells it leads"]
    return table(header, lines)


def cells(rows: Sequence[Row]) -> str:
    lines = [
        [
            row.cell.name + (" †" if row.cell.plain else "") + (" ‡" if row.tolerances[0].stopgap else ""),
            "; ".join(f"{t.rtol:g}, {t.atol:g}" for t in row.tolerances),
            len(row.scores[OURS[0]].others),
            len(row.scores[OURS[0]].bugs),
            *(f"{percent(s.fresh)} / {percent(s.worst_other)} / {s.caught}" for s in row.scores.values()),
        ]
        for row in rows
    ]
    return table(["Cell", "rtol, atol: portable; not", "Others", "Bugs", *OURS, *RIVALS], lines)


def page(rows: Sequence[Row], seed: int, minutes: float) -> str:
    counted = [(row.cell.family.op, bug) for row in rows for bug in row.scores[OURS[0]].bugs]
    planted = sum(len(BUGS[row.cell.family.op]) for row in rows)
    packages = ("torch", "numpy", "scipy", "paddlepaddle", "jax", "onnxruntime")
    blamed = [[row.cell.name, ", ".join(row.blamed)] for row in rows if row.blamed]
    versions = ", ".join(f"{name} {version(name).partition('+')[0]}" for name in packages)
    return f"""# Scorecard

Written by `benchmarks/scorecard.py`. [Measured figures](../figures.md#tolerances) explains the rules.
It took {minutes:.0f} minutes with seed {seed}, on one {platform.machine()} core under {platform.system()},
with {versions}.

There are {len(rows)} cells, each judged on {DRAWS:,} fresh draws, and {len(set(counted))} faulty kernels.
Of the {planted} pairs of cell and bug, {planted - len(counted)} give a sound kernel's bits on every draw
and are left out. A bug is caught if the test fails on at least {CAUGHT:.0%} of {BUG_DRAWS} draws.

## Results

{summary(rows)}

{targets(rows)}

## Only the cells where the rival has few false alarms

{head_to_head(rows)}

## float16 and bfloat16 alone

{summary([row for row in rows if row.cell.dtype.itemsize == 2])}

## Cells

Each rule shows false alarms on fresh draws / on the worst other implementation / bugs caught.
† is calibrated from plain functions, without `op=`. ‡ is a stop-gap: `calibrate` finds a side faulty.

{cells(rows)}

## Implementations left out

`diagnose` blames these against the exact result on at least one of {JUDGED} draws.

{table(["Cell", "Blamed by `diagnose`"], blamed)}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cells", nargs="*", help="parts of cells' names; print those and leave the page alone"
    )
    parser.add_argument("--seed", type=int, default=SEED)
    given = parser.parse_args()
    chosen = [cell for cell in CELLS if any(part in cell.name for part in given.cells or [""])]
    if not chosen:
        parser.error(f"no such cell; there are {', '.join(cell.name for cell in CELLS)}")
    torch.set_num_threads(1)
    start, rows = time.perf_counter(), []
    for cell in chosen:
        tolerances = [calibrated(cell, given.seed, portable) for portable in (True, False)]
        rows.append(scored(cell, run(cell, given.seed, DRAWS, LIBRARIES), tolerances))
        print(cells(rows).splitlines()[-1], flush=True)
    print(f"\n{summary(rows)}\n\n{targets(rows)}")
    if not given.cells:
        PAGE.write_text(page(rows, given.seed, (time.perf_counter() - start) / 60), encoding="utf-8")


if __name__ == "__main__":
    main()
