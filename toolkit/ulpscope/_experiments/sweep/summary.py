"""A sweep's rows in a few lines: each side's errors, and the shapes on which it fails and passes."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from ulpscope._arrays.formats import FLOATS, Array
from ulpscope._common.result import figure

from .rows import UNDEFINED, WRONG_SHAPE

if TYPE_CHECKING:
    import pandas as pd

SUMMARY_COLUMNS = ("dtype", "side", "build", "shape", "grade", "status", "reason", "max_ulp", "result_dtype")
FAILURES = ("raised", "crashed", "timed_out", WRONG_SHAPE, UNDEFINED)
_PHRASES = {
    "raised": "raised an error",
    "timed_out": "timed out",
    WRONG_SHAPE: "wrong result shape",
    UNDEFINED: "untested, as the reference fails",
}
_MOST_SHAPES = 20


class _SideSummary:
    """One side on one dtype. A case's state is its grade, or its status if that is not "ok"."""

    def __init__(self) -> None:
        self.build = ""
        self.result_dtypes: set[str] = set()
        self.ulps: list[Array] = []
        # By state, the number of cases of each shape, and the reason of the first case.
        self.states: dict[str, Counter[str]] = defaultdict(Counter)
        self.reasons: dict[str, str] = {}

    def add(self, rows: "pd.DataFrame") -> None:
        self.build = self.build or rows["build"].iloc[0]
        self.result_dtypes.update(rows["result_dtype"])
        self.ulps.append(rows["max_ulp"].dropna().to_numpy(copy=True))
        for state, part in rows.groupby(
            rows["grade"].where(rows["status"] == "ok", rows["status"]), sort=False
        ):
            self.states[str(state)].update(part["shape"].tolist())
            self.reasons.setdefault(str(state), part["reason"].iloc[0].removeprefix(f"{state}: "))

    def row(self) -> tuple[str, ...]:
        ulps = np.concatenate(self.ulps)
        with np.errstate(all="ignore"):
            errors = (figure(np.median(ulps)), figure(ulps.max())) if ulps.size else ("-", "-")
        totals = Counter({state: shapes.total() for state, shapes in self.states.items()})
        return self.build, *errors, ", ".join(f"{n:,} {state}" for state, n in totals.most_common())

    def by_shape(self) -> list[str]:
        """A shape passes if every case of it is sound."""
        cases, lines = sum(self.states.values(), Counter[str]()), []
        for state, shapes in self.states.items():
            if state != "sound":
                where = _listed([f"{shape} ({n:,} of {cases[shape]:,})" for shape, n in shapes.items()])
                why = f"; first: {self.reasons[state]:.200}" if self.reasons[state] else ""
                lines.append(f"{_PHRASES.get(state, state)} on {where}{why}")
        passed = [shape for shape, n in self.states.get("sound", {}).items() if n == cases[shape]]
        return [*lines, f"passes on {_listed(passed)}" if passed else "passes on no shape"]


def _listed(shapes: list[str]) -> str:
    more = f" and {len(shapes) - _MOST_SHAPES:,} more (see the rows)" if shapes[_MOST_SHAPES:] else ""
    return f"{'shapes' if shapes[1:] else 'shape'} {', '.join(shapes[:_MOST_SHAPES])}{more}"


def summarise(pieces: Iterable["pd.DataFrame"]) -> tuple[list[tuple[str, ...]], list[str]]:
    """A table, and lines on the shapes for each side that is not always sound."""
    found: dict[tuple[str, str], _SideSummary] = defaultdict(_SideSummary)
    for piece in pieces:
        for (dtype, side), rows in piece.groupby(["dtype", "side"], sort=False):
            found[str(dtype), str(side)].add(rows)
    table = [(dtype, *each.row()) for (dtype, _), each in found.items()]
    suspects = dict.fromkeys(side for (_, side), each in found.items() if each.states.keys() != {"sound"})
    lines = [
        f"{side} in {dtype}: {line}"
        for suspect in suspects
        for (dtype, side), each in found.items()
        if side == suspect
        for line in each.by_shape()
    ]
    for (dtype, side), each in found.items():
        if dtype in FLOATS and (others := sorted((each.result_dtypes & FLOATS.keys()) - {dtype})):
            lines.append(f"{side} returns {' and '.join(others)} for {dtype} inputs; ULPs are of the coarser")
    return [("dtype", "side", "median ULP", "worst ULP", "cases"), *table], lines
