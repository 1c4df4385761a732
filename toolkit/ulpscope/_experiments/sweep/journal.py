"""A sweep under way: a folder of parts, each a run of consecutive cases, that ends as one file."""

import contextlib
import io
import json
import os
import re
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ulpscope._common.errors import UlpscopeError, UlpscopeWarning
from ulpscope._common.files import check_free, write_file

from .lock import locked
from .table import MAX_BYTES, MAX_ROWS, Row, SweepFile, as_table, frame_of, write_sweep, write_tables

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

_KIND = "sweep part"
_PART = re.compile(r"([0-9]{9})-([0-9]{9})-([0-9a-f]{8})\.parquet")
_PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")
_CHOICE = "Choose another name, or give overwrite=True (--overwrite in the shell)."


class _SavedBatch(NamedTuple):
    start: int
    stop: int
    checksum: int
    path: Path

    def open(self) -> SweepFile | None:
        """None if it is damaged. Parquet's own checksums leave out the metadata, so the name has one."""
        try:
            data = self.path.read_bytes() if self.path.stat().st_size <= MAX_BYTES else b""
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UlpscopeError(f"Cannot read {self.path}: {error.strerror}.") from error
        if not data or zlib.crc32(data) != self.checksum:
            return None
        file = SweepFile(self.path, _KIND, data)
        return file if file.header.get("range") == [self.start, self.stop] else None


def _folder(target: Path) -> Path:
    return target.parent / f"{target.name}.parts"


def _named(target: Path, pattern: re.Pattern[str]) -> list[re.Match[str]]:
    """Files with other names are not ours."""
    try:
        return list(filter(None, map(pattern.fullmatch, sorted(os.listdir(_folder(target))))))
    except OSError:
        return []


def _parts(target: Path) -> Iterator[_SavedBatch]:
    for name in _named(target, _PART):
        yield _SavedBatch(int(name[1]), int(name[2]), int(name[3], 16), _folder(target) / name[0])


def is_begun(target: Path) -> bool:
    return bool(_named(target, _PART))


