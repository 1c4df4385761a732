"""Sweeps on disk: one Parquet file, with the plan, machine and versions in its metadata."""

import json
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._errors import UlpscopeError

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
MAX_ROWS = 20_000_000
MAX_BYTES = 4 * 2**30
MAX_HEADER = 2**20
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


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise UlpscopeError(f"Expected a file's path, not {path!r:.60}.")
    return Path(path).expanduser()


def sweep_file(path: Any) -> Path:
    """A path that does not end in .parquet names a folder."""
    path = as_path(path)
    return path if path.suffix.lower() == ".parquet" or os.path.isfile(path) else path / "sweep.parquet"


def check_free(path: Path, overwrite: bool) -> None:
    """Make the folder, and fail now if `path` cannot or should not be written."""
    try:
        if path.is_dir():
            raise UlpscopeError(f"{path} is a folder. Give a file's name.")
        if os.path.lexists(path) and not overwrite:
            raise UlpscopeError(
                f"{path} exists already and was left alone. Choose another name, or ask to overwrite."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UlpscopeError(f"Cannot write {path}: {error.strerror}.") from error
    if not os.access(path.parent, os.W_OK):
        raise UlpscopeError(f"Cannot write {path}: its folder is read-only.")


def write_file(path: Path, write: Callable[[Path], object], overwrite: bool) -> None:
    """Write whole or not at all."""
    check_free(path, overwrite)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        try:
            write(partial)
            check_free(path, overwrite)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UlpscopeError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_text(path: Any, text: str, overwrite: bool) -> str:
    """`text`, which is also saved if there is a path."""
    if path is not None:
        write_file(as_path(path), lambda to: to.write_text(text, encoding="utf-8"), overwrite)
    return text


def write_sweep(path: Path, frame: "pd.DataFrame", header: dict[str, Any], overwrite: bool) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.Table.from_pandas(frame, preserve_index=False)
    text = json.dumps({"format": "sweep", "format_version": FORMAT_VERSION, **header})
    table = table.replace_schema_metadata({_KEY: text.encode()})
    write_file(
        path, lambda to: pq.write_table(table, to, compression="zstd", write_page_checksum=True), overwrite
    )


def check_version(header: dict[str, Any], newest: int) -> None:
    if type(version := header.get("format_version")) is not int or not 1 <= version <= newest:
        raise UlpscopeError(
            f"it has format version {version!r:.20} and this release reads up to {newest}; upgrade ulpscope"
        )


def _header(raw: bytes | None) -> dict[str, Any]:
    if raw is None:
        raise ValueError("it is Parquet, but lacks ulpscope's metadata (saving through pandas drops it)")
    header = json.loads(raw) if len(raw) <= MAX_HEADER else None
    if not isinstance(header, dict) or header.get("format") != "sweep":
        raise ValueError("its metadata does not describe a sweep")
    check_version(header, FORMAT_VERSION)
    if not all(isinstance(header.get(key), dict) for key in ("plan", "machine", "versions")):
        raise ValueError("its metadata lacks the plan, machine or versions")
    return header


def read_sweep(path: Path) -> tuple["pd.DataFrame", dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as stream:
            if stream.read(4) != b"PAR1":
                raise ValueError("it is not a Parquet file" if stream.tell() else "it is empty")
            file = pq.ParquetFile(stream, page_checksum_verification=True)
            header = _header((file.schema_arrow.metadata or {}).get(_KEY))
            unpacked = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
            if file.metadata.num_rows > MAX_ROWS or unpacked > MAX_BYTES:
                raise ValueError(f"it has more than {MAX_ROWS:,} rows or unpacks to more than 4 GiB")
            if missing := [name for name in COLUMNS if name not in file.schema_arrow.names]:
                raise ValueError(f"it lacks the columns {', '.join(missing)}")
            return typed(file.read().to_pandas(ignore_metadata=True)), header
    except pa.ArrowException as error:
        raise UlpscopeError(f"Cannot read {path}: it is truncated or damaged ({error}).") from error
    except (OSError, ValueError, TypeError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise UlpscopeError(f"Cannot read {path}: {cause}.") from error


def typed(frame: "pd.DataFrame") -> "pd.DataFrame":
    return frame.astype({name: str if kind == "string" else kind for name, kind in COLUMNS.items()})
