"""A sweep as one Parquet file, with the plan, machine and versions in its metadata."""

import contextlib
import io
import json
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.files import MAX_HEADER, as_path, check_version, write_file

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

FORMAT_VERSION = 1
MAX_ROWS = 20_000_000
MAX_BYTES = 4 * 2**30
# Rows are written and scanned this many at a time, which is what bounds a large sweep's memory.
_GROUP_ROWS = 8192
_SMALL_FILE = 2**20
_KEY = b"ulpscope"
COLUMNS = {
    **dict.fromkeys(("op", "side", "build", "shape", "dtype", "distribution"), "string"),
    "scale": "float64",
    **dict.fromkeys(("seed", "draw", "size"), "int64"),
    **dict.fromkeys(("norm", "magnitude"), "float64"),
    **dict.fromkeys(("status", "grade", "reason", "result_dtype"), "string"),
    **dict.fromkeys(("max_ulp", "scale_ulp", "max_abs", "max_rel", "misrounded", "bias", "score"), "float64"),
    "nonfinite_mismatches": "int64",
}


# The values of `COLUMNS`, in their order.
Row = Sequence[Any]


def sweep_file(path: Any) -> Path:
    """A path that does not end in .parquet names a folder."""
    path = as_path(path)
    return path if path.suffix.lower() == ".parquet" or os.path.isfile(path) else path / "sweep.parquet"


def typed(frame: "pd.DataFrame") -> "pd.DataFrame":
    return frame.astype({name: str if kind == "string" else kind for name, kind in COLUMNS.items()})


def as_table(rows: Sequence[Row]) -> "pa.Table":
    import pyarrow as pa

    columns = zip(*rows, strict=True) if rows else [()] * len(COLUMNS)
    arrays = [pa.array(values, kind) for values, kind in zip(columns, COLUMNS.values(), strict=True)]
    return pa.Table.from_arrays(arrays, list(COLUMNS))


def frame_of(tables: Iterable["pa.Table"]) -> "pd.DataFrame":
    import pyarrow as pa

    return typed(pa.concat_tables([as_table([]), *tables]).combine_chunks().to_pandas())


def write_tables(stream: IO[bytes], tables: Iterable["pa.Table"], header: dict[str, Any], kind: str) -> None:
    """There is at least one table. Only a row group of them is held at a time."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rest = iter(tables)
    held = [next(rest)]
    text = json.dumps(header | {"format": kind, "format_version": FORMAT_VERSION})
    schema, rows = held[0].schema.with_metadata({_KEY: text.encode()}), len(held[0])
    # A dictionary of values that are all different costs memory and saves nothing.
    repeated = [name for name in schema.names if COLUMNS.get(name) != "float64"]
    options = {"compression": "zstd", "write_page_checksum": True, "use_dictionary": repeated}
    with pq.ParquetWriter(stream, schema, **options) as writer:
        for table in rest:
            if rows >= _GROUP_ROWS:
                writer.write_table(pa.concat_tables(held))
                held, rows = [], 0
            held.append(table)
            rows += len(table)
        writer.write_table(pa.concat_tables(held))


def write_sweep(
    path: Path,
    tables: Iterable["pa.Table"],
    header: dict[str, Any],
    overwrite: bool,
    scratch: Path | None = None,
) -> None:
    def write(to: Path) -> None:
        with to.open("wb") as stream:
            write_tables(stream, tables, header, "sweep")
            stream.flush()
            # Its parts are deleted next, so it has to survive a power cut.
            os.fsync(stream.fileno())

    write_file(path, write, overwrite, scratch)


def _header(raw: bytes | None, kind: str) -> dict[str, Any]:
    if raw is None:
        raise ValueError("it is Parquet, but lacks ulpscope's metadata (saving through pandas drops it)")
    header = json.loads(raw) if len(raw) <= MAX_HEADER else None
    if not isinstance(header, dict) or header.get("format") != kind:
        raise ValueError(f"its metadata does not describe a {kind}")
    check_version(header, FORMAT_VERSION)
    if not all(isinstance(header.get(key), dict) for key in ("plan", "machine", "versions")):
        raise ValueError("its metadata lacks the plan, machine or versions")
    if not all(type(n := header.get(key, 0)) is int and n >= 0 for key in ("cases", "missing")):
        raise ValueError("its metadata has no valid count of cases")
    return header


class SweepFile:
    """An open file, whose rows stay readable if it is deleted or replaced."""

    def __init__(self, path: Path, kind: str = "sweep", data: bytes | None = None) -> None:
        import pyarrow.parquet as pq

        self.path, self._opened = path, None
        with self._reading():
            if data is None and path.stat().st_size <= _SMALL_FILE:
                data = path.read_bytes()
            self._stream: IO[bytes] = path.open("rb") if data is None else io.BytesIO(data)
            weakref.finalize(self, self._stream.close)
            self._opened = self._stamp() if data is None else None
            if self._stream.read(4) != b"PAR1":
                raise ValueError("it is not a Parquet file" if self._stream.tell() else "it is empty")
            self._file = file = pq.ParquetFile(
                self._stream, page_checksum_verification=True, pre_buffer=False
            )
            self.header = _header((file.schema_arrow.metadata or {}).get(_KEY), kind)
            self.rows: int = file.metadata.num_rows
            unpacked = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
            if self.rows > MAX_ROWS or unpacked > MAX_BYTES:
                raise ValueError(f"it has more than {MAX_ROWS:,} rows or unpacks to more than 4 GiB")
            if missing := [name for name in COLUMNS if name not in file.schema_arrow.names]:
                raise ValueError(f"it lacks the columns {', '.join(missing)}")

    def _stamp(self) -> tuple[int, int]:
        found = os.fstat(self._stream.fileno())
        return found.st_size, found.st_mtime_ns

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        import pyarrow as pa

        try:
            if self._opened and self._opened != self._stamp():
                raise ValueError("it was changed after it was opened")
            yield
        except pa.ArrowException as error:
            raise UlpscopeError(f"Cannot read {self.path}: it is truncated or damaged ({error}).") from error
        except (OSError, ValueError, TypeError, RecursionError) as error:
            cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
            raise UlpscopeError(f"Cannot read {self.path}: {cause}.") from error

    def tables(self, columns: Sequence[str] | None = None) -> Iterator["pa.Table"]:
        with self._reading():
            for group in range(self._file.num_row_groups):
                yield self._file.read_row_group(group, columns, use_threads=False)

    def frame(self) -> "pd.DataFrame":
        with self._reading():
            return typed(self._file.read(use_threads=False).combine_chunks().to_pandas(ignore_metadata=True))