def _difference(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    """The first thing that keeps two headers from being shown to be the same sweep's, or ""."""
    for section in ("plan", "versions", "machine", "identity"):
        old, new = stored.get(section), wanted.get(section)
        if not isinstance(old, dict) or not isinstance(new, dict):
            return "it was saved without a record of the code that ran"
        for key in {**new, **old}:
            # As text, since 1, 1.0 and True are equal in Python.
            before, now = (json.dumps(each.get(key), sort_keys=True) for each in (old, new))
            if section == "identity" and None in (old.get(key), new.get(key)):
                return f"{key:.80} cannot be shown to be the same"
            if before != now and section == "identity":
                return f"{key:.80} has changed, or something that it uses has"
            if before != now:
                return f"it has {key:.40} {before:.80}, not {now:.80}"
    return ""


def read_begun(target: Path) -> tuple["pd.DataFrame", dict[str, Any]] | None:
    """The rows so far, and a header that says how many cases are `missing`. None if there are no parts."""
    if not (parts := list(_parts(target))):
        return None
    tables: list[pa.Table] = []
    header, done, reached, rows = None, 0, 0, 0
    for part in parts:
        if part.start < reached or (file := part.open()) is None:
            continue
        header = header or file.header
        if file.header | {"range": None} != header | {"range": None}:
            raise UlpscopeError(f"Cannot read {target}: it is unfinished, and has parts of different sweeps.")
        if (rows := rows + file.rows) > MAX_ROWS:
            raise UlpscopeError(f"Cannot read {target}: it has more than {MAX_ROWS:,} rows.")
        tables += file.tables()
        done, reached = done + part.stop - part.start, part.stop
    if header is None:
        raise UlpscopeError(f"Cannot read {target}: it is unfinished, and its parts are damaged.")
    return frame_of(tables), header | {"missing": max(header.get("cases", 0) - done, 0)}


class Journal:
    """Saves one sweep's rows as they come. Its header has the `identity` and the number of `cases`."""

    def __init__(self, target: Path, header: dict[str, Any], overwrite: bool) -> None:
        # A side may change the working folder.
        self._target, self._header, self._overwrite = target.absolute(), header, overwrite
        self.todo: list[range] = []
        self.saved = 0

    def finished(self) -> SweepFile | None:
        """This sweep's result, if it is there already. Any other file in its place is refused."""
        if self._overwrite or not os.path.isfile(self._target):
            return None
        try:
            file = SweepFile(self._target)
            if not (why := _difference(file.header, self._header)):
                rows = sum(map(len, file.tables()))
                if rows == self._header["cases"] * len(self._header["plan"]["sides"]):
                    return file
            why = f"It holds a different sweep: {why or 'rows were added or removed'}."
        except UlpscopeError as error:
            why = str(error).replace(str(self._target), "it as a sweep", 1)
        raise UlpscopeError(f"{self._target} exists already and was left alone. {why} {_CHOICE}")

    def tidy(self) -> None:
        """Remove what this sweep left if it was killed just after it finished."""
        if _folder(self._target).is_dir():
            with contextlib.suppress(UlpscopeError), self._lock():
                self._survey()
                self._remove(list(_parts(self._target)))

    def _lock(self) -> contextlib.AbstractContextManager[None]:
        return locked(
            _folder(self._target), f"Another sweep is writing to {self._target}. Wait for it to end."
        )

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Inside, this is the only writer, and `todo` holds the cases that are not saved yet."""
        check_free(self._target, self._overwrite)
        with self._lock():
            check_free(self._target, self._overwrite)
            useless, damaged = self._survey()
            self._remove(useless)
            if damaged:
                text = (
                    f"{damaged:,} of the saved parts of {self._target} were damaged. Their cases run again."
                )
                warnings.warn(text, UlpscopeWarning, stacklevel=2)
            try:
                # It claims the place before there is any row.
                self.add(range(0), [])
                yield
            finally:
                if not self.saved:
                    self._remove(list(_parts(self._target)))

    def _survey(self) -> tuple[list[_SavedBatch], int]:
        """Sets `todo`. Gives the parts that cannot be used, and how many of them are damaged."""
        useless, damaged, reached, self.todo = [], 0, 0, []
        for part in _parts(self._target):
            file = part.open()
            why = _difference(file.header, self._header) if file else ""
            if why and not self._overwrite:
                raise UlpscopeError(
                    f"{self._target} is taken by a different sweep, which is unfinished and was left alone: "
                    f"{why}. {_CHOICE}"
                )
            if file is None:
                damaged += 1
            if file is None or why or part.start < reached:
                useless.append(part)
            else:
                self.todo.append(range(reached, part.start))
                reached = part.stop
        self.todo = [cases for cases in (*self.todo, range(reached, self._header["cases"])) if cases]
        self.saved = self._header["cases"] - sum(map(len, self.todo))
        return useless, damaged

    def _remove(self, parts: Sequence[_SavedBatch]) -> None:
        partial = [_folder(self._target) / name[0] for name in _named(self._target, _PARTIAL)]
        try:
            for path in (*partial, *(part.path for part in reversed(parts))):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise UlpscopeError(f"Cannot remove {error.filename}: {error.strerror}.") from error

    def add(self, cases: range, rows: Sequence[Row]) -> None:
        buffer = io.BytesIO()
        write_tables(buffer, [as_table(rows)], self._header | {"range": [cases.start, cases.stop]}, _KIND)
        data = buffer.getvalue()
        path = _folder(self._target) / f"{cases.start:09}-{cases.stop:09}-{zlib.crc32(data):08x}.parquet"
        write_file(path, lambda to: to.write_bytes(data), overwrite=True)
        self.saved += len(cases)

    def _tables(self) -> Iterator["pa.Table"]:
        reached = 0
        for part in _parts(self._target):
            file = part.open() if part.start == reached < part.stop else None
            if file and all(file.header.get(key) == value for key, value in self._header.items()):
                yield from file.tables()
                reached = part.stop
        if reached != self._header["cases"]:
            raise UlpscopeError(f"A part of {self._target} was changed or deleted while the sweep ran.")

    def finish(self) -> SweepFile:
        write_sweep(self._target, self._tables(), self._header, self._overwrite, _folder(self._target))
        file = SweepFile(self._target)
        self._remove(list(_parts(self._target)))
        return file
