"""One case, and its rows."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, widen
from ulpscope._operators.distributions import Cell, shape_text
from ulpscope._sides.side import Inputs, Side
from ulpscope._verdict.accuracy import Accuracy
from ulpscope._verdict.operator_spec import truth_of
from ulpscope._verdict.trial import Trial

from .table import COLUMNS, typed

if TYPE_CHECKING:
    import pandas as pd

# Arb's precision is one global, which a reference also reads between the steps that set it. So threads
# overlap only in the sides, and a row does not depend on what another thread is doing.
_MEASURING = threading.RLock()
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


def trial_rows(trial: Trial, names: Sequence[str], origin: tuple[Cell, int, int]) -> list[dict[str, Any]]:
    _ = trial.runs
    with _MEASURING:
        truth, accuracies = truth_of(trial), dict(zip(names, trial.accuracies, strict=True))
        exact = truth.rounded(truth.float_dtype).value
    return rows_of(trial.spec.name, trial.inputs, exact, accuracies, origin)


def rows_of(
    op: str, inputs: Inputs, result: Array, sides: Mapping[str, Accuracy], origin: tuple[Cell, int, int]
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
            "magnitude": float(np.abs(widen(result)).max(initial=0)),
        }
    return [
        case
        | {"side": name, "build": side.side, "status": side.status, "grade": side.grade}
        | {"reason": side.reason, "result_dtype": side.dtype}
        | {column: getattr(side, column) for column in _FIGURES}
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

    return typed(pd.DataFrame(list(rows), columns=list(COLUMNS)))
