"""One case, and its rows."""

import dataclasses
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, widen
from ulpscope._operators.distributions import Cell, shape_text
from ulpscope._sides.side import Inputs, Outcome, Side
from ulpscope._verdict.accuracy import Accuracy
from ulpscope._verdict.grade import fits
from ulpscope._verdict.trial import Trial

from .table import COLUMNS, typed

if TYPE_CHECKING:
    import pandas as pd

# Arb's precision is one global, which a reference also reads between the steps that set it. So threads
# overlap only in the sides, and a row does not depend on what another thread is doing.
MEASURING = threading.RLock()
# The statuses that a row may have beside those of an outcome.
UNDEFINED, WRONG_SHAPE = "undefined", "wrong_shape"
_FIGURES = (
    "max_ulp",
    "scale_ulp",
    "max_abs",
    "max_rel",
    "misrounded",
    "bias",
    "score",
    "nonfinite_mismatches",
)
# Under a declared precision. The explorer draws these, and a sweep's file does not hold them.
_SPLIT = ("format_sqnr", "added_sqnr")


def ungraded(side: Side, outcome: Outcome) -> Accuracy:
    reason = outcome.reason if outcome.status in ("ok", UNDEFINED) else f"{outcome.status}: {outcome.reason}"
    return Accuracy(side.label, outcome.status, reason=reason)


def graded(trial: Trial) -> tuple[list[Array], list[Accuracy]]:
    """The outputs that are meant, and each side's grade."""
    runs = trial.runs
    with MEASURING:
        expected, accuracies = trial.spec.expected(trial), list(trial.accuracies)
    wanted = [x.shape for x in expected]
    for i, run in enumerate(runs):
        if not expected or run is None or run.value is None:
            continue
        values = list(run.outputs.values()) or [run.value]
        # Libraries differ in the axes of length 1 that an operator keeps. The user's code has no excuse.
        is_library = trial.spec.operator_name and (trial.sides[i].source or not trial.sides[i].function)
        is_loose = is_library and all(map(fits, values, wanted))
        if (shapes := [x.shape for x in values]) != wanted and not is_loose:
            found, meant = (", ".join(map(str, each)) for each in (shapes, wanted))
            reason = accuracies[i].reason or f"its result has shape {found}, not {meant}"
            accuracies[i] = dataclasses.replace(accuracies[i], status=WRONG_SHAPE, reason=reason)
    return expected, accuracies


def trial_rows(trial: Trial, names: Sequence[str], origin: tuple[Cell, int, int]) -> list[dict[str, Any]]:
    expected, accuracies = graded(trial)
    results = expected or [run.value for run in trial.runs if run and run.value is not None][-1:]
    return rows_of(trial.spec.name, trial.inputs, results, dict(zip(names, accuracies, strict=True)), origin)


def rows_of(
    op: str,
    inputs: Inputs,
    results: list[Array],
    sides: Mapping[str, Accuracy],
    origin: tuple[Cell, int, int],
) -> list[dict[str, Any]]:
    cell, seed, draw = origin
    with ieee():
        first = np.abs(widen(inputs.arrays[0]))
        case = {
            "op": op,
            "shape": shape_text(cell.shape),
            "dtype": cell.dtype,
            "distribution": cell.distribution,
            "scale": cell.scale,
            "seed": seed,
            "draw": draw,
            "size": first.size,
            "norm": float(np.atleast_1d(first).sum(-min(max(first.ndim, 1), 2)).max(initial=0)),
            "magnitude": float(np.max([np.abs(widen(x)).max(initial=0) for x in results] or np.nan)),
        }
    return [
        case
        | {"side": name, "build": side.side, "status": side.status, "grade": side.grade}
        | {"reason": side.reason, "result_dtype": side.dtype}
        | {column: getattr(side, column) for column in (*_FIGURES, *_SPLIT)}
        for name, side in sides.items()
    ]


def side_names(sides: Sequence[Side]) -> list[str]:
    """Each side's name, numbered where two share one."""
    names = [side.name for side in sides]
    return [
        f"{name} {names[: i + 1].count(name)}" if names.count(name) > 1 else name
        for i, name in enumerate(names)
    ]


def as_frame(rows: Iterable[dict[str, Any]]) -> "pd.DataFrame":
    import pandas as pd

    return typed(pd.DataFrame(list(rows), columns=[*COLUMNS, *_SPLIT]))
