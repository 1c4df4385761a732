"""Every side against the exact result, over a grid of cases."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _store
from ._accuracy import Accuracy, measure
from ._backends import Inputs, Outcome, Side
from ._cases import Cell, as_shapes, input_shapes, shape_text
from ._errors import UlpscopeError, several, whole_number
from ._formats import DTYPES, Array, widen
from ._ieee import ieee
from ._machine import machine, platform_name, versions
from ._operators import Operator, find
from ._progress import tracked
from ._references import MAX_WORK, Truth, check_work
from ._result import Message, Result, count, figure, plain
from ._sides import resolve
from ._verdict import run

if TYPE_CHECKING:
    import pandas as pd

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


@dataclass(frozen=True, repr=False, eq=False)
class Sweep(Result):
    """The result of `sweep`. `frame` has one row per case and side; `plan` holds the arguments."""

    frame: "pd.DataFrame"
    plan: dict[str, Any]
    machine: dict[str, str]
    versions: dict[str, str]

    def save(self, path: Any, *, overwrite: bool = False) -> None:
        """Write Parquet that `load` reads back."""
        header = {"plan": self.plan, "machine": self.machine, "versions": self.versions}
        _store.write_sweep(_store.sweep_file(path), self.frame, header, overwrite)

    def inputs(self, row: Any) -> tuple[Array, ...]:
        """The inputs behind a row of `frame`, given the row or its index."""
        try:
            row = self.frame.loc[row] if isinstance(row, int | np.integer) else row
            (shape,) = as_shapes(row["shape"])
            cell = Cell.of(shape, row["dtype"], row["distribution"], row["scale"])
        except (KeyError, TypeError, IndexError):
            raise UlpscopeError(f"{row!r:.60} is not a row of this sweep, nor the index of one.") from None
        op = find(row["op"], self.plan.get("params"))
        check_cells(op, [cell])
        return cell.inputs(op, cell.rng(int(row["seed"]), int(row["draw"])))

    def to_dict(self) -> dict[str, Any]:
        rows = self.frame.to_dict("records")
        return plain({"frame": rows, "plan": self.plan, "machine": self.machine, "versions": self.versions})

    def _message(self) -> Message:
        rows = [("dtype", "side", "median ULP", "worst ULP", "cases")]
        for (dtype, _), part in self.frame.groupby(["dtype", "side"], sort=False):
            states = part["grade"].where(part["status"] == "ok", part["status"]).value_counts()
            ulps = part["max_ulp"].dropna()
            errors = (figure(ulps.median()), figure(ulps.max())) if len(ulps) else ("-", "-")
            rows.append(
                (
                    str(dtype),
                    part["build"].iloc[0],
                    *errors,
                    ", ".join(f"{n:,} {s}" for s, n in states.items()),
                )
            )
        cases = len(self.frame.drop_duplicates(["shape", "dtype", "distribution", "scale", "seed", "draw"]))
        where = platform_name(self.machine)
        return Message(
            f"{self.plan.get('op')}: largest error per case, over {count(cases, 'case')} on {where}",
            rows,
            header=True,
        )


@dataclass(frozen=True)
class Trial:
    """One case, run on every side and measured."""

    inputs: Inputs
    truth: Truth
    outcomes: list[Outcome]
    accuracies: list[Accuracy]

    @classmethod
    def run(cls, op: Operator, sides: Sequence[Side], inputs: Inputs) -> "Trial":
        truth = Truth(op, inputs.arrays)
        outcomes = [run(side, inputs, truth) for side in sides]
        accuracies = [measure(side.label, got, truth) for side, got in zip(sides, outcomes, strict=True)]
        return cls(inputs, truth, outcomes, accuracies)

    def rows(self, names: Sequence[str], cell: Cell, seed: int, draw: int) -> list[dict[str, Any]]:
        exact = self.truth.rounded(self.truth.float_dtype).value
        return rows_of(
            self.truth.op.name,
            self.inputs,
            exact,
            dict(zip(names, self.accuracies, strict=True)),
            (cell, seed, draw),
        )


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

    return _store.typed(pd.DataFrame(list(rows), columns=list(_store.COLUMNS)))


def check_cells(op: Operator, cells: Iterable[Cell], limit: float = MAX_WORK) -> None:
    for cell in cells:
        check_work(op, input_shapes(op, cell.shape), [DTYPES[cell.dtype]], limit)


def grid(op: Operator, shapes: Any, dtypes: Any, distributions: Any, scales: Any) -> list[Cell]:
    axes = (
        as_shapes(list(op.shapes) if shapes is None else shapes),
        several("dtypes", dtypes),
        several("distributions", distributions),
        several("scales", scales),
    )
    return list(dict.fromkeys(itertools.starmap(Cell.of, itertools.product(*axes))))


def _run_case(
    op: str, params: dict[str, Any], given: list[Any], case: tuple[Cell, int, int]
) -> list[dict[str, Any]]:
    """Takes only names and the user's own functions, so that an executor can send it to another process."""
    operator, (cell, seed, draw) = find(op, params), case
    sides = [resolve(side, operator) for side in given]
    trial = Trial.run(operator, sides, Inputs.of(cell.inputs(operator, cell.rng(seed, draw))))
    return trial.rows(side_names(sides), cell, seed, draw)


def sweep(
    op: str,
    sides: Sequence[Any],
    shapes: Any = None,
    dtypes: Any = "float64",
    *,
    distributions: Any = "uniform",
    scales: Any = 1.0,
    draws: int = 200,
    seed: int | Sequence[int] = 0,
    out: Any = None,
    executor: Any = None,
    progress: bool | None = None,
    **params: Any,
) -> Sweep:
    """Measure each side against the exact result, on `draws` inputs per combination of the other axes.

    `out` is a new Parquet file or a folder to save to. `executor` is a `concurrent.futures` executor.
    `grad=True`, or an input's name, sweeps the gradient. Other keywords are the operator's parameters.
    """
    operator, given = find(op, params), several("sides", sides)
    resolved = [resolve(side, operator) for side in given]
    cells = grid(operator, shapes, dtypes, distributions, scales)
    seeds = list(dict.fromkeys(whole_number("seed", each) for each in several("seed", seed)))
    total = len(cells) * len(seeds) * whole_number("draws", draws, least=1)
    if max(seeds) >= 2**63 or total * len(given) > _store.MAX_ROWS:
        raise UlpscopeError(f"A sweep takes seeds under 2**63 and makes at most {_store.MAX_ROWS:,} rows.")
    if executor is not None and not hasattr(executor, "map"):
        raise UlpscopeError("executor must be a concurrent.futures executor.")
    check_cells(operator, cells)
    if out is not None:
        _store.check_free(_store.sweep_file(out), overwrite=False)

    work = functools.partial(
        _run_case, operator.name, {name: operator.params[name] for name in operator.given}, given
    )
    results = (executor.map if executor else map)(work, itertools.product(cells, seeds, range(draws)))
    frame = as_frame(itertools.chain.from_iterable(tracked(results, total, operator.name, progress)))
    plan = {"op": operator.name, "params": operator.params, "sides": side_names(resolved)}
    plan |= {
        name: list(dict.fromkeys(getattr(cell, name[:-1]) for cell in cells))
        for name in ("shapes", "dtypes", "distributions", "scales")
    }
    result = Sweep(frame, plain(plan | {"draws": int(draws), "seed": seeds}), machine(), versions(resolved))
    if out is not None:
        result.save(out)
    return result
