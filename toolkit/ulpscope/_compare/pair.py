"""The two arrays of a failed assertion, and their file."""

import json
import math
import warnings
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ulpscope._arrays.formats import DTYPES, Array, little_endian
from ulpscope._common.errors import UlpscopeError, UlpscopeWarning, non_negative, whole_number
from ulpscope._common.files import MAX_HEADER, check_version, write_file
from ulpscope._common.result import Message, Result, printable
from ulpscope._common.text import reading

from .compare import compare
from .comparison import DIAGNOSE, Comparison

FORMAT_VERSION = 1
MAX_BYTES = 2**26
SUFFIX = ".pair"
_MAGIC = b"ulpscope pair\n"
_TEXTS = ("test", "site", "checker", "output")
_FIELDS = (*_TEXTS, "rtol", "atol", "max_ulp", "equal_nan")


@dataclass(frozen=True, repr=False, eq=False)
class Pair(Result):
    """What `load` gives for a failing pair that `pytest --ulpscope` saved."""

    actual: Array
    expected: Array
    # None where the test gave max_ulp, or no single finite number.
    rtol: float | None
    atol: float | None
    test: str
    site: str = ""
    checker: str = ""
    # The place in a nested result, such as "['logits'][0]".
    output: str = ""
    max_ulp: int | None = None
    equal_nan: bool = True
    # The file that it was read from.
    _path: str = field(default="", kw_only=True)

    def _compare(self) -> Comparison:
        limits: dict[str, Any] = {"rtol": self.rtol, "atol": self.atol, "max_ulp": self.max_ulp}
        with warnings.catch_warnings():
            # The same remarks are among the comparison's notes.
            warnings.simplefilter("ignore", UlpscopeWarning)
            return compare(self.actual, self.expected, equal_nan=self.equal_nan, **limits)

    def _origin(self) -> list[tuple[str, str]]:
        return [(name, text) for name in ("test", "site", "output") if (text := getattr(self, name))]

    def _message(self) -> Message:
        comparison = self._compare()
        message = comparison._message()
        remarks = message.remarks
        if self.max_ulp is None and None in (self.rtol, self.atol):
            remarks = [*remarks, "note: the test's tolerance was no single finite number, and counts as 0"]
        if comparison.ok:
            why = "it may also check dtypes or devices, and it rounds its own arithmetic"
            remarks = [*remarks, f"note: {self.checker or 'the test'} failed all the same: {why}"]
        call = f"us.investigate({self._path!r}, inputs=INPUTS, op=OP)" if self._path else DIAGNOSE[0]
        advice = f"A pair alone cannot say which side is wrong. With the test's inputs, `{call}` can."
        rows = [*message.rows, *self._origin()]
        return Message(message.answer, rows, remarks, "" if comparison.problems else advice)


def write_pair(path: Path, pair: Pair) -> None:
    if pair.actual.nbytes + pair.expected.nbytes > MAX_BYTES:
        raise UlpscopeError(f"A pair holds at most {MAX_BYTES // 2**20} MiB.")
    bits = little_endian(pair.actual).tobytes() + little_endian(pair.expected).tobytes()
    header = {"format_version": FORMAT_VERSION, "crc32": zlib.crc32(bits)}
    header |= {name: getattr(pair, name) for name in _FIELDS}
    arrays = {"actual": pair.actual, "expected": pair.expected}
    layout = {name: {"dtype": x.dtype.name, "shape": x.shape} for name, x in arrays.items()}
    data = _MAGIC + json.dumps(header | layout, allow_nan=False).encode() + b"\n" + bits
    write_file(path, lambda to: to.write_bytes(data), overwrite=True)


def looks_like_pair(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return path.suffix == SUFFIX or file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


def _read(path: Path) -> Pair:
    with path.open("rb") as file:
        if (start := file.read(len(_MAGIC))) != _MAGIC:
            if start.startswith(b"\x80"):
                raise UlpscopeError("it looks like a pickle, which ulpscope never opens")
            raise UlpscopeError("it is empty or truncated" if _MAGIC.startswith(start) else "it is no pair")
        header = json.loads(file.readline(MAX_HEADER))
        check_version(header, FORMAT_VERSION)
        layouts = [
            (DTYPES[side["dtype"]], [whole_number("a length", n) for n in side["shape"]])
            for side in (header["actual"], header["expected"])
        ]
        if sum(dtype.itemsize * math.prod(n or 1 for n in shape) for dtype, shape in layouts) > MAX_BYTES:
            raise UlpscopeError(f"it claims more than the {MAX_BYTES // 2**20} MiB that a pair may hold")
        sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in layouts]
        bits = file.read(sum(sizes) + 1)
    if len(bits) != sum(sizes) or zlib.crc32(bits) != header["crc32"]:
        raise UlpscopeError("it is truncated or damaged")
    actual, expected = (
        little_endian(np.frombuffer(part, dtype).reshape(shape))
        for part, (dtype, shape) in zip((bits[: sizes[0]], bits[sizes[0] :]), layouts, strict=True)
    )
    fields: dict[str, Any] = {name: printable(header[name][:1000]) for name in _TEXTS}
    for name, check in (("rtol", non_negative), ("atol", non_negative), ("max_ulp", whole_number)):
        fields[name] = None if header[name] is None else check(name, header[name])
    if fields["max_ulp"] is not None and (fields["rtol"], fields["atol"]) != (None, None):
        raise UlpscopeError("it gives two kinds of limit")
    return Pair(actual, expected, equal_nan=bool(header["equal_nan"]), _path=str(path), **fields)


def read_pair(path: Path) -> Pair:
    with reading(path):
        try:
            return _read(path)
        except UlpscopeError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise UlpscopeError("its header is truncated or damaged") from error
