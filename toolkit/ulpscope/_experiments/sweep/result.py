"""What a sweep returns, and what `load` makes of a saved one."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ulpscope._common.errors import UlpscopeError, UlpscopeWarning
from ulpscope._common.result import Message, Result, count, plain
from ulpscope._operators.distributions import Cell, as_input_shapes
from ulpscope._sides.machine import platform_name
from ulpscope._verdict.operator_spec import OperatorSpec
from ulpscope._verdict.specs import as_spec
from ulpscope._verdict.trial import Spec

from .job import check_cells, drawn_inputs
from .journal import is_begun, read_begun
from .summary import FAILURES, SUMMARY_COLUMNS, summarise
from .table import SweepFile, sweep_file, write_sweep

if TYPE_CHECKING:
    import pandas as pd

_CASE = ["shape", "dtype", "distribution", "scale", "seed", "draw"]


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
    # What it was run with. A file holds neither functions nor their example.
    _spec: Spec | None = None

    @classmethod
    def _on_disk(cls, file: SweepFile, spec: Spec) -> "Sweep":
        """A finished sweep whose `frame` is read when it is first used."""
        found = cls.__new__(cls)
        vars(found).update(
            {name: file.header[name] for name in ("plan", "machine", "versions")}, _file=file, _spec=spec
        )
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

    def inputs(self, row: Any) -> Any:
        """The inputs behind a row of `frame`, given the row or its index: a tuple, or a dict of keywords."""
        try:
            row = self.frame.loc[row] if isinstance(row, int | np.integer) else row
            (shape,) = as_input_shapes(row["shape"])
            cell = Cell.of(shape, row["dtype"], row["distribution"], row["scale"])
        except (KeyError, TypeError, IndexError):
            raise UlpscopeError(f"{row!r:.60} is not a row of this sweep, nor the index of one.") from None
        if self._spec is None and "inputs" in self.plan:
            raise UlpscopeError(
                f"These inputs came from {self.plan['inputs']}, which is not saved. Repeat the call to "
                "sweep() and ask its result. With the same out=, it runs no case again."
            )
        cell = replace(cell, clips=cell.is_refitted and "integers" not in self.plan)
        spec = self._spec or as_spec(str(self.plan.get("op")), self.plan.get("params", {}))
        if isinstance(spec, OperatorSpec) and not spec.example:
            check_cells(spec.op, [cell])
        found = drawn_inputs(spec, cell, int(row["seed"]), int(row["draw"])).copy()
        return (
            {**dict(zip(found.names, found.given, strict=True)), **found.options}
            if found.names
            else found.given
        )

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"frame": plain(self.frame.to_dict("records"))}

    def _pieces(self, *columns: str) -> Iterator["pd.DataFrame"]:
        """These columns, without reading all of a sweep that is still on disk."""
        if file := vars(self).get("_file"):
            yield from (table.to_pandas(use_threads=False) for table in file.tables(list(columns)))
        else:
            yield self.frame[list(columns)]

    def _outcome(self) -> tuple[bool, bool, str]:
        """Whether a case failed, whether each side has a sound one, and which sides have other cases."""
        failed = False
        cases, sound = Counter[str](), Counter[str]()
        for rows in self._pieces("side", "grade", "status"):
            failed |= bool(((rows["grade"] == "faulty") | rows["status"].isin(FAILURES)).any())
            cases.update(rows["side"])
            sound.update(rows["side"][(rows["grade"] == "sound") & (rows["status"] == "ok")])
        rest = (
            f"{side} is neither sound nor faulty on {n:,} of {count(cases[side], 'case')}"
            for side, n in (cases - sound).items()
        )
        return failed, sound.keys() == cases.keys(), "; ".join(rest)

    def _message(self) -> Message:
        file = vars(self).get("_file")
        cases = file.header["cases"] if file else int((~self.frame.duplicated(_CASE)).sum())
        name, advice = str(self.plan.get("op")), ""
        if isinstance(params := self.plan.get("params"), dict):
            name += "".join(f" ({key}={params[key]})" for key in ("grad", "precision") if key in params)
        answer = (
            f"{name}: largest error per case, over {count(cases, 'case')} on {platform_name(self.machine)}"
        )
        if self.missing:
            answer += f" (unfinished: {self.missing:,} more to run)"
            advice = "Run the same sweep again to finish it."
        table, remarks = summarise(self._pieces(*SUMMARY_COLUMNS))
        if isinstance(params, dict) and "precision" in params:
            remarks.append("the ULPs include what that precision costs, and the grades allow for it")
        if remarks and self.plan.get("shapes_may_vary"):
            remarks.append("this is the first draw's shape; to tell shapes apart, write draw(rng, shape)")
        return Message(answer, table, remarks, advice, header=True)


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
        note = "An unfinished sweep is to replace it. These are the earlier rows." if is_begun(path) else ""
    else:
        (frame, header), note = begun, ""
    if missing := header.get("missing", 0):
        note = f"The sweep is unfinished, with {count(missing, 'case')} to go. Run it again to finish it."
    if note:
        warnings.warn(f"{path}: {note}", UlpscopeWarning, stacklevel=4)
    return Sweep(frame, header["plan"], header["machine"], header["versions"], missing)
