"""Scores `diagnose` on sound and faulty black-box kernels, and prints Markdown tables.

A cell is one kernel, dtype and seed. Its error is measured without ulpscope: the 2-norm of the kernel's
distance from the reference in float64, over the same for the reference in the cell's dtype. For a
low-bit kernel, its sound twin stands in for the latter.
"""

import argparse
import importlib
import math
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from verdict_kernel_tools import BlackBox, Kernel, black_boxes
from verdict_problems import Draw, Inputs

import ulpscope as us

DTYPES = ("float32", "float16", "bfloat16")
# A faulty kernel must be blamed from this many times the reference's error.
GROSS = 10


class FloatIsDouble(TorchFunctionMode):
    """Keeps a reference's own `.float()` from narrowing its float64 run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (Tensor.double if func is Tensor.float else func)(*args, **(kwargs or {}))


@dataclass
class Cell:
    kernel: Kernel
    dtype: str
    seed: int
    error: float
    reference_error: float
    # "blamed", "cleared", "undecided", "reference blamed" or "raised".
    answer: str = ""
    cause: str = ""
    edit: str = ""
    # Kept for a low-bit kernel, whose bug it may name.
    detail: str = ""
    headline: str = ""
    seconds: float = 0.0

    @property
    def ratio(self) -> float:
        return self.error / self.reference_error

    @property
    def is_sound(self) -> bool:
        return self.kernel.label == "sound"

    @property
    def is_gross(self) -> bool:
        return not self.is_sound and (self.ratio >= GROSS or bool(self.kernel.precision))

    @property
    def explanation(self) -> str:
        return f"{self.detail} {self.edit}".strip()

    @property
    def is_named(self) -> bool:
        return bool(self.edit) or self.is_named_right

    @property
    def is_named_right(self) -> bool:
        return bool(self.kernel.edit and re.search(self.kernel.edit, self.explanation, re.IGNORECASE))

    @property
    def misses(self) -> list[str]:
        misses = []
        if (
            (self.is_sound and self.answer != "cleared")
            or (self.is_gross and self.answer != "blamed")
            or self.answer in ("raised", "reference blamed")
        ):
            misses.append(self.answer)
        if self.kernel.label == "logic" and self.cause == "precision_loss":
            misses.append("called precision_loss")
        if self.edit and (self.is_sound or (self.kernel.edit and not self.is_named_right)):
            misses.append("named wrongly")
        if self.kernel.edit and self.is_gross and not self.is_named:
            misses.append("not named")
        return misses


def errors(kernel: Kernel, box: BlackBox, baseline: BlackBox, inputs: Inputs) -> tuple[float, float]:
    """The kernel's and the baseline's relative 2-norm errors. A NaN counts as infinitely wrong."""
    reference = kernel.problem.reference
    with FloatIsDouble():
        truth = reference(*(x.double() if x.is_floating_point() else x for x in inputs))

    def error(result: Tensor) -> float:
        relative = float((result.double() - truth).norm() / truth.norm())
        return math.inf if math.isnan(relative) else relative

    return error(box(*inputs)), error(baseline(*inputs))


def judge(cell: Cell, box: BlackBox, inputs: Inputs) -> None:
    reference, start = cell.kernel.problem.reference, time.perf_counter()
    declared = {"precision": cell.kernel.precision} if cell.kernel.precision else {}
    try:
        verdict = us.diagnose(box, reference, inputs, op=reference, **declared)
    except Exception as error:
        cell.answer, cell.headline = "raised", f"{type(error).__name__}: {error}".splitlines()[0]
    else:
        answers = {"actual": "blamed", "both": "blamed", "neither": "cleared", "expected": "reference blamed"}
        cell.answer, cell.cause = answers.get(verdict.culprit, "undecided"), verdict.cause
        cell.edit, cell.headline = getattr(verdict, "edit", ""), str(verdict).splitlines()[0]
        cell.detail = verdict.detail if declared else ""
    cell.seconds = time.perf_counter() - start


def run(kernels: Sequence[Kernel], dtypes: Sequence[str], seeds: int, *, judged: bool) -> Iterator[Cell]:
    built = list(dict.fromkeys([*kernels, *(kernel.twin for kernel in kernels if kernel.twin)]))
    shapes = [each.problem.reference(*each.problem.inputs(Draw(torch.float32, 0))).shape for each in built]
    boxes = dict(zip(built, black_boxes(built, shapes), strict=True))
    for kernel in kernels:
        box = boxes[kernel]
        baseline = boxes[kernel.twin or kernel] if kernel.precision else kernel.problem.reference
        for dtype in dtypes:
            for seed in range(seeds):
                inputs = kernel.problem.inputs(Draw(getattr(torch, dtype), seed))
                cell = Cell(kernel, dtype, seed, *errors(kernel, box, baseline, inputs))
                if judged:
                    judge(cell, box, inputs)
                yield cell


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(text.replace('|', '/') for text in row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:], ""])


def share(cells: Sequence[Cell], counts: Callable[[Cell], Any]) -> str:
    hits = sum(1 for cell in cells if counts(cell))
    return f"{hits} of {len(cells)} ({hits / len(cells):.0%})" if cells else "none"


def summary(cells: Sequence[Cell], dtypes: Sequence[str]) -> str:
    sound = [cell for cell in cells if cell.is_sound]
    gross = [cell for cell in cells if cell.is_gross]
    slight = [cell for cell in cells if not cell.is_sound and not cell.is_gross]
    logic = [cell for cell in cells if cell.kernel.label == "logic"]
    single = [cell for cell in cells if cell.kernel.edit]
    gross_single = [cell for cell in single if cell.is_gross]
    over, under = f"Faulty, {GROSS} times the reference's error or more", "Faulty, with less error"
    measures: list[tuple[str, str, Sequence[Cell], Callable[[Cell], Any]]] = [
        ("Sound: blamed", "0", sound, lambda cell: cell.answer == "blamed"),
        ("Sound: cleared", "95%", sound, lambda cell: cell.answer == "cleared"),
        ("Sound: given an edit", "0", sound, lambda cell: cell.edit),
        (f"{over}: cleared", "0", gross, lambda cell: cell.answer == "cleared"),
        (f"{over}: blamed", "95%", gross, lambda cell: cell.answer == "blamed"),
        (f"{under}: cleared", "", slight, lambda cell: cell.answer == "cleared"),
        (f"{under}: blamed", "", slight, lambda cell: cell.answer == "blamed"),
        ("Logic bugs: called precision_loss", "0", logic, lambda cell: cell.cause == "precision_loss"),
        ("Single edits: named right", "80%", single, lambda cell: cell.is_named_right),
        ("Single edits: named wrongly", "0", single, lambda cell: cell.edit and not cell.is_named_right),
        ("Single edits: not named", "", single, lambda cell: not cell.is_named),
        (f"Single edits, {GROSS} times or more: named right", "", gross_single, lambda c: c.is_named_right),
        ("All: only the reference blamed", "0", cells, lambda cell: cell.answer == "reference blamed"),
        ("All: diagnose raised an error", "0", cells, lambda cell: cell.answer == "raised"),
    ]
    if any(cell.kernel.precision for cell in cells):
        # Every low-bit fault counts, so the rows that split faults by their size have nothing to add.
        kept = [row for row in measures if row[2] is not slight and row[2] is not gross_single]
        measures = [(title.replace(over, "Faulty"), *rest) for title, *rest in kept]
    rows = []
    for title, target, among, counts in measures:
        by_dtype = [share([cell for cell in among if cell.dtype == dtype], counts) for dtype in dtypes]
        rows.append([title, target, share(among, counts), *by_dtype])
    return table(["Cells", "Target", "All", *dtypes], rows)


def ratios(cells: Sequence[Cell], dtypes: Sequence[str]) -> str:
    rows = []
    for kernel in dict.fromkeys(cell.kernel for cell in cells):
        own = [cell for cell in cells if cell.kernel is kernel]
        worst = [max(cell.ratio for cell in own if cell.dtype == dtype) for dtype in dtypes]
        figures = [*worst, max(cell.error for cell in own)]
        rows.append([kernel.name, kernel.label, *(f"{figure:.3g}" for figure in figures)])
    return table(["Largest error over the reference's", "Label", *dtypes, "Relative error"], rows)


def audit(cells: Sequence[Cell]) -> str:
    """Every miss, and then every other edit, since a pattern can accept a wrong name."""

    def row(cell: Cell, outcome: str) -> list[str]:
        where = [cell.kernel.name, cell.dtype, str(cell.seed), f"{cell.ratio:.3g}"]
        return [*where, outcome, cell.headline, cell.explanation]

    misses = [row(cell, ", ".join(cell.misses)) for cell in cells if cell.misses]
    named = [row(cell, cell.answer) for cell in cells if cell.is_named and not cell.misses]
    where = ["Kernel", "Dtype", "Seed", "Error ratio"]
    return "\n".join(
        [
            table([*where, "Miss", "Headline", "Edit"], misses),
            table([*where, "Answer", "Headline", "Edit"], named),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only kernels whose name matches this regex")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--seeds", type=int, default=1, help="how many draws of inputs")
    parser.add_argument("--held-back", action="store_true", help="the held-back kernels, not the open ones")
    parser.add_argument("--low-bit", action="store_true", help="the kernels that declare a precision")
    parser.add_argument("--errors", action="store_true", help="only measure errors, without ulpscope")
    parser.add_argument("--verbose", action="store_true", help="list every miss and every edit")
    options = parser.parse_args()
    suffix = ("_low_bit" if options.low_bit else "") + ("_held_back" if options.held_back else "")
    module = importlib.import_module(f"verdict_kernels{suffix}")
    kernels = [kernel for kernel in module.KERNELS.all if re.search(options.pattern, kernel.name)]
    if not kernels or options.seeds < 1:
        parser.error("nothing to run: the pattern must match a kernel, and --seeds must be 1 or more")
    cells = []
    for cell in run(kernels, options.dtypes, options.seeds, judged=not options.errors):
        cells.append(cell)
        if sys.stderr.isatty():
            print(f"{len(cells)} cells", end="\r", file=sys.stderr)
    sound = sum(kernel.label == "sound" for kernel in kernels)
    print(f"{sound} sound and {len(kernels) - sound} faulty kernels (model-labelled), {len(cells)} cells.\n")
    if options.errors:
        print(ratios(cells, options.dtypes))
        return
    print(summary(cells, options.dtypes))
    if options.verbose:
        print(audit(cells))
    slowest = max(cells, key=lambda cell: cell.seconds)
    total = sum(cell.seconds for cell in cells)
    print(f"The verdicts took {total:.0f} s. Slowest: {slowest.kernel.name}, {slowest.seconds:.1f} s.")


if __name__ == "__main__":
    main()
