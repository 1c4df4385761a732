"""Arrays from the files and pasted text that people have. Nothing in a file is ever run."""

import math
import os
import re
import warnings
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, as_dtype
from ulpscope._common.errors import UlpscopeError, UlpscopeWarning, asking_for
from ulpscope._common.result import printable
from ulpscope._common.text import Source, unreadable
from ulpscope._operators.distributions import as_shapes

from .binary import Arrays
from .files import read_file
from .folders import INDEX, read_folder
from .limits import Unread

_PASTED = re.compile(
    r"\s*(?:\[[^/\\]*$"  # [1, 2]
    r"|[^/\\]{0,40}?(?:rray|ensor|np\.\w+)\((?!\d+\)\.)"  # tensor([1, 2]), but not the download tensor(1).npy
    r"|[-+\d.]+(?:e[-+]?\d+)?[\s,;]+(?:[-+\d.]|nan|inf)[-+\d.enaif\s,;]*$"  # 1, 2
    r"|[-+]?\d*\.\d+(?:e[-+]?\d+)?\s*$)"  # 1.5
)


def source_of(given: Any) -> Source:
    """A path, unless it reads as an array and no such file exists."""
    return Source.of(given, one_line=isinstance(given, str) and bool(_PASTED.match(given)))


def _shape(given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    if isinstance(given, str):
        given = f"({given})" if re.fullmatch(r"[\d\s,]+", given) else given
    else:
        given = [given if isinstance(given, list | tuple) else (given,)]
    shape, *more = as_shapes(given)
    if more or math.prod(n or 1 for n in shape) >= 2**56:
        raise UlpscopeError("Give one shape that an array can have, such as 2x3.")
    return shape


def read_arrays(source: Source, dtype: Any = None, shape: Any = None) -> tuple[Arrays, dict[str, Unread]]:
    """One array or several by name, and all else that the source holds."""
    options = None if dtype is None else as_dtype(dtype), _shape(shape)
    if source.path and (os.path.isdir(source.path) or source.path.name.endswith(INDEX)):
        entries = read_folder(source.path, *options, source.mapped)
    else:
        entries = read_file(source, *options)
    unread = {name: x for name, x in entries.items() if isinstance(x, Unread)}
    if not (found := {name: x for name, x in entries.items() if name not in unread}):
        raise unreadable(source.name, "; ".join(["it holds no array", *described(unread)[:3]]))
    return found[""] if found.keys() == {""} else found, unread


def described(unread: dict[str, Unread]) -> list[str]:
    return [f"{name:.200}: {x.why}" if name else x.why for name, x in unread.items() if not x.columns]


def warn_unread(source: Source, unread: dict[str, Unread]) -> None:
    """For a caller that takes the arrays alone."""
    if lines := described(unread):
        listed = "; ".join(lines[:8]) + (f"; and {len(lines) - 8:,} more" if lines[8:] else "")
        warnings.warn(
            printable(f"In {source.name}, not read as arrays: {listed}."), UlpscopeWarning, stacklevel=3
        )


def by_name(found: Arrays) -> dict[str, Array]:
    return found if isinstance(found, dict) else {"": found}


def maybe_bits(found: Arrays) -> list[str]:
    """The names of the uint16 arrays, which is how Paddle hands over bfloat16."""
    return [name for name, x in by_name(found).items() if x.dtype == np.uint16]


def bits_doubt(source: Source, name: str) -> UlpscopeError:
    where = f"{name!r:.80} in {source.name}" if name else source.name
    text = f"{where} is uint16, which may be bfloat16 bits. Say which, with"
    shell = f"{text} --dtype bfloat16 or --dtype uint16."
    return UlpscopeError(f"{text} dtype='bfloat16' or dtype='uint16'.", shell=shell)


def check_used(dtype: Any, shape: Any, sources: list[str], contents: list[Arrays]) -> None:
    """Refuse a dtype or shape that applied to no array, instead of ignoring it."""
    arrays = [x for found in contents for x in by_name(found).values()]
    names = " and ".join(sources)
    if dtype is not None and all(x.dtype != as_dtype(dtype) for x in arrays):
        held = ", ".join(sorted({x.dtype.name for x in arrays}))
        raise asking_for(f"{names}: {held} already. Loading never casts; only bits and text take", "dtype")
    if shape is not None and all(x.shape != _shape(shape) for x in arrays):
        raise asking_for(f"{names}: shape {arrays[0].shape} already. Only raw bits and text take", "shape")
