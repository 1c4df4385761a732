"""Prints some of the tables in docs/tables/. Name sections to run only those."""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import ulpscope as us
from ulpscope._operators.distributions import Cell
from ulpscope._operators.lookup import CATALOGUE, find

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from helpers.lab import browsing, serving


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def scores() -> None:
    """How real libraries are graded."""
    for op, sides, shapes in (
        ("sum", ["numpy", "torch", "paddle"], [(10,), (1000,)]),
        ("mean", ["numpy", "torch", "paddle"], [(10,), (1000,)]),
        ("matmul", ["numpy", "torch", "paddle"], [(4, 4), (6, 256)]),
        ("softmax", ["numpy", "scipy", "torch", "paddle"], [(8,), (2, 100)]),
    ):
        kinds = ["uniform", "normal", "wide"]
        frame = us.sweep(op, sides, shapes, ["float64", "float32"], distributions=kinds, draws=50).frame
        row(op, len(frame), f"{frame['score'].max():.1f}", (frame["grade"] != "sound").sum())


def gradients() -> None:
    """How torch and Paddle are graded on every gradient, and on the operators that jump."""
    cases = [(op, {"grad": name}) for op, declared in CATALOGUE.items() for name in declared.gradients]
    cases += [("grid_sample", {"mode": mode}) for mode in ("bilinear", "nearest")] + [("matrix_rank", {})]
    for op, params in cases:
        kinds = ["near_singular"] if op == "matrix_rank" else ["uniform", "normal"]
        options = {"distributions": kinds, "draws": 25, "progress": False, **params}
        frame = us.sweep(op, ["torch", "paddle"], None, ["float64", "float32"], **options).frame
        grades = frame["grade"].where(frame["status"] == "ok", "no result")
        faults = ", ".join(
            f"{side} {n}" for side, n in frame["side"][grades == "faulty"].value_counts().items()
        )
        counts = ((grades == name).sum() for name in ("sound", "unclear", "no result"))
        row(f"{frame['op'][0]} {params.get('mode', '')}".strip(), *counts, faults or 0)


def false_alarms() -> None:
    """Tolerances fitted for 0.1%, tried on 2,000 draws that calibrate never saw."""
    for op, actual, expected, shape, dtype, distribution in (
        ("matrix_exp", "paddle", "exact", (5, 5), "float64", "uniform"),
        ("matrix_exp", "paddle", "scipy", (5, 5), "float64", "uniform"),
        ("matrix_exp", "torch", "scipy", (5, 5), "float32", "normal"),
        ("matmul", "torch", "exact", (8, 64), "float32", "normal"),
        ("sum", "torch", "numpy", (1000,), "float32", "normal"),
        ("mean", "paddle", "numpy", (1000,), "float64", "uniform"),
        ("softmax", "torch", "exact", (32,), "bfloat16", "normal"),
        ("softmax", "torch", "numpy", (32,), "float16", "normal"),
    ):
        cell = Cell.of(shape, dtype, distribution, 1.0)
        draw: Callable = lambda rng, cell=cell, op=op: cell.inputs(find(op), rng)  # noqa: E731
        cells = []
        for portable in (False, True):
            t = us.calibrate(actual, expected, draw, op, portable=portable, progress=False)
            rng, failed = np.random.default_rng(12345), 0
            for _ in range(2000):
                inputs = draw(rng)
                a, e = (us.exact(op, *inputs) if side.is_exact else side(*inputs) for side in t._sides)
                failed += not us.compare(a, e, t).ok
            cells += [f"{t.rtol:g}, {t.atol:g}", failed]
        row(f"{op} {dtype} {t.shapes[0]}", f"{actual}, {expected}", *cells)


# Moves a control, and gives the milliseconds until the frames that show its answer and then its pictures.
MOVE = """async ([label, value]) => {
    const control = document.querySelector(`.us-panel [aria-label="${label}"]`), start = performance.now();
    const until = async (waiting) => {
        do await new Promise(requestAnimationFrame); while (document.querySelector(waiting));
        return performance.now() - start;
    };
    control.value = value;
    control.dispatchEvent(new Event(control.type === "range" ? "input" : "change", {bubbles: true}));
    const unanswered = ".us-awaited, .us-answer[data-state='not measured']";
    const undrawn = ".us-late, .us-panel:not(:has(img[data-name=errors]))";
    return [await until(unanswered), await until(undrawn)];
}"""


def explorer() -> None:
    """Seconds in Chromium from a move to its answer and to its pictures: the median and slowest of ten."""
    with (
        tempfile.TemporaryDirectory() as name,
        serving(folder := Path(name)) as address,
        browsing(address, folder) as lab,
    ):
        for op in ("matrix_exp", "matmul", "sum", "softmax"):
            (area,) = lab.run(f"import ulpscope as us\nus.explore({op!r})")
            area.get_by_role("button", name="Cancel").wait_for()
            times = [lab.page.evaluate(MOVE, ["Distribution", each]) for each in ("normal", "uniform") * 5]
            began = time.perf_counter()
            area.get_by_role("button", name="Run").wait_for()
            checked = time.perf_counter() - began
            slides = [lab.page.evaluate(MOVE, ["rtol slider", -14 + n / 10]) for n in range(10)]
            columns = np.hstack([slides, times]).T / 1000
            row(op, *(f"{np.median(each):.2f}, {each.max():.2f}" for each in columns), f"{checked:.1f}")


if __name__ == "__main__":
    for section in (scores, gradients, false_alarms, explorer):
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(f"\n{section.__doc__}")
            section()
