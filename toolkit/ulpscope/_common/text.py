"""Reads text from files, pipes and pasted strings in bounded memory, with errors that name the source."""

import contextlib
import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from .errors import UlpscopeError
from .files import as_path
from .result import printable

MAX_UNPACKED = 4 * 2**30
PICKLE = "a pickle, which ulpscope never opens, as that could run code"
# Text may have this share of stray control characters. More means binary data.
_MOST_CONTROLS = 0.02
_PASTED = "the pasted text"
NOT_TEXT = {
    b"\x93NUMPY": "a .npy file",
    b"PK\x03\x04": "a zip archive",
    b"PAR1": "a Parquet file",
    b"\x89HDF": "an HDF5 file",
    b"MATLAB 5.0 MAT": "a MATLAB file",
    b"MATLAB 7.3 MAT": "a MATLAB file",
    b"GGUF\x02": "a GGUF file",
    b"GGUF\x03": "a GGUF file",
    b"\x89PNG": "a picture",
    b"\x7fELF": "a program",
    b"%PDF-": "a PDF file",
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
}


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns a failure inside into one line that names the file. Raise UlpscopeError("it is ...") there."""
    try:
        yield
    except UlpscopeError as error:
        raise unreadable(name, error) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise unreadable(name, "its compressed data is truncated or damaged") from error
    except OSError as error:
        raise unreadable(name, error.strerror or str(error)) from error
    except MemoryError as error:
        raise unreadable(name, "it does not fit in memory") from error


def unreadable(name: object, cause: str | UlpscopeError) -> UlpscopeError:
    error = UlpscopeError(cause) if isinstance(cause, str) else cause
    return error.reworded(lambda text: printable(f"Cannot read {name!s:.1000}: {text.rstrip('.')}."))


def is_pickle(start: bytes) -> bool:
    return start[:1] == b"\x80" and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")


@dataclass(frozen=True)
class Source:
    """A file, standard input, or text that is already at hand."""

    name: str
    path: Path | None = None
    data: bytes | None = None
    # Large arrays may stay on disk, read-only.
    mapped: bool = False

    @classmethod
    def of(cls, given: Any, one_line: bool = False) -> "Source":
        """A str is the text itself if it has a line break, or if `one_line` and no such file exists."""
        if isinstance(given, Source):
            return given
        if isinstance(given, str) and ("\n" in given or (one_line and not os.path.lexists(given))):
            return cls(_PASTED, data=given.encode(errors="replace"))
        if given == "-":
            return cls("standard input")
        return cls(str(path := as_path(given)), path)

    @property
    def suffix(self) -> str:
        return ".txt" if self.name == _PASTED else Path(self.name).suffix.lower()

    def open(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        if self.path is not None:
            return self.path.open("rb")
        return contextlib.nullcontext(sys.stdin.buffer) if self.data is None else io.BytesIO(self.data)


class _Rejoined(io.RawIOBase):
    """The first bytes of a stream and then its rest, as a pipe cannot go back."""

    def __init__(self, start: bytes, rest: Any, limit: int | None = None) -> None:
        self.start, self.rest, self.left = start, rest, limit

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.start[: len(buffer)] or self.rest.read(len(buffer))
        self.start = self.start[len(data) :]
        if self.left is not None:
            self.left -= len(data)
            if self.left < 0:
                raise UlpscopeError(f"it unpacks to more than {MAX_UNPACKED // 2**30} GiB")
        buffer[: len(data)] = data
        return len(data)


def decode_start(start: bytes) -> tuple[str, str]:
    """The encoding of a file that begins with these bytes, and their text."""
    encoding = json.detect_encoding(start)
    return encoding, start.decode(encoding, "replace")


def decoded(stream: IO[bytes]) -> IO[str]:
    """UTF-8, UTF-16 or UTF-32, gzipped or not, with any line ends. Other bytes become U+FFFD."""
    start, limit = stream.read(512), None
    if start.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=io.BufferedReader(_Rejoined(start, stream)))  # type: ignore[assignment]
        start, limit = stream.read(512), MAX_UNPACKED
    if not start:
        raise UlpscopeError("it is empty")
    if is_pickle(start):
        raise UlpscopeError(f"it is {PICKLE}")
    for magic, kind in NOT_TEXT.items():
        if start.startswith(magic):
            raise UlpscopeError(f"it is {kind}, not text")
    encoding, seen = decode_start(start)
    if sum(c < "\a" or "\x0e" <= c < "\x1b" for c in seen) > _MOST_CONTROLS * len(seen) + 1:
        raise UlpscopeError("it is binary data, not text")
    return io.TextIOWrapper(io.BufferedReader(_Rejoined(start, stream, limit), 2**16), encoding, "replace")


def lines(text: IO[str], longest: int, keepends: bool = False) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it is whole. Past `longest` characters, the rest is dropped."""
    while line := text.readline(longest + 1):
        whole = line.endswith("\n") or len(line) <= longest
        yield (line if keepends and whole else line[:longest].removesuffix("\n")), whole
        while not whole and (rest := text.readline(2**16)) and not rest.endswith("\n"):
            pass
