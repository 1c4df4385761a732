"""What a sweep returns, and what `load` makes of a saved one."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError, UlpscopeWarning
from ulpscope._common.result import Message, Result, count, figure, plain
from ulpscope._operators.distributions import Cell, as_shapes
from ulpscope._operators.lookup import find
from ulpscope._sides.machine import platform_name

from .job import check_cells
from .journal import is_begun, read_begun
from .table import SweepFile, sweep_file, write_sweep

if TYPE_CHECKING:
    import pandas as pd

_CASE = ["shape", "dtype", "distribution", "scale", "seed", "draw"]


@dataclass
class _Tally:
    """One side on one dtype."""

    build: str = ""
    states: Counter[str] = field(default_factory=Counter)
    ulps: list[Array] = field(default_factory=list)

    def add(self, rows: "pd.DataFrame") -> None:
        self.build = self.build or rows["build"].iloc[0]
        self.states.update(
            rows["grade"].where(rows["status"] == "ok", rows["status"]).value_counts().to_dict()
        )
        self.ulps.append(rows["max_ulp"].dropna().to_numpy(copy=True))

    def row(self) -> tuple[str, ...]:
        ulps = np.concatenate(self.ulps)
        with np.errstate(all="ignore"):
            errors = (figure(np.median(ulps)), figure(ulps.max())) if ulps.size else ("-", "-")
        return self.build, *errors, ", ".join(f"{n:,} {state}" for state, n in self.states.most_common())


@dataclass(frozen=True, repr=False, eq=False)
class Sweep(Result):
    """The result of `sweep`. `frame` has one row per case and side; `plan` holds the arguments.

    `missing` counts the cases that an unfinished sweep has yet to run.
    """

    frame: "pd.DataFrame"
    plan: dict[str, Any]
    machine: dict[str, str]
    versions: dict[str, str]
    missing: int = 0

    @classmethod
    def _on_disk(cls, file: SweepFile) -> "Sweep":
        """A finished sweep whose `frame` is read when it is first used."""
        found = cls.__new__(cls)
        vars(found).update({name: file.header[name] for name in ("plan", "machine", "versions")}, _file=file)
        return found

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name != "frame" or "_file" not in vars(self):
                raise AttributeError(f"'Sweep' object has no attribute {name!r}")
            vars(self)["frame"] = vars(self)["_file"].frame()
            del vars(self)["_file"]
            return self.frame

    def __reduce__(self) -> tuple[Any, ...]:
        return Sweep, (self.frame, self.plan, self.machine, self.versions, self.missing)

    def save(self, path: Any, *, overwrite: bool = False) -> None:
        """Write Parquet that `load` reads back."""
        import pyarrow as pa

        header: dict[str, Any] = {"plan": self.plan, "machine": self.machine, "versions": self.versions}
        header |= {"missing": self.missing} if self.missing else {}
        table = pa.Table.from_pandas(self.frame, preserve_index=False)
        write_sweep(sweep_file(path), [table], header, overwrite)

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
        return super().to_dict() | {"frame": plain(self.frame.to_dict("records"))}

    def _pieces(self, *columns: str) -> Iterator["pd.DataFrame"]:
        """These columns, without reading all of a sweep that is still on disk."""
        if file := vars(self).get("_file"):
            yield from (table.to_pandas(use_threads=False) for table in file.tables(list(columns)))
        else:
            yield self.frame[list(columns)]

    def _failed(self) -> bool:
        """Whether a side is faulty, or gave no result through its own fault, on some case."""
        return any(
            ((rows["grade"] == "faulty") | rows["status"].isin(("raised", "crashed", "timed_out"))).any()
            for rows in self._pieces("grade", "status")
        )

    def _message(self) -> Message:
        tallies: dict[Any, _Tally] = defaultdict(_Tally)
        for piece in self._pieces("dtype", "side", "build", "grade", "status", "max_ulp"):
            for key, part in piece.groupby(["dtype", "side"], sort=False):
                tallies[key].add(part)
        rows = [("dtype", "side", "median ULP", "worst ULP", "cases")]
        file = vars(self).get("_file")
        cases = file.header["cases"] if file else int((~self.frame.duplicated(_CASE)).sum())
        return Message(
            f"{self.plan.get('op')}: largest error per case, over {count(cases, 'case')} on "
            + platform_name(self.machine)
            + f" (unfinished: {self.missing:,} more to run)" * bool(self.missing),
            rows + [(str(dtype), *tally.row()) for (dtype, _), tally in tallies.items()],
            advice="Run the same sweep again to finish it." * bool(self.missing),
            header=True,
        )


def is_saved(path: Path) -> bool:
    """Whether `path` is, or is the folder of, a sweep that is finished or begun."""
    file = sweep_file(path)
    if is_begun(file):
        return True
    try:
        with file.open("rb") as stream:
            return file.suffix.lower() == ".parquet" or stream.read(4) == b"PAR1"
    except OSError:
        return False


def read_saved(path: Path) -> Sweep:
    path = sweep_file(path)
    begun = None if os.path.exists(path) else read_begun(path)
    # Its writer may have finished it in the meantime.
    if begun is None or os.path.exists(path):
        file = SweepFile(path)
        frame, header = file.frame(), file.header
        note = "An unfinished sweep is to replace it. These are the earlier rows." * is_begun(path)
    else:
        (frame, header), note = begun, ""
    if missing := header.get("missing", 0):
        note = f"The sweep is unfinished, with {count(missing, 'case')} to go. Run it again to finish it."
    if note:
        warnings.warn(f"{path}: {note}", UlpscopeWarning, stacklevel=4)
    return Sweep(frame, header["plan"], header["machine"], header["versions"], missing)
